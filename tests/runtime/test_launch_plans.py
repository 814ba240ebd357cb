"""Launch plans on disk: a second process plans nothing, and never uses a plan that is stale."""

import os
import shutil
import subprocess
import sys
import traceback
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import opwright as ow
from opwright.compiler import executable, plans
from opwright.compiler.tuning.requests import random_schedules
from opwright.runtime import sources

_SCRIPT = """
import sys, torch, opwright as ow
x = torch.arange(12.0).view(3, 4).requires_grad_()
ow.op(lambda x: (x - 1).softmax(-1) - x)(x).square().sum().backward()
print("opwright.plan.planner" in sys.modules, ow.op(lambda x, y: x - y)(torch.tensor(5.0), torch.tensor(3.0)).item())
"""


@pytest.fixture
def compiles(monkeypatch, tmp_path):
    """Calling it forgets what this process has planned, and gives the number of programs that it had to compile."""
    monkeypatch.setenv("OPWRIGHT_CACHE_DIR", str(tmp_path))
    compile_program, compiled = executable.compile_program, []
    monkeypatch.setattr(executable, "compile_program", lambda *args: compiled.append(1) or compile_program(*args))

    def count():
        plans._launch_plans.cache_clear()
        return len([compiled.pop() for _ in list(compiled)])

    count()
    return count


def body(x, scale):
    return (x * scale**2).sum(0), x.cumsum(1)


def check(x, device="cpu"):
    found = ow.op(body)(x.to(device), 1.5)
    assert_close([y.cpu() for y in found], body(x.double(), 1.5), check_dtype=False, rtol=1e-4, atol=1e-3)


def test_a_plan_is_read_back_for_the_sizes_that_it_holds_for(compiles, device):
    check(torch.randn(900, 200), device), check(torch.randn(3, 2), device)
    assert compiles() == 2
    check(torch.randn(3, 2), device), check(torch.randn(950, 200), device)
    assert compiles() == 0


def test_another_layout_dtype_or_tuning_is_planned_again(compiles):
    x = torch.randn(40, 50)
    check(x), check(x.T), check(x.double())
    with random_schedules(1):
        check(x)
    assert compiles() == 4


def test_a_damaged_plan_is_made_again(compiles, tmp_path):
    check(torch.randn(40, 50))
    for path in tmp_path.iterdir():
        path.write_bytes(path.read_bytes()[:-9])
    compiles()
    check(torch.randn(40, 50))
    assert compiles() == 1


def test_nothing_is_kept_by_a_process_whose_source_has_changed_under_it(compiles, monkeypatch):
    sources.digest()
    with monkeypatch.context() as patch:
        patch.setattr(sources, "_stamps", dict)
        check(torch.randn(40, 50))
    compiles()
    check(torch.randn(40, 50))
    assert compiles() == 1


def test_a_second_process_imports_no_planner_until_the_compiler_is_edited(tmp_path):
    package = shutil.copytree(Path(ow.__file__).parent, tmp_path / "opwright")
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "OPWRIGHT_CACHE_DIR": str(tmp_path / "cache")}

    def run():
        return subprocess.check_output([sys.executable, "-c", _SCRIPT], env=environment, text=True).split()

    assert [run(), run()] == [["True", "2.0"], ["False", "2.0"]]
    emitter = package / "codegen" / "llvm" / "module.py"
    emitter.write_text(emitter.read_text().replace("*out.lines,", '*(x.replace("fsub", "fadd") for x in out.lines),'))
    assert run() == ["True", "8.0"]


def test_a_traceback_shows_the_launchers_source():
    with pytest.raises(IndexError) as caught:
        ow.op(lambda x, places: x[places])(torch.ones(3), torch.tensor([7]))
    assert ".data_ptr()" in "".join(traceback.format_exception(caught.value))
