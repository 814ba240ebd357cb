"""Planning the assignments of a sweep like any other program, and moving their kernels onto the sweep's buffers."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from opwright.ir.definitions import Program
from opwright.ir.index import ONE, Index, Shape, Size, index, total
from opwright.ir.kernel.nodes import Buffer, Kernel
from opwright.ir.kernel.steps import KernelNest, RunSweep, Strided
from opwright.ir.loops import Assignment, Counter, Trips, When
from opwright.ir.node import replaced
from opwright.ir.sizes import Sizes
from opwright.plan.layout import CallLayout, dense_strides, stride_class
from opwright.plan.record import Plan, Step
from opwright.target import Target

Planner = Callable[[Program, CallLayout, Sizes, Target], Plan]


def expand_sweeps(planned: Plan, wholes: Sequence[Strided], plan: Planner, sizes: Sizes, target: Target) -> Plan:
    """`wholes` are the plan's buffers, by slot."""
    steps: list[Step] = []
    buffers = list(wholes)
    for step in planned.steps:
        steps += _Expansion(step, buffers, plan, sizes, target).steps() if isinstance(step, RunSweep) else [step]
    return replace(planned, steps=tuple(steps), temporaries=(*planned.temporaries, *buffers[len(wholes) :]))


class _Expansion:
    """New temporaries are added to `buffers`, unless the sweep is one kernel. Then they have negative slots."""

    def __init__(self, step: RunSweep, buffers: list[Strided], plan: Planner, sizes: Sizes, target: Target) -> None:
        self._nest, self._buffers, self._plan, self._sizes = step.nest, buffers, plan, sizes
        self._is_kernel = step.nest.grid is not None and not target.is_inside_kernel
        self._target = target.inside_kernel if self._is_kernel else target.without_libraries
        self._own: list[Strided] = []
        self._temporaries: list[Strided] = []  # of those, the ones that last for one assignment
        self._places = [*step.results, *step.operands]
        for array in step.nest.arrays[len(self._places) :]:
            strides = dense_strides(array.shape, tuple(range(len(array.shape))))
            self._places.append(self._allocated(Strided(0, array.dtype, array.shape, strides)))

    def steps(self) -> list[Step]:
        body = self._expanded(self._nest.body)
        if not _kernels_in(body):  # all its tensors are empty
            return []
        if self._is_kernel:
            nest = self._nest
            return [KernelNest(nest.grid or (), body, tuple(self._own), nest.flushes_subnormals, nest.needs_same_bits)]
        return list(body) if self._target.is_inside_kernel else [Trips(Counter("once"), ONE, body)]

    def _expanded(self, steps: Iterable[Assignment | Trips[Assignment]]) -> tuple[Step, ...]:
        found: list[Step] = []
        for step in steps:
            if isinstance(step, When):
                table = self._places[step.table.slot]
                offset = table.start + total(map(Index.__mul__, step.place, table.strides))
                body = self._expanded(step.body)
                found.append(replace(step, body=body, table=self._buffer(table.slot), place=(offset,)))
            elif isinstance(step, Trips):
                found.append(Trips(step.counter, step.count, self._expanded(step.body), is_entered=step.is_entered))
            else:
                found += self._kernels(step)
        return tuple(found)

    def _kernels(self, assignment: Assignment) -> list[Step]:
        program, hints = assignment.program, self._hints
        written = [self._places[slot] for slot in assignment.arrays]
        written = [
            replace(place, start=place.start + total(map(Index.__mul__, origin, place.strides)))
            for place, origin in zip(written, assignment.origins, strict=True)
        ]
        places = tuple(map(self._with_fixed_sizes, [*self._places, *written]))
        pairs = zip(program.inputs, places, strict=False)
        classes = tuple(stride_class(hints(array.shape), hints(place.strides)) for array, place in pairs)
        planned = self._plan(program, CallLayout(classes, places=places), self._sizes, self._target)
        # Each split reduction's count needs a name of its own in the whole plan.
        counts: dict[Size | None, Size] = {
            step.split_count: Size(f"{step.split_count.name}_{len(self._buffers)}_{len(self._own)}")
            for step in _kernels_in(planned.steps)
            if step.summed and step.split_count
        }
        names: dict[Size | None, Index] = {old: index(new) for old, new in counts.items()}
        slots = {slot: place.slot for slot, place in enumerate(places)}
        idle = list(self._temporaries)
        for temporary in planned.temporaries:
            slots[temporary.slot] = self._reused(replace(temporary, shape=replaced(temporary.shape, names)), idle).slot

        def moved(step: Step) -> Step:
            if isinstance(step, When):
                step = replace(step, table=self._buffer(slots[step.table.slot]))
            if isinstance(step, Trips | KernelNest):
                return replace(step, body=tuple(map(moved, step.body)))
            assert isinstance(step, Kernel)
            buffers = {buffer: self._buffer(slots[buffer.slot]) for buffer in step.buffers if buffer.slot >= 0}
            return replace(step.rewritten({**buffers, **names}), split_count=counts.get(step.split_count))

        return list(map(moved, planned.steps))

    def _reused(self, tensor: Strided, idle: list[Strided]) -> Strided:
        """Inside a kernel, fewer temporaries are more likely to stay in the first cache or fit in shared memory."""
        if found := next((other for other in idle if replace(other, slot=tensor.slot) == tensor), None):
            idle.remove(found)
            return found
        found = self._allocated(tensor)
        self._temporaries += [found] * self._is_kernel
        return found

    def _allocated(self, tensor: Strided) -> Strided:
        if self._is_kernel:
            self._own.append(replace(tensor, slot=-1 - len(self._own)))
            return self._own[-1]
        self._buffers.append(replace(tensor, slot=len(self._buffers)))
        return self._buffers[-1]

    def _buffer(self, slot: int) -> Buffer:
        return Buffer.of(self._buffers[slot] if slot >= 0 else self._own[-1 - slot])

    def _with_fixed_sizes(self, place: Strided) -> Strided:
        shape, strides, (start,) = (replaced(x, self._nest.fixed) for x in (place.shape, place.strides, [place.start]))
        return replace(place, shape=shape, strides=strides, start=start)

    def _hints(self, shape: Shape) -> list[int]:
        return list(map(self._sizes.hint, shape))


def _kernels_in(steps: Iterable[Step]) -> list[Kernel]:
    return [
        kernel
        for step in steps
        for kernel in (_kernels_in(step.body) if isinstance(step, Trips | KernelNest) else [step])
        if isinstance(kernel, Kernel)
    ]
