"""What an op compiles to, as text."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from opwright.backends.cpu import jit
from opwright.backends.cpu.detection import host_target
from opwright.backends.numbers import c_kernel
from opwright.backends.selection import back_end_for
from opwright.codegen.c.abi import program_text
from opwright.compiler.executable import CompiledKernel, Executable
from opwright.compiler.lock import COMPILING
from opwright.compiler.plans import Request
from opwright.errors import OpwrightError
from opwright.ir.definitions import Define, Definition
from opwright.ir.index import capacity
from opwright.ir.kernel.nodes import SharedTile, Stage
from opwright.ir.kernel.steps import OpaqueStep
from opwright.ir.printer import format_program
from opwright.ir.reductions import Reduce
from opwright.ir.sizes import Sizes, SizeValues
from opwright.ops.calls.instance import Instance
from opwright.ops.calls.traces import ResolvedCall
from opwright.target import ANY_CUDA_GPU, ANY_OPENCL_GPU, Language, Target

_META = torch.device("meta")


@dataclass(frozen=True)
class _Pass:
    title: str
    executable: Executable
    values: SizeValues
    inputs: list[str]  # their names


def explain(name: str, call: ResolvedCall) -> str:
    device = call.settings.device
    target = host_target() if device.type in ("cpu", "meta") else back_end_for(device).target
    passes, saved = _passes(call, target)
    traits = (
        f"up to {target.work_groups.items} work-items a group"
        if target.work_groups
        else f"vectors of {8 * target.vector_bytes} bits"
    )
    lines = [f"{name}, for {target.cpu} with {traits}"]
    for step in passes:
        count = len(step.executable.steps)
        lines += ["", f"{step.title}: {count} kernel{'s' * (count != 1)}"]
        names = [*step.inputs, *(f"out{n}" for n in range(len(step.executable.outputs)))]
        for temporary in step.executable.temporaries:
            names.append(f"tmp{temporary.slot - len(step.inputs) - len(step.executable.outputs)}")
            shape = [extent.evaluate(step.values) for extent in temporary.shape]
            lines.append(f"  {names[-1]} is a temporary {temporary.dtype}{shape}")
        for number, kernel in enumerate(step.executable.steps, 1):
            lines += _describe_kernel(number, kernel, step.values, names)
        if step is passes[0] and len(passes) > 1:
            lines += ["", f"saved for backward: {', '.join(saved) or 'nothing'}"]
    if len(passes) == 1:
        lines += ["", "backward: none, because no result has a gradient"]
    return "\n".join(
        [*lines, "", "definition:", *(f"  {line}" for line in format_program(call.trace.program).splitlines())]
    )


def source(call: ResolvedCall, language: str) -> str:
    """For the tensors' own device if it speaks that language, and otherwise for a typical one."""
    targets = {"cpu": host_target(), "asm": host_target(), "opencl": ANY_OPENCL_GPU, "cuda": ANY_CUDA_GPU}
    if language not in targets:
        raise OpwrightError(
            f"there is no target {language!r}. Use 'cpu' for LLVM IR, 'asm' for this CPU's assembly, "
            "'opencl' or 'cuda'."
        )
    target, device = targets[language], call.settings.device
    if (device.type, language) in (("ocl", "opencl"), ("cuda", "cuda")):
        target = back_end_for(device).target
    with COMPILING:
        titled = {
            f"{step.title}, kernel {number}": kernel.launch
            for step in _passes(call, target)[0]
            for number, kernel in enumerate(step.executable.steps, 1)
            if isinstance(kernel, CompiledKernel)
        }
        if target.language is not Language.LLVM:
            contents = [f"// {title}: {c_kernel(kernel).name}" for title, kernel in titled.items()]
            return "\n".join([*contents, program_text(list(map(c_kernel, titled.values())), target)])
        codes = [str(kernel.code) for kernel in titled.values()]
        texts = codes if language == "cpu" else [jit.assembly(code, target) for code in codes]
        return "\n".join(f"; {title}\n{text}" for title, text in zip(titled, texts, strict=True))


def _passes(call: ResolvedCall, target: Target) -> tuple[list[_Pass], list[str]]:
    """Backward is for the inputs that require a gradient, or for all that could if none does."""
    instance, inputs = call.instance, [torch.empty((), dtype=torch.int64) if t is None else t for t in call.inputs]
    names = [f"in{slot}" for slot in range(len(inputs))]
    wanted = tuple(tensor.requires_grad for tensor in inputs)
    wanted = wanted if any(wanted) else tuple(tensor.is_floating_point() for tensor in inputs)
    if not any(instance.differentiable(wanted)):
        return [_pass("forward", instance, inputs, names, target)], []
    training = instance.training(wanted)
    outputs, count = training.forward.empty_outputs(inputs, _META), len(training.differentiable)
    backward = instance.backward(wanted, training.differentiable, training.residuals)
    given = [n for n, flag in enumerate(training.differentiable) if flag]
    tensors = [*(inputs[slot] for slot in backward.kept), *outputs[count:], *(outputs[n] for n in given)]
    own = [*(names[slot] for slot in backward.kept), *(f"saved{n}" for n in range(len(training.residuals.saved)))]
    saved = [_describe(names[slot], inputs[slot]) for slot in training.kept]
    saved += [_describe(f"saved{n}, {_origin(d)},", outputs[count + n]) for n, d in enumerate(training.residuals.saved)]
    return [
        _pass("forward", training.forward, inputs, names, target),
        _pass("backward", backward.instance, tensors, [*own, *(f"grad{n}" for n in given)], target),
    ], saved


def _pass(title: str, instance: Instance, tensors: Sequence[torch.Tensor], names: list[str], target: Target) -> _Pass:
    with COMPILING:
        request, values = Request.of(instance.program, instance.values, tensors, target)
        return _Pass(title, request.compile(Sizes(values)), values, names)


def _describe(name: str, tensor: torch.Tensor) -> str:
    return f"{name} {str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


def _origin(saved: Definition) -> str:
    body = saved.body if isinstance(saved, Define) else None
    return f"the result of a {body.reducer if isinstance(body, Reduce) else 'scan'}"


def _describe_kernel(
    number: int, compiled: CompiledKernel | OpaqueStep, values: SizeValues, names: list[str]
) -> list[str]:
    if isinstance(compiled, OpaqueStep):
        given, made = (", ".join(names[t.slot] for t in side) for side in (compiled.operands, compiled.results))
        return [f"  {number}. {type(compiled).__name__}: {given} -> {made}"]
    kernel, schedule = compiled.kernel, compiled.schedule
    written = dict.fromkeys(write.buffer.slot for write in kernel.writes)
    read = [names[slot] for slot in sorted({buffer.slot for buffer in kernel.sources}) if slot not in written]
    lines = [
        f"  {number}. {schedule.strategy}: {', '.join(read) or 'nothing'} -> {', '.join(names[s] for s in written)}"
    ]
    reduced = {axis for reduction in kernel.reductions for axis in reduction.over}
    for axis in (axis for axis in schedule.order if axis in kernel.axes):
        count = schedule.unroll.get(axis, 1)
        traits = {
            "work-groups" if schedule.grid_is_launched else "shared between threads": axis in schedule.grid,
            "work-items": axis in schedule.items,
            "reduced": axis in reduced,
            f"{count} x {schedule.lanes} lanes": axis in schedule.vector,
            f"unrolled by {count}": count > 1 and axis not in schedule.vector,
            "summed in blocks": axis in schedule.blocks,
        }
        described = ", ".join(trait for trait, holds in traits.items() if holds) or "serial"
        extent = "a length read from data" if capacity(axis).axes else capacity(axis).evaluate(values)
        lines.append(f"       loop of {extent}: {described}")
    for stage in (node for node in kernel.nodes if isinstance(node, Stage)):
        if isinstance(stage, SharedTile):
            lines.append(f"       staged for each work-group: {stage.body.dtype}[{stage.size}]")
            continue
        extents = [capacity(axis).evaluate(values) for axis in stage.over]
        extents += [schedule.step(axis) for axis in schedule.sorted(stage.axes) if schedule.step(axis) > 1]
        lines.append(f"       staged for each thread: {stage.body.dtype}{extents}")
    return lines
