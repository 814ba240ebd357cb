"""The architecture page shows what the compiler prints. Run this file as a script to bring the page up to date."""

import re
import textwrap
from pathlib import Path

from small_programs import small

from opwright.autodiff.transforms import backward_program
from opwright.codegen.loop_ir.printer import format_function
from opwright.compiler.executable import compile_program
from opwright.compiler.tuning.policy import Policy
from opwright.ir.kernel.printer import format_kernel
from opwright.ir.printer import format_program
from opwright.ops.explain import _schedule
from opwright.plan.planner import PASSES
from opwright.plan.residuals import choose_residuals
from opwright.schedule.pipeline import SIMD_PASSES, WORK_GROUP_PASSES

PAGE = Path(__file__).parents[1] / "docs" / "architecture.md"
PRINTED = re.compile(r"(<!-- printed: (.+) -->\n```\w+\n)((?:.*\n)*?)(?=```)")


def printed(page):
    """Each stage of the page's own softmax, for a fixed CPU."""
    names = {}
    exec(re.search(r"```python\n(def softmax.*?)```", page, re.DOTALL)[1], names)
    op = small(names["softmax"], (512, 1000))
    saved = choose_residuals(op.program, [True], op.sizes).saved
    executable = compile_program(op.program, op.layout, op.sizes, op.target, Policy())
    (kernel,) = executable.kernels
    loop_ir = format_function(kernel.function)
    tail = re.search(r"^( +)for \w+ in range\(\w+, \w+, 8\):\n(\1 .*\n)+", loop_ir, re.MULTILINE)[0]
    llvm = [line.strip() for line in kernel.launch.code.splitlines()]
    masked = next(n for n, line in enumerate(llvm) if "call" in line and "masked.load" in line)
    return {
        "forward": format_program(op.program),
        "backward": format_program(backward_program(op.program, [True], [True], saved).program),
        "kernel": format_kernel(executable.plan.steps[0]),
        "scheduled kernel": format_kernel(kernel.kernel),
        "schedule": "\n".join([f"{kernel.schedule.strategy}", *_schedule(kernel, op.sizes.values)]),
        "loops": "\n".join(line for line in loop_ir.splitlines() if line.endswith(":")),
        "tail": textwrap.dedent(tail).rstrip(),
        "llvm": "\n".join(llvm[masked - 1 : masked + 1]),
    }


def test_the_page_shows_what_each_stage_prints():
    page = PAGE.read_text(encoding="utf-8")
    assert {name: text.rstrip() for _, name, text in PRINTED.findall(page)} == printed(page)


def test_the_page_lists_the_passes_in_order():
    tables = re.findall(r"^\| Pass \|.*\n.*\n((?:\|.*\n)+)", PAGE.read_text(encoding="utf-8"), re.MULTILINE)
    listed = [re.findall(r"^\| `(\w+)`", table, re.MULTILINE) for table in tables]
    assert listed == [[run.__name__ for run in passes] for passes in (PASSES, SIMD_PASSES, WORK_GROUP_PASSES)]


if __name__ == "__main__":
    stages = printed(text := PAGE.read_text(encoding="utf-8"))
    PAGE.write_text(PRINTED.sub(lambda found: f"{found[1]}{stages[found[2]]}\n", text), encoding="utf-8")
