"""The accounts of a whole training step: its peak memory, and what it computes more than once."""

import math
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

from opwright.compiler.workload import allocated_bytes, evaluations
from opwright.ir.convolutions import Convolution
from opwright.ir.definitions import Define, Definition, Scan, domain_of
from opwright.ir.sizes import SizeValues
from opwright.ops.reports.naming import is_view
from opwright.ops.reports.passes import Pass, Report


@dataclass(frozen=True)
class MemoryAccount:
    """In bytes. The op's arguments, its results and their cotangents are not counted."""

    saved: int
    gradients: int
    peak: int  # of the temporaries and the saved results that are alive together
    peak_with_gradients: int


def memory_of(report: Report) -> MemoryAccount:
    forward, backward = report.passes["forward"], report.passes.get("backward")
    if report.training is None or backward is None:
        return MemoryAccount(0, 0, peak := _peak(forward), peak)
    saved = forward.executable.outputs[len(report.training.differentiable) :]
    gradients = backward.executable.outputs
    saved_bytes = sum(allocated_bytes(tensor, forward.values) for tensor in saved)
    in_forward = _peak(forward, [tensor.slot for tensor in saved])
    fresh = [t.slot for t in gradients if t.slot >= len(backward.executable.program.inputs)]  # not written in place
    return MemoryAccount(
        saved_bytes,
        sum(allocated_bytes(tensor, backward.values) for tensor in gradients),
        max(in_forward, saved_bytes + _peak(backward)),
        max(in_forward, saved_bytes + _peak(backward, fresh)),
    )


def _peak(compiled: Pass, outputs: Collection[int] = ()) -> int:
    """A buffer lives from the first step that names it: a temporary until the last, and one of `outputs` to the end."""
    executable = compiled.executable
    counted = [*executable.temporaries, *(tensor for tensor in executable.outputs if tensor.slot in outputs)]
    sizes = {tensor.slot: allocated_bytes(tensor, compiled.values) for tensor in counted}
    last_use = {slot: number for number, step in enumerate(executable.steps) for slot in step.slots}
    alive, most = set[int](), 0
    for number, step in enumerate(executable.steps):
        alive.update(slot for slot in step.slots if slot in sizes)
        inside = _peak(compiled.loops[number].body) if number in compiled.loops else 0
        most = max(most, inside + sum(sizes[slot] for slot in alive))
        alive -= {slot for slot in alive if last_use[slot] == number and slot not in outputs}
    return most


def repeats(report: Report) -> dict[str, dict[str, float]]:
    """How often each pass computes each variable and reduction, for those that are computed more than once."""
    times: dict[Definition, dict[str, float]] = {}
    for title, compiled in report.passes.items():
        for tensor, points in _points_by_original(compiled).items():
            label = report.labels.get(tensor)
            if label and (label.is_variable or _is_reduction(tensor)) and (own := _points(tensor, compiled.values)):
                times.setdefault(tensor, {})[title] = points / own
    repeated = [tensor for tensor in times if sum(times[tensor].values()) >= 1.5]
    repeated.sort(key=lambda tensor: (sum(times[tensor].values()), str(report.labels[tensor])))
    return dict(reversed({str(report.labels[tensor]): times[tensor] for tensor in repeated}.items()))


def _points_by_original(compiled: Pass) -> Counter[Definition]:
    counts = Counter[Definition]()
    for tensor, points in evaluations(compiled.executable, compiled.values).items():
        original = compiled.originals.get(tensor)
        is_alike = type(original) is type(tensor) and isinstance(tensor, Define | Scan | Convolution)
        if original and is_alike and not is_view(tensor) and _is_reduction(original) == _is_reduction(tensor):
            counts[original] += points
    for loop in compiled.loops.values():
        counts.update({tensor: loop.scaled(points) for tensor, points in _points_by_original(loop.body).items()})
    return counts


def _is_reduction(tensor: Definition) -> bool:
    return tensor.is_reduction if isinstance(tensor, Define) else isinstance(tensor, Convolution | Scan)


def _points(tensor: Definition, values: SizeValues) -> int:
    return math.prod(axis.extent.evaluate(values) for axis in domain_of(tensor))
