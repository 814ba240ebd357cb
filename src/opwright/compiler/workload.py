"""What a compiled program does, counted for given sizes: operations, bytes moved, and elements computed."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from opwright.compiler.executable import Executable
from opwright.ir.convolutions import Side
from opwright.ir.definitions import Definition, Input, Load, Opaque, RuleResult, domain_of
from opwright.ir.dtypes import DType
from opwright.ir.expressions import Apply
from opwright.ir.index import Axis, Index, axes_of, capacity, product
from opwright.ir.kernel.nodes import Buffer, Kernel, Write
from opwright.ir.kernel.segments import segments_in
from opwright.ir.kernel.steps import Convolve, KernelNest, OpaqueStep, Strided
from opwright.ir.loops import LoopResult, Sweep, repeated_leaves, tests_in
from opwright.ir.reductions import Reduce
from opwright.ir.sizes import SizeValues
from opwright.plan.record import Step

Loops = frozenset[tuple[Definition, Axis]]


@dataclass(frozen=True)
class Workload:
    """The least that any schedule of a step has to do."""

    operations: int  # on single elements: a multiply-add is two, and `exp` as many as its polynomial takes
    bytes: int  # read or written, each once
    dtype: DType  # the widest of its floating-point operands, or any other if it has none
    is_upper_bound: bool = False  # data may stop a sum or skip a block, which is counted as if it did not


def allocated_bytes(tensor: Strided, values: SizeValues) -> int:
    return math.prod(tensor.sizes(values)[0]) * tensor.dtype.size


def kernels_in(step: Step) -> Iterator[tuple[Any, Index]]:
    """Those of a loop over time, or else the step itself, with how often each runs."""
    for part, times in repeated_leaves([step]):
        if isinstance(part, KernelNest):
            yield from repeated_leaves(part.body, times * product(count for _, count in part.grid))
        else:
            yield part, times


def workloads_of(executable: Executable, number: int, values: SizeValues) -> Iterator[Workload]:
    """One for a kernel or a library's call, and for a loop over time one for each of its parts."""
    whole = executable.plan.steps[number]
    may_skip = isinstance(whole, KernelNest) and not all(test.is_exhaustive for test in tests_in(whole.body))
    for step, times in kernels_in(whole):
        once, count = _workload(step, executable, values), times.evaluate(values)
        yield Workload(once.operations * count, once.bytes * count, once.dtype, once.is_upper_bound or may_skip)


def written_slots(step: Step) -> list[int]:
    if isinstance(step, OpaqueStep):
        return [tensor.slot for tensor in step.results]
    return [write.buffer.slot for kernel, _ in kernels_in(step) for write in kernel.writes if write.buffer.slot >= 0]


def _workload(step: Step, executable: Executable, values: SizeValues) -> Workload:
    if isinstance(step, Convolve):
        others = iter(step.operands)
        sides = {side: step.results[0] if side is step.side else next(others) for side in Side}
        terms = math.prod(n.evaluate(values) for n in (*sides[Side.RESPONSE].shape, *step.window.taps))
        moved = sum(allocated_bytes(tensor, values) for tensor in sides.values())
        return Workload(2 * terms * step.window.channels.evaluate(values), moved, step.results[0].dtype)
    assert isinstance(step, Kernel)
    counts = {size: count for kernel in executable.kernels for size, count in kernel.split_counts.items()}
    values = {**values, **{size: count.evaluate(values) for size, count in counts.items()}}
    operations, reads, writes = 0, Counter[Buffer](), Counter[Buffer]()
    for node in step.nodes:
        if isinstance(node, Apply):
            operations += _points(node.axes, values) * node.primitive.cost
        elif isinstance(node, Reduce):
            operations += _points(node.axes.union(node.over), values)
        elif isinstance(node, Write):
            operations += _points(node.loops, values) * (node.reducer is not None)
            writes[node.buffer] += _points(node.loops, values)
        elif isinstance(node, Load) and isinstance(node.source, Buffer):
            reads[node.source] += _points(node.axes, values)
    moved = sum(
        min(n, _elements(buffer, values)) * buffer.dtype.size
        for buffer, n in [*reads.items(), *writes.items()]
        if buffer.slot >= 0
    )
    dtype = max((buffer.dtype for buffer in reads or writes), key=lambda dtype: (dtype.is_float, dtype.size))
    return Workload(operations, moved, dtype, bool(segments_in(step)))


def evaluations(executable: Executable, values: SizeValues) -> Counter[Definition]:
    """At how many points of its domain each definition is evaluated. A kernel shares a value among its uses."""
    plan = executable.plan
    last_writer = {slot: number for number, step in enumerate(plan.steps) for slot in written_slots(step)}
    written: dict[int, list[Definition]] = {}
    for tensor, slot in plan.slots.items():
        if slot in last_writer and not isinstance(tensor, Input):
            written.setdefault(last_writer[slot], []).append(tensor)
    return sum((_in_one_kernel(tensors, plan.slots, values) for tensors in written.values()), Counter())


def _in_one_kernel(
    written: list[Definition], stored: Mapping[Definition, int], values: SizeValues
) -> Counter[Definition]:
    """An inlined definition runs once for each iteration of the loops that its indices depend on."""
    pending = [(t, tuple(Loops([(t, axis)]) for axis in axes_of(t.shape))) for t in written]
    seen, counts = set(pending), Counter[Definition]()
    while pending:
        tensor, dims = pending.pop()
        if isinstance(tensor, RuleResult):
            uses = [(tensor.sources[0], dims)]
        elif isinstance(tensor, Opaque):
            counts[tensor], uses = tensor.numel.evaluate(values), []
            if isinstance(tensor, LoopResult) and isinstance(tensor.loop, Sweep):
                for inner, times in tensor.loop.nest.computes.items():
                    counts[inner] = _points(domain_of(inner), values) * times
        elif tensor.loads:
            loops = {axis: Loops([(tensor, axis)]) for axis in domain_of(tensor)}
            loops.update(pair for pair in zip(axes_of(tensor.shape), dims, strict=True) if pair[0] in loops)
            points = _points([axis for _, axis in Loops().union(*loops.values())], values)
            counts[tensor] = max(counts[tensor], points)
            uses = [
                (load.source, tuple(Loops().union(*(loops.get(axis, ()) for axis in i.axes)) for i in load.indices))
                for load in tensor.loads
            ]
        else:
            continue
        fresh = {use for use in uses if use[0] not in stored} - seen
        seen |= fresh
        pending += fresh
    return counts


def _points(axes: Iterable[Axis], values: SizeValues) -> int:
    return math.prod(1 if (extent := capacity(axis)).axes else extent.evaluate(values) for axis in axes)


def _elements(buffer: Buffer, values: SizeValues) -> int:
    """A broadcast dimension repeats the same ones."""
    return math.prod(extent.evaluate(values) for extent, stride in buffer.layout if stride.evaluate(values))
