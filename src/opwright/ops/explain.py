"""What an op compiles to, as text."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from opwright.backends.cpu import jit
from opwright.backends.cpu.detection import host_target
from opwright.backends.numbers import c_kernel
from opwright.backends.selection import back_end_for
from opwright.codegen.c.abi import program_text
from opwright.compiler.kernels import CompiledKernel, CompiledNest
from opwright.compiler.lock import COMPILING
from opwright.compiler.workload import allocated_bytes
from opwright.errors import OpwrightError
from opwright.ir.definitions import Define
from opwright.ir.index import ONE, capacity
from opwright.ir.kernel.nodes import MatrixProduct, PaddedStage, SharedTile, Stage
from opwright.ir.kernel.steps import Strided
from opwright.ir.loops import Trips, When, leaves
from opwright.ir.printer import format_program
from opwright.ir.reductions import Reduce
from opwright.ir.sizes import SizeValues
from opwright.ops.calls.traces import ResolvedCall
from opwright.ops.reports.accounts import memory_of, repeats
from opwright.ops.reports.columns import format_bytes, format_count
from opwright.ops.reports.naming import Label, variables
from opwright.ops.reports.passes import Pass, Report
from opwright.plan.pairs.classes import BlockClass
from opwright.schedule.cpu.prefetching import Lines
from opwright.target import ANY_CUDA_GPU, ANY_OPENCL_GPU, Language
from opwright.trace.body import Body


def explain(name: str, body: Body, call: ResolvedCall) -> str:
    device = call.settings.device
    target = back_end_for(torch.device("cpu") if device.type == "meta" else device).target
    report = Report(body, call, target)
    traits = (
        f"up to {target.work_groups.items} work-items a group"
        if target.work_groups
        else f"vectors of {8 * target.vector_bytes} bits"
    )
    lines = [f"{name}, for {target.cpu} with {traits}"]
    for title, compiled in report.passes.items():
        lines += ["", f"{title}: {compiled.launches} kernel{'s' * (compiled.launches != 1)}", *_steps(compiled, "  ")]
        if title == "forward" and report.training:
            lines += ["", f"saved for backward: {', '.join(_saved(report)) or 'nothing'}"]
    if not report.training:
        lines += ["", "backward: none, because no result has a gradient"]
    lines += ["", *_memory(report, body.memory_limit), "", *_recomputed(report), "", "definition:"]
    definition = format_program(call.trace.program, variables(call.trace.program, report.labels))
    return "\n".join([*lines, *(f"  {line}" for line in definition.splitlines())])


def source(body: Body, call: ResolvedCall, language: str) -> str:
    """For the tensors' own device if it speaks that language, and otherwise for a typical one.

    It shows matrix instructions even before the self-test has let them be launched.
    """
    targets = {"cpu": host_target(), "asm": host_target(), "opencl": ANY_OPENCL_GPU, "cuda": ANY_CUDA_GPU}
    if language not in targets:
        raise OpwrightError(
            f"there is no target {language!r}. Use 'cpu' for LLVM IR, 'asm' for this CPU's assembly, "
            "'opencl' or 'cuda'."
        )
    target, device = targets[language], call.settings.device
    if (device.type, language) in (("ocl", "opencl"), ("cuda", "cuda")):
        target = replace(back_end_for(device).target, matrix_instructions=target.matrix_instructions)
    with COMPILING:
        passes = Report(body, call, target).passes
        titled = {
            f"{title}, kernel {number}": kernel.launch
            for title, compiled in passes.items()
            for number, kernel in _kernels(compiled)
        }
        if target.language is not Language.LLVM:
            contents = [f"// {title}: {c_kernel(kernel).name}" for title, kernel in titled.items()]
            return "\n".join([*contents, program_text(list(map(c_kernel, titled.values())), target)])
        codes = [str(kernel.code) for kernel in titled.values()]
        texts = codes if language == "cpu" else [jit.assembly(code, target) for code in codes]
        return "\n".join(f"; {title}\n{text}" for title, text in zip(titled, texts, strict=True))


def _kernels(compiled: Pass, prefix: str = "") -> Iterator[tuple[str, CompiledKernel | CompiledNest]]:
    for number, step in enumerate(compiled.executable.steps):
        if isinstance(step, CompiledKernel | CompiledNest):
            yield f"{prefix}{number + 1}", step
        elif isinstance(step, Trips):
            yield from ((f"{prefix}{number + 1}.{n + 1}", part) for n, part in enumerate(leaves(step.body)))
        elif number in compiled.loops:
            yield from _kernels(compiled.loops[number].body, f"{prefix}{number + 1}.")


def _steps(compiled: Pass, indent: str, prefix: str = "") -> Iterator[str]:
    for temporary in compiled.executable.temporaries:
        size = format_bytes(allocated_bytes(temporary, compiled.values))
        yield f"{indent}{compiled.names[temporary.slot]} is a temporary {_type(temporary, compiled)}, {size}"
    for number, step in enumerate(compiled.executable.steps):
        yield f"{indent}{prefix}{number + 1}. {compiled.headline(number)}"
        works = list(compiled.workloads(number))
        operations, moved = sum(work.operations for work in works), sum(work.bytes for work in works)
        bound = "at most " * any(work.is_upper_bound for work in works)
        yield f"{indent}     {bound}{format_count(operations)} operations, {format_bytes(moved)} read and written"
        if isinstance(step, CompiledKernel):
            yield from (f"{indent}     {line}" for line in _schedule(step, compiled.values))
        elif isinstance(step, CompiledNest | Trips):
            yield from (f"{indent}     {line}" for line in _sweep(step, compiled.values))
        elif number in compiled.loops:
            yield f"{indent}     each trip:"
            yield from _steps(compiled.loops[number].body, f"{indent}       ", f"{prefix}{number + 1}.")


def _type(tensor: Strided, compiled: Pass) -> str:
    return f"{tensor.dtype}{list(tensor.sizes(compiled.values)[0])}"


def _saved(report: Report) -> Iterator[str]:
    assert report.training
    for slot in report.training.kept:
        tensor = report.inputs[slot]
        old = "a copy of the old " * bool(report.updates and slot in report.updates.slots)
        yield f"{old}{report.input_names[slot]} {str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
    forward, residuals = report.passes["forward"], report.training.residuals
    results = forward.executable.outputs[len(report.training.differentiable) :]
    for saved, result in zip(residuals.saved, results, strict=True):
        body = saved.body if isinstance(saved, Define) else None
        kind = body.reducer if isinstance(body, Reduce) else type(saved).__name__.lower()
        is_told = residuals.scaling or report.labels.get(saved, Label("")).part
        origin = "" if is_told else f", the result of a {kind},"
        yield f"{forward.names[result.slot]}{origin} {_type(result, forward)}"


def _memory(report: Report, limit: int | None) -> Iterator[str]:
    memory = memory_of(report)
    bound = "" if limit is None else f", with a memory_limit of {format_bytes(limit)}"
    yield f"peak memory: {format_bytes(memory.peak)} of temporaries and saved results{bound}"
    if report.training:
        yield f"  saved results: {format_bytes(memory.saved)}"
        yield f"  gradients: {format_bytes(memory.gradients)}"
        yield f"  peak beyond the gradients: {format_bytes(memory.peak_with_gradients - memory.gradients)}"


def _recomputed(report: Report) -> Iterator[str]:
    def times(count: float) -> str:
        return f"{count:.2g}" if count < 10 else f"{count:.0f}"

    repeated = repeats(report)
    yield "recomputed:" if repeated else "recomputed: nothing"
    for name, counts in repeated.items():
        shares = ", ".join(f"{times(count)} in {title}" for title, count in counts.items())
        yield f"  {name} is computed {times(sum(counts.values()))} times: {shares}"


def _sweep(step: CompiledKernel | CompiledNest | Trips[Any], values: SizeValues) -> list[str]:
    body: Sequence[Any]
    if isinstance(step, CompiledKernel):
        head, lines = str(step.schedule.strategy), _schedule(step, values)
        return [f"{head}:", *(f"  {line}" for line in lines)] if lines else [head]
    if isinstance(step, CompiledNest):
        tasks, body = math.prod(count.evaluate(values) for _, count in step.nest.grid), step.nest.body
        own = format_bytes(sum(allocated_bytes(tensor, values) for tensor in step.nest.own))
        workers = "work-groups" if step.target.work_groups else "threads"
        head = f"{tasks} block{'s' * (tasks != 1)} of lanes, shared between {workers}, each with {own} of states:"
    elif isinstance(step, When):
        head, body = (
            f"if the block is {' or '.join(str(kind.name).lower() for kind in BlockClass(step.bits))}:",
            step.body,
        )
    else:
        head, body = f"loop of {step.most.evaluate(values)}:", step.body
    lines = [line for part in body if not isinstance(part, Lines) for line in _sweep(part, values)]
    return lines if type(step) is Trips and step.count is ONE else [head, *(f"  {line}" for line in lines)]


def _schedule(compiled: CompiledKernel, values: SizeValues) -> list[str]:
    kernel, schedule, lines = compiled.kernel, compiled.schedule, []
    shared = () if compiled.target.is_inside_kernel else schedule.grid
    reduced = {axis for reduction in kernel.reductions for axis in reduction.over}
    for axis in (axis for axis in schedule.order if axis in kernel.axes):
        count = schedule.unroll.get(axis, 1)
        traits = {
            "work-groups" if schedule.grid_is_launched else "shared between threads": axis in shared,
            "work-items": axis in schedule.items,
            "reduced": axis in reduced,
            f"{count} x {schedule.lanes} lanes": axis in schedule.vector,
            f"unrolled by {count}": count > 1 and axis not in schedule.vector,
            "summed in blocks": axis in schedule.blocks,
        }
        described = ", ".join(trait for trait, holds in traits.items() if holds) or "serial"
        extent = "a length read from data" if capacity(axis).axes else capacity(axis).evaluate(values)
        lines.append(f"loop of {extent}: {described}")
    for stage in (node for node in kernel.nodes if isinstance(node, Stage)):
        if isinstance(stage, SharedTile):
            lines.append(f"staged for each work-group: {stage.body.dtype}[{stage.size}]")
            continue
        shape = stage.shape if isinstance(stage, PaddedStage) else map(capacity, stage.over)
        extents = [extent.evaluate(values) for extent in shape]
        extents += [schedule.step(axis) for axis in schedule.sorted(stage.axes) if schedule.step(axis) > 1]
        lines.append(f"staged for each thread: {stage.body.dtype}{extents}")
    instructions = dict.fromkeys(node.instruction for node in kernel.nodes if isinstance(node, MatrixProduct))
    return [*lines, *(f"matrix instruction {instruction}" for instruction in instructions)]
