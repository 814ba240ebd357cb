"""Lowering the writes of a kernel, once all their loops are open."""

from opwright.codegen.loop_ir.builder import literal
from opwright.codegen.lowering.accumulators import merge_lanes
from opwright.codegen.lowering.scopes import FIRST, Bundle, Copy, Scopes, across, restrict
from opwright.codegen.lowering.values import Values
from opwright.ir.definitions import loads_in, local_nodes
from opwright.ir.expressions import FALSE, TRUE, Apply
from opwright.ir.kernel.nodes import Write
from opwright.ir.primitives import CHECKS, select
from opwright.target import Target


def lower_writes(writes: list[Write], scopes: Scopes, values: Values, target: Target) -> None:
    access = values.access
    if target.runs_in_lockstep and all(write.reducer and _is_one_update(write, scopes) for write in writes):
        for write in writes:
            _write_if_wanted(write, scopes, values, target)
        return
    if target.has_simd_registers and len(writes) == 1 and _masks_whole_vectors(writes[0], scopes):
        _write_if_wanted(writes[0], scopes, values, target)
        return
    for write in (
        writes if target.runs_in_lockstep else ()
    ):  # no load can be started early from behind a conditional store
        for copy in scopes.copies(write.loops):
            values.of(write.value, copy)
    written = {write.buffer for write in writes}
    for load in loads_in(writes):  # an input that is updated in place is read before any of it is written
        if load.source in written and load.axes <= scopes.by_axis.keys():
            for copy in scopes.copies(load.axes):
                values.of(load, copy)
    while writes:
        write = writes[0]
        memory, siblings = (
            access.memory(write.buffer),
            _interleaved(write, writes, scopes) if target.has_simd_registers else [],
        )
        writes = [other for other in writes if other not in (siblings or [write])]
        if write.reducer is not None:
            _accumulate(write, scopes, values)
            continue
        if access.wide_store(write):
            copies = scopes.copies(write.loops)
            access.store_copies(write, {c: (values.of(write.value, c), values.mask(write.mask, c)) for c in copies})
            continue
        rows = access.crossing(write.offset, write.mask)
        for copy in scopes.copies(write.loops):
            if rows:
                if copy.isdisjoint(frozenset().union(*rows)):
                    access.store_transposed(
                        memory, write.offset, copy, [values.of(write.value, copy | r) for r in rows]
                    )
            elif siblings:
                access.store_interleaved(memory, write.offset, copy, [values.of(w.value, copy) for w in siblings])
            else:
                access.store(memory, write.offset, copy, values.of(write.value, copy), values.mask(write.mask, copy))


def _interleaved(first: Write, writes: list[Write], scopes: Scopes) -> list[Write]:
    """The writes that fill the gaps of a strided one, starting with it, if they fill them all."""
    vector = scopes.vector_of(first.offset.axes)
    stride = first.offset.stride(vector.axis) if vector and vector.axis else None
    plain = [write for write in writes if write.buffer is first.buffer and write.mask is TRUE and not write.reducer]
    if stride is None or not 1 < (stride.constant or 0) <= len(plain):
        return []
    by_distance = {(write.offset - first.offset).constant: write for write in plain}
    wanted = range(stride.constant or 0)
    return [by_distance[distance] for distance in wanted] if all(d in by_distance for d in wanted) else []


def _is_one_update(write: Write, scopes: Scopes) -> bool:
    is_in_loop = scopes.current.builder is not scopes.root.builder
    return is_in_loop and scopes.vector is None and len(scopes.copies(write.loops)) == 1


def _masks_whole_vectors(write: Write, scopes: Scopes) -> bool:
    """Then a branch is better than a masked store, which some CPUs take many cycles over."""
    is_one_test = scopes.vector_of(write.mask.axes) is None and len(scopes.copies(write.mask.axes)) == 1
    is_innermost = scopes.vector is scopes.current and len(scopes.copies(write.loops)) == 1
    return write.mask is not TRUE and is_one_test and is_innermost


def _write_if_wanted(write: Write, scopes: Scopes, values: Values, target: Target) -> None:
    """On a GPU most of a scatter's updates belong to other work-items, and a branch passes over them."""
    for node in local_nodes([write]):
        if isinstance(node, Apply) and node.primitive in CHECKS and node.axes <= scopes.by_axis.keys():
            values.of(node, FIRST)
    with scopes.current.branch(values.of(write.mask, FIRST)[0]):
        if write.reducer:
            _accumulate(write.changed(mask=TRUE), scopes, values)
        else:
            lower_writes([write.changed(mask=TRUE)], scopes, values, target)


def _accumulate(write: Write, scopes: Scopes, values: Values) -> None:
    """Copies of the body that go to one place are combined in registers first."""
    reducer, build, access = write.reducer, scopes.current.builder, values.access
    assert reducer is not None
    dtype, loops = write.value.dtype, frozenset(write.loops)
    identity = literal(reducer.identity(dtype).value, dtype)

    def combine(a: Bundle, b: Bundle) -> Bundle:
        return tuple(build.compute(reducer.combine, *pair) for pair in across(a, b))

    terms: dict[Copy, Bundle] = {}
    for copy in scopes.copies(loops):
        place, term = restrict(copy, write.offset.axes | write.mask.axes), values.of(write.value, copy)
        terms[place] = combine(terms[place], term) if place in terms else term
    vector = scopes.vector_of(loops)
    for copy, term in terms.items():
        if vector and vector.axis not in write.offset.axes:
            vectors = [build.spread(value, vector.lanes) for value in term] * (vector.count // len(term))
            merged: Bundle = (build.compute(select, vector.mask, vectors[0], identity) if vector.mask else vectors[0],)
            for value in vectors[1:]:
                merged = combine(merged, (value,))[:1]
            term = merge_lanes(build, reducer, merged)
        memory, mask = access.memory(write.buffer), values.mask(write.mask, copy)
        old = access.read(build, memory, write.offset, write.offset.axes, copy, mask)
        if write.fresh is not FALSE:
            fresh = values.of(write.fresh, copy)[0]
            fresh = build.any_lane(fresh)
            old = tuple(build.compute(select, fresh, identity, value) for value in old)
        access.store(memory, write.offset, copy, combine(old, term), mask)
