"""Each kernel's time, beside its estimate and the machine's limit."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial

import torch

from opwright.backends.selection import back_end_for
from opwright.compiler.profiling import Buffers, time_steps
from opwright.errors import OpwrightError
from opwright.ir.kernel.steps import Repeat
from opwright.ops.calls.complex_tensors import real_views
from opwright.ops.calls.execution import execute
from opwright.ops.calls.traces import ResolvedCall
from opwright.ops.reports.columns import aligned, format_bytes, format_count, format_time
from opwright.ops.reports.passes import Pass, Report
from opwright.ops.reports.peaks import bytes_per_second, operations_per_second
from opwright.ops.tensor_kinds import is_ordinary
from opwright.runtime.launch_plan import KernelLaunch
from opwright.trace.body import Body
from opwright.trace.value import to_torch

_COLUMNS = ["time", "estimate", "limit", "of limit", "bound by", "operations", "bytes"]
_LONGEST_HEADLINE = 72
_ALIGNMENT = 16  # bytes, which the widest loads of a CUDA kernel need


def profile(name: str, body: Body, call: ResolvedCall) -> str:
    """It stays below autograd, and draws nothing from PyTorch's generators."""
    device, floats = call.settings.device, tuple(map(float, call.floats))
    seed = torch.zeros((), dtype=torch.int64, device=device if device.type == "cuda" else "cpu")
    inputs = [_in_plain_memory(seed if tensor is None else tensor) for tensor in real_views(call.inputs)]
    if not all(map(is_ordinary, inputs)):
        raise OpwrightError(
            "profile() runs the kernels, so it needs tensors with values. For meta ones, use explain()."
        )
    back_end, report_for = back_end_for(device), cache(partial(Report, body, replace(call, inputs=inputs)))
    report = report_for(
        back_end.fitted(back_end.target, lambda target: [*_kernels(report_for(target).passes.values())])
    )
    on_device = torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()
    with torch.no_grad(), torch.autocast(device.type, enabled=False), on_device:
        training, derivative = report.training, report.derivative
        results = execute(training.forward if training else call.instance, floats, inputs)
        tensors = {"forward": inputs}
        if training and derivative:
            flags = training.differentiable
            cotangents = [torch.ones_like(result) for result, flag in zip(results, flags, strict=False) if flag]
            tensors["backward"] = [*(inputs[slot] for slot in derivative.kept), *results[len(flags) :], *cotangents]
        rows = [["", *_COLUMNS]]
        for title, compiled in report.passes.items():
            own = list(_rows(compiled, device, floats, tensors[title], "  "))
            rows += [[title, *own[-1]], *own[:-1]]
        arithmetic, bandwidth = operations_per_second(device, torch.float32), bytes_per_second(device, 1 << 26)
    threads = f", {torch.get_num_threads()} thread{'s' * (torch.get_num_threads() != 1)}" * (device.type == "cpu")
    peaks = f"{format_count(arithmetic)} operations a second in float32, and {format_bytes(bandwidth)} a second"
    return f"{name} on {device}{threads}\nmeasured peaks: {peaks}\n\n{aligned(rows)}"


def _kernels(passes: Iterable[Pass]) -> Iterator[KernelLaunch]:
    for compiled in passes:
        yield from compiled.executable.launch_plan.kernels
        yield from _kernels(loop.body for loop in compiled.loops.values())


def _in_plain_memory(tensor: torch.Tensor) -> torch.Tensor:
    is_unaligned = tensor.is_cuda and tensor.data_ptr() % _ALIGNMENT
    return tensor.clone() if is_unaligned or tensor.is_neg() else tensor


def _rows(
    compiled: Pass, device: torch.device, floats: Sequence[float], tensors: Sequence[torch.Tensor], prefix: str
) -> Iterator[list[str]]:
    """One for each step, those of a loop's first trip after the loop's own, and last the cells of the total."""
    inner: dict[int, list[list[str]]] = {}

    def time_body(number: int, buffers: Buffers) -> None:
        if isinstance(loop := compiled.executable.steps[number], Repeat):
            results = [
                torch.empty_strided(*t.sizes(compiled.values), dtype=to_torch(t.dtype), device=device).zero_()
                for t in loop.results
            ]
            given = [*results, *(buffers[operand.slot] for operand in loop.operands)]
            *inner[number], _ = _rows(compiled.loops[number].body, device, floats, given, f"  {prefix}{number + 1}.")

    plan = compiled.executable.launch_plan
    times = time_steps(plan, compiled.request, compiled.values, device, floats, tensors, time_body)
    for number, seconds in enumerate(times):
        headline = compiled.headline(number)
        headline = headline if len(headline) <= _LONGEST_HEADLINE else f"{headline[: _LONGEST_HEADLINE - 3]}..."
        yield [f"{prefix}{number + 1}. {headline}", *_cells(compiled, [number], seconds, device)]
        yield from inner.get(number, ())
    yield _cells(compiled, range(len(times)), sum(times), device) if times else []


def _cells(compiled: Pass, steps: Sequence[int], seconds: float, device: torch.device) -> list[str]:
    """At the limit, arithmetic and memory overlap wholly (the roofline). In the estimate they do not overlap at all."""
    works = [work for number in steps for work in compiled.workloads(number)]
    arithmetic = [work.operations / operations_per_second(device, to_torch(work.dtype)) for work in works]
    memory = [work.bytes / bytes_per_second(device, work.bytes) for work in works]
    limit = sum(map(max, arithmetic, memory))
    bound = "<" * any(work.is_upper_bound for work in works)
    return [
        format_time(seconds),
        bound + format_time(sum(arithmetic) + sum(memory)),
        bound + format_time(limit),
        "unknown" if bound else f"{limit / seconds:.0%}",
        "arithmetic" if sum(arithmetic) > sum(memory) else "memory",
        bound + format_count(sum(work.operations for work in works)),
        format_bytes(sum(work.bytes for work in works)),
    ]
