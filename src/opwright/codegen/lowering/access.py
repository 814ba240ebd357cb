"""Lowering loads and stores, of buffers and of stages."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from opwright.codegen.loop_ir.builder import Builder, lane_numbers
from opwright.codegen.loop_ir.nodes import Address, Function, Memory, Prefetch, Register
from opwright.codegen.lowering.indices import Indices
from opwright.codegen.lowering.scopes import FIRST, Bundle, Copy, Scopes, across, restrict
from opwright.codegen.lowering.shuffles import (
    read_strided,
    read_strided_where,
    read_transposed,
    store_interleaved,
    store_transposed,
)
from opwright.ir.definitions import Load
from opwright.ir.expressions import TRUE, Expr
from opwright.ir.index import ONE, ZERO, Axis, Index, Shape, capacity, ceil_div, flatten, product
from opwright.ir.kernel.buckets import CACHE_LINE
from opwright.ir.kernel.nodes import Buffer, Fragment, PaddedStage, SharedTile, Stage, Words, Write
from opwright.ir.kernel.traits import is_gathered
from opwright.ir.node import Node
from opwright.ir.primitives import add, mul
from opwright.schedule.record import Schedule, WideAccess
from opwright.target import Target


class Access:
    def __init__(
        self, function: Function, schedule: Schedule, target: Target, scopes: Scopes, indices: Indices
    ) -> None:
        self._function = function
        self._schedule = schedule
        self._shuffles = target.has_simd_registers
        self._scopes = scopes
        self._indices = indices
        self._stages: dict[Stage, Memory] = {}
        self._wide = {(each.buffer, each.offset, each.mask, each.is_write): each for each in schedule.wide}
        self.scratch_bytes = ZERO
        self.in_scratch: Mapping[int, Memory] = {}  # buffers, by slot

    def memory(self, buffer: Buffer) -> Memory:
        if isinstance(buffer, Fragment):
            count = product(extent for extent, _ in buffer.layout).constant or 1
            return self._function.private_arrays.setdefault(buffer.slot, Memory(buffer.dtype, private=count))
        dtype = buffer.elements if isinstance(buffer, Words) else buffer.dtype
        whole = self.in_scratch.get(buffer.slot) or self._function.buffers.setdefault(buffer.slot, Memory(dtype))
        return whole if dtype is buffer.dtype else Memory(buffer.dtype, whole=whole)

    def load(self, load: Load, copy: Copy, mask: Bundle | None) -> Bundle:
        assert isinstance(load.source, Buffer)
        scope = self._scopes.home(load)
        memory, offset = self.memory(load.source), load.indices[0]
        if wide := self._wide.get((load.source, offset, load.mask, False)):
            return self._read_wide(memory, wide, load.source, copy, mask)
        if rows := self.crossing(offset, load.mask):
            first, (step, lanes) = copy.difference(*rows), self._lane_step(offset)
            starts = self._indices.starts(offset, first)
            blocks = [read_transposed(scope.builder, memory, start, step, len(rows), lanes) for start in starts]
            scope.values.update(
                ((load, first | row), bundle) for row, bundle in zip(rows, zip(*blocks, strict=True), strict=True)
            )
            return scope.values[load, copy]
        return self.read(scope.builder, memory, offset, load.axes, copy, mask)

    def _read_wide(self, memory: Memory, wide: WideAccess, source: Node, copy: Copy, mask: Bundle | None) -> Bundle:
        run, lane = _place_in_run(wide, copy)
        uniform = (wide.start, wide.mask, source)
        scope = max(map(self._scopes.home, uniform), key=lambda scope: scope.depth)
        key = *uniform, restrict(copy, wide.start.axes | wide.mask.axes), run
        if key not in scope.values:
            address = self._wide_address(scope.builder, memory, wide, copy, mask)
            scope.values[key] = (scope.builder.read(address, wide.length),)
        inner = max(scope, self._scopes.home(wide), key=lambda scope: scope.depth)
        return (inner.builder.shuffle(scope.values[key], [lane]),)

    def store_copies(self, place: Write | SharedTile, elements: Mapping[Copy, tuple[Bundle, Bundle | None]]) -> None:
        """`elements` has each copy's value and mask."""
        if isinstance(place, Write):
            memory, offset = self.memory(place.buffer), place.offset
        else:
            memory, offset = self.shared_memory(place), place.place
        if (wide := self.wide_store(place)) is None:
            for copy, (values, mask) in elements.items():
                self.store(memory, offset, copy, values, mask)
            return
        runs: dict[tuple[Copy, int], dict[int, Copy]] = {}
        for copy in elements:
            run, lane = _place_in_run(wide, copy)
            runs.setdefault((restrict(copy, wide.start.axes | wide.mask.axes), run), {})[lane] = copy
        build = self._scopes.current.builder
        for copies in runs.values():
            lanes = [elements[copies[lane]][0][0] for lane in range(wide.length)]
            address = self._wide_address(build, memory, wide, copies[0], elements[copies[0]][1])
            build.store(address, build.shuffle(lanes, range(wide.length)))

    def wide_store(self, place: Write | SharedTile) -> WideAccess | None:
        if isinstance(place, Write):
            return self._wide.get((place.buffer, place.offset, place.mask, True))
        return self._wide.get((None, place.place, TRUE, True))

    def _wide_address(
        self, build: Builder, memory: Memory, wide: WideAccess, copy: Copy, mask: Bundle | None
    ) -> Address:
        offset = build.index(add, self._indices.starts(wide.start, copy)[0], _place_in_run(wide, copy)[0])
        return Address(memory, offset, mask=build.spread(mask[0], wide.length) if mask else None, is_aligned=True)

    def read(
        self, build: Builder, memory: Memory, offset: Index, axes: frozenset[Axis], copy: Copy, mask: Bundle | None
    ) -> Bundle:
        vector = self._scopes.vector_of(axes)
        addresses = self._addresses(build, memory, offset, axes, copy, mask)
        if vector is None or vector.axis is None:
            return (build.read(addresses[0], 1),)
        if vector.axis not in offset.axes:  # one element, which some lane wants
            masks = [build.any_lane(address.mask) if address.mask else None for address in addresses]
            return tuple(
                build.spread(build.read(Address(memory, a.offset, mask=m), 1), vector.lanes)
                for a, m in zip(addresses, masks, strict=True)
            )
        stride = offset.stride(vector.axis)
        is_dense = stride is not ONE and not is_gathered(offset, vector.axis) and self._shuffles
        if stride and is_dense and addresses[0].mask and (stride.constant or 0) > 0:
            pairs = across(self._indices.starts(offset, copy), tuple(a.mask for a in addresses if a.mask))
            return tuple(read_strided_where(build, memory, start, stride.constant or 0, m) for start, m in pairs)
        if stride and is_dense and addresses[0].mask is None:
            return tuple(read_strided(build, memory, a.offset, stride.constant or 0, vector.lanes) for a in addresses)
        return tuple(build.read(address, vector.lanes) for address in addresses)

    def store(self, memory: Memory, offset: Index, copy: Copy, values: Bundle, mask: Bundle | None) -> None:
        build, vector = self._scopes.current.builder, self._scopes.vector_of(offset.axes)
        addresses = self._addresses(build, memory, offset, offset.axes, copy, mask)
        for address, value in zip(addresses, values * (len(addresses) // len(values)), strict=True):
            build.store(address, build.spread(value, vector.lanes) if vector else value)

    def store_interleaved(self, memory: Memory, offset: Index, copy: Copy, bundles: Sequence[Bundle]) -> None:
        """Vectors whose stride is their number, and which start at consecutive elements from `offset`."""
        build, vector = self._scopes.current.builder, self._scopes.vector
        assert vector is not None
        for start, *values in across(self._indices.starts(offset, copy), *bundles):
            store_interleaved(
                build, memory, start, [build.spread(value, vector.lanes) for value in values], vector.mask
            )

    def prefetch(self, buffer: Buffer, offset: Index) -> None:
        """One hint for each cache line that the copies of the current iteration would touch at `offset`."""
        scopes, vector = self._scopes, self._scopes.vector_of(offset.axes)
        if vector is None or vector.axis is None or (stride := offset.stride(vector.axis)) is None:
            return
        build, memory = scopes.current.builder, self.memory(buffer)
        if stride is ONE:
            copies, steps = (
                scopes.copies(offset.axes),
                range(0, vector.count * vector.lanes, CACHE_LINE // buffer.dtype.size),
            )
        else:
            copies, steps = [FIRST], range(vector.count * vector.lanes if self.crossing(offset, TRUE) else 0)
        for copy in copies:
            for step in steps:
                build.block.append(Prefetch(Address(memory, self._indices.starts(offset + stride * step, copy)[0]), 2))

    def prefetch_scalars(self, buffer: Buffer, offset: Index) -> None:
        """The copies are neighbours in memory, so the last is the one most likely to start a new line."""
        (start,) = self._indices.starts(offset, self._scopes.copies(offset.axes)[-1])
        self._scopes.current.builder.block.append(Prefetch(Address(self.memory(buffer), start), 1))

    def read_stage(self, build: Builder, stage: Stage, indices: Shape, copy: Copy) -> Bundle:
        if isinstance(stage, SharedTile):
            if wide := self._wide.get((None, indices[0], TRUE, False)):
                return self._read_wide(self.shared_memory(stage), wide, stage, copy, None)
            return self.read(build, self.shared_memory(stage), indices[0], indices[0].axes, copy, None)
        memory, offset = self.place(stage, indices, copy)
        if (vector := self._scopes.vector_of(stage.axes)) is not None:
            return tuple(build.read(address, vector.lanes) for address in self._panel(build, memory, offset, copy))
        with self._whole_vectors(stage):
            return self.read(build, memory, offset, offset.axes, copy, None)

    def shared_memory(self, tile: SharedTile) -> Memory:
        if tile not in self._stages:
            self._stages[tile] = self._scopes.root.builder.local_array(tile.body.dtype, tile.size)
        return self._stages[tile]

    def store_stage(self, stage: Stage, indices: Shape, copy: Copy, values: Bundle) -> None:
        memory, offset = self.place(stage, indices, copy)
        build = self._scopes.current.builder
        if self._scopes.vector_of(stage.axes) is None:
            with self._whole_vectors(stage):
                self.store(memory, offset, copy, values, None)
            return
        for address, value in zip(self._panel(build, memory, offset, copy), values, strict=True):
            build.store(address, value)

    @contextmanager
    def _whole_vectors(self, stage: Stage) -> Iterator[None]:
        """A stage is padded to whole vectors, because a load cannot take its data from a masked store in flight."""
        vector = self._scopes.vector
        mask = vector.mask if vector else None
        if vector and stage.over[-1] in self._schedule.vector:
            vector.mask = None
        yield
        if vector:
            vector.mask = mask

    def place(self, stage: Stage, indices: Shape, copy: Copy) -> tuple[Memory, Index]:
        """A stage holds one array for each copy of the loops around it, and their vectors are its elements."""
        lanes = self._schedule.lanes
        extents = [capacity(axis) for axis in stage.over]
        extents = [
            ceil_div(n, lanes) * lanes if a in self._schedule.vector else n
            for a, n in zip(stage.over, extents, strict=True)
        ]
        extents = list(stage.shape) if isinstance(stage, PaddedStage) else extents
        if stage not in self._stages:
            width = product(ONE * self._schedule.step(axis) for axis in stage.axes)
            size = product(extents) * width * stage.body.dtype.size
            self._stages[stage] = Memory(stage.body.dtype, self._indices.uniform(self.scratch_bytes))
            self.scratch_bytes += ceil_div(size, CACHE_LINE) * CACHE_LINE
        copies = self._scopes.copies(stage.axes)
        offset = flatten(indices, extents) + product(extents) * copies.index(restrict(copy, stage.axes))
        vector = self._scopes.vector_of(stage.axes)
        return self._stages[stage], offset * (vector.count * vector.lanes if vector else 1)

    def _panel(self, build: Builder, memory: Memory, offset: Index, copy: Copy) -> list[Address]:
        vector = self._scopes.vector
        assert vector is not None
        (start,) = self._indices.starts(offset, copy)
        return [Address(memory, build.compute(add, start, n * vector.lanes)) for n in range(vector.count)]

    def _addresses(
        self, build: Builder, memory: Memory, offset: Index, axes: frozenset[Axis], copy: Copy, mask: Bundle | None
    ) -> list[Address]:
        vector = self._scopes.vector_of(axes)
        if vector is None or vector.axis is None:
            return [Address(memory, self._indices.starts(offset, copy)[0], mask=mask[0] if mask else None)]
        stride = offset.stride(vector.axis)
        starts = self._indices.lanes(offset, copy) if stride is None else self._indices.starts(offset, copy)
        step = None if stride in (None, ZERO, ONE) else self._indices.uniform(stride or ONE)
        addresses = []
        for start, *own in across(starts, *([mask] if mask else [])):
            wanted = build.both(build.spread(own[0], vector.lanes) if own else None, vector.mask)
            if wanted and step:
                steps = build.index(mul, step, lane_numbers(vector.lanes, step.dtype))
                addresses.append(Address(memory, build.index(add, start, steps), mask=wanted))
            else:
                addresses.append(Address(memory, start, step, wanted, offset in self._schedule.aligned))
        return addresses * (vector.count // len(addresses))

    def crossing(self, offset: Index, mask: Expr) -> list[Copy]:
        """If vectors cut across an access that is contiguous along an unrolled loop, that loop's copies.

        Together they make a block that can be moved row by row and transposed in registers.
        """
        vector = self._scopes.vector_of(offset.axes)
        if vector is None or vector.axis is None or vector.mask or mask is not TRUE or not self._shuffles:
            return []
        if offset.stride(vector.axis) is not None and is_gathered(offset, vector.axis):
            for axis, count in self._scopes.unrolled(offset.axes):
                if offset.stride(axis) is ONE and count >= 4 and vector.lanes % count == 0:
                    return self._scopes.copies([axis])
        return []

    def store_transposed(self, memory: Memory, offset: Index, first: Copy, bundles: Sequence[Bundle]) -> None:
        build, (step, lanes) = self._scopes.current.builder, self._lane_step(offset)
        for start, *values in across(self._indices.starts(offset, first), *bundles):
            store_transposed(build, memory, start, step, [build.spread(value, lanes) for value in values])

    def _lane_step(self, offset: Index) -> tuple[Register, int]:
        vector = self._scopes.vector
        assert vector is not None and vector.axis is not None
        return self._indices.uniform(offset.stride(vector.axis) or ZERO), vector.lanes


def _place_in_run(wide: WideAccess, copy: Copy) -> tuple[int, int]:
    """How far its run is from the start, and its lane in that."""
    known = wide.offset - wide.start
    place: int = known.evaluate(dict.fromkeys(known.axes, 0) | dict(copy))
    return place - place % wide.length, place % wide.length
