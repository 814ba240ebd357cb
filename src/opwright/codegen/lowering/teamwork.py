"""Combining a value across the work-items of a team. Every member ends with the same result."""

from collections.abc import Callable

from opwright.codegen.loop_ir.builder import Builder
from opwright.codegen.loop_ir.nodes import Address, Memory, Register
from opwright.ir.dtypes import DType
from opwright.ir.primitives import add, bit_and

State = tuple[Register, ...]  # a running result, and for an arg-max its position
Merge = Callable[[State, State], State]

_MOST_READS = 16  # by one work-item between two barriers


class Teamwork:
    def __init__(self, warp: int) -> None:
        self._warp = warp
        self._arrays: dict[tuple[int, DType], Memory] = {}

    def combine(self, build: Builder, state: State, merge: Merge, first: int, count: int) -> State:
        """The team is `count` work-items whose numbers are `first` apart. Both are powers of two."""
        distance, end = first, first * count
        while distance < min(end, self._warp):
            state = merge(state, tuple(build.exchange(part, distance) for part in state))
            distance *= 2
        while distance < end:
            reads = min(end // distance, _MOST_READS)
            state = self._through_memory(build, state, merge, distance, reads)
            distance *= reads
        return state

    def _through_memory(self, build: Builder, state: State, merge: Merge, distance: int, reads: int) -> State:
        if (lanes := state[0].lanes) > 1:  # a lane at a time, which bounds the local memory
            parts = [tuple(build.shuffle([part], [lane]) for part in state) for lane in range(lanes)]
            merged = [self._through_memory(build, part, merge, distance, reads) for part in parts]
            return tuple(build.shuffle(values, range(lanes)) for values in zip(*merged, strict=True))
        item = build.function.item
        arrays = [self._array(build, n, part) for n, part in enumerate(state)]
        for array, part in zip(arrays, state, strict=True):
            build.store(Address(array, item), part)
        build.barrier()
        lowest = build.index(bit_and, item, ~((reads - 1) * distance))
        for n in range(reads):
            place = build.index(add, lowest, n * distance)
            other = tuple(build.read(Address(array, place), 1) for array in arrays)
            state = merge(state, other) if n else other
        build.barrier()
        return state

    def _array(self, build: Builder, position: int, part: Register) -> Memory:
        key = position, part.dtype
        if key not in self._arrays:
            self._arrays[key] = build.local_array(part.dtype, build.function.items)
        return self._arrays[key]
