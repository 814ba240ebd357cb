"""A statement for each stored definition, and a buffer for each output."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from opwright.ir.convolutions import Convolution
from opwright.ir.definitions import Define, Definition, Input, Load, Opaque, Program, Scatter, definitions_under
from opwright.ir.dtypes import DType
from opwright.ir.expressions import TRUE
from opwright.ir.index import ONE, ZERO, Shape, axes_of, indices_of, volume
from opwright.ir.inlining import open_load
from opwright.ir.loops import START, Loop, LoopResult, Sweep
from opwright.ir.reductions import bound_axes
from opwright.plan.draft import Draft
from opwright.plan.inlining import Inliner
from opwright.plan.overwrites import Overwrite, in_safe_order, scattered_inputs
from opwright.plan.statements import OpaqueStatement, Statement


class _Copy(Definition):
    """An output that repeats an input or another output."""

    position: int
    shape: Shape
    dtype: DType


def build_statements(draft: Draft) -> None:
    program = draft.program
    inliner = Inliner(program.definitions, set(draft.stored) - draft.never_read, draft.sizes, draft.target)
    homes = _shared_homes(program, set(draft.stored) - draft.never_read)
    in_place = scattered_inputs(program, draft.layout.into)
    homes = {start: last for start, last in homes.items() if start not in in_place}
    draft.buffers.places.update((scatter, draft.buffers.places[tensor]) for scatter, tensor in in_place.items())
    loops: set[Loop | Sweep] = set()
    for tensor in draft.stored:
        target = homes.get(tensor, tensor)
        if isinstance(tensor, Convolution):
            draft.statements.append(OpaqueStatement(tensor, tensor.operands, (target,)))
        elif isinstance(tensor, LoopResult) and (loop := tensor.loop) not in loops:
            loops.add(loop)
            targets = tuple(homes.get(result, result) for result in loop.results)
            draft.statements += [inliner.whole(*pair) for pair in zip(targets, loop.initial, strict=True) if pair[1]]  # type: ignore[arg-type]
            draft.statements.append(OpaqueStatement(loop, loop.invariants, targets))
        elif isinstance(tensor, Scatter) and tensor in in_place:
            draft.statements.append(Overwrite.of(inliner.statement(tensor), tensor.initial))
        elif not isinstance(tensor, LoopResult):
            if isinstance(tensor, Scatter) and tensor.initial not in homes:
                draft.statements.append(inliner.whole(target, tensor.initial))
            draft.statements.append(replace(inliner.statement(tensor), target=target))
    _place_outputs(draft, inliner, in_place)
    draft.fixed_sizes = inliner.fixed


def remove_dead_statements(draft: Draft) -> None:
    """Those that are empty, and those that only a gradient would have read."""
    draft.last_copies = [copy for copy in draft.last_copies if copy.target.numel is not ZERO]
    wanted = {*draft.results, *(copy.loads[0].source for copy in draft.last_copies)}
    kept: list[Statement | OpaqueStatement] = []
    for statement in reversed(draft.statements):
        if isinstance(statement, OpaqueStatement):
            if not wanted.isdisjoint(statement.targets):
                kept.append(statement)
                wanted.update(statement.operands, statement.targets)
        elif statement.target in wanted and ZERO not in (volume(statement.axes), statement.target.numel):
            kept.append(statement)
            wanted.update(load.source for load in statement.loads)
    draft.statements = in_safe_order(kept[::-1], draft.sizes)


def _place_outputs(draft: Draft, inliner: Inliner, in_place: Mapping[Definition, Input]) -> None:
    program, buffers = draft.program, draft.buffers
    into, stacked = dict(enumerate(draft.layout.into)), dict(enumerate(draft.layout.stacked))
    for position, (output, strides) in enumerate(zip(program.outputs, buffers.orders.output_strides(), strict=True)):
        slot, shape, start = into.get(position), output.shape, ZERO
        if output in in_place and in_place[output].slot == slot:  # it is there already, and its own slot stays idle
            buffers.allocate(_Copy(position, shape, output.dtype), shape, buffers.strides(output))
            draft.results.append(output)
            continue
        is_copied = output in buffers or position in draft.postponed
        is_copied |= isinstance(output, Opaque) and slot is not None  # it cannot be shown to read in step
        is_copied |= _is_across_sweep(output, strides)
        result = _Copy(position, output.shape, output.dtype) if is_copied else output
        if position in draft.postponed:
            aside, indices = _Copy(-1 - position, output.shape, output.dtype), indices_of(output.shape)
            draft.statements.append(inliner.whole(aside, output))
            draft.last_copies.append(Statement(result, indices, bound_axes(indices), aside.element))
        elif is_copied:
            draft.statements.append(inliner.whole(result, output))
        if slot is not None:
            shape, strides = program.inputs[slot].shape, buffers.strides(program.inputs[slot])
        if places := draft.layout.places[len(program.inputs) :]:
            shape, strides, start = places[position].shape, places[position].strides, places[position].start
        if (dim := stacked.get(position)) is not None:
            start = START * strides[dim]
        buffers.allocate(result, shape, strides, start)
        if (
            slot is None
            and not is_copied
            and (found := _permuted_source(output, program))
            and found[0] not in buffers
            and not _is_across_sweep(found[0], tuple(strides[dim] for dim in found[1]))
        ):
            result, dims = found  # it is made in the output's buffer, and the statement that would copy it goes
            permuted = tuple(strides[dim] for dim in dims)
            buffers.places[result] = replace(buffers.places[output], shape=result.shape, strides=permuted)
        draft.results.append(result)


def _is_across_sweep(tensor: Definition, strides: Shape) -> bool:
    """Whether it is a sweep's result, and these strides would scatter the vectors of each step."""
    moving = [stride for extent, stride in zip(tensor.shape, strides, strict=True) if extent is not ONE]
    return isinstance(tensor, LoopResult) and isinstance(tensor.loop, Sweep) and moving[-1:] not in ([], [ONE])


def _permuted_source(output: Definition, program: Program) -> tuple[Definition, list[int]] | None:
    """The scatter or loop's result that the output only transposes, and the output's dimension for each of its own."""
    body = output.body if isinstance(output, Define) else None
    while isinstance(body, Load) and isinstance(body.source, Define) and isinstance(body.source.body, Load):
        body = open_load(body)
    if not isinstance(body, Load) or body.mask is not TRUE or not isinstance(body.source, Scatter | LoopResult):
        return None
    # A scatter loses its vectors there, which only a program that is short of memory has reason to accept.
    is_in_chunks = any(isinstance(tensor, LoopResult) for tensor in definitions_under([body.source]))
    if not is_in_chunks and program.memory.limit is None:
        return None
    is_read = program.outputs.count(output) > 1 or any(output in tensor.sources for tensor in program.definitions)
    if is_read or body.source in program.outputs:
        return None
    axes = list(axes_of(output.shape))
    dims = [axes.index(position.atom) if position.atom in axes else 0 for position in body.indices]
    moving = [(dim, extent) for dim, extent in zip(dims, body.source.shape, strict=True) if extent is not ONE]
    is_whole = sorted(moving, key=lambda pair: pair[0]) == [
        pair for pair in enumerate(output.shape) if pair[1] is not ONE
    ]
    is_plain = all(
        position is ZERO if extent is ONE else position.atom in axes
        for position, extent in zip(body.indices, body.source.shape, strict=True)
    )
    return (body.source, dims) if axes and is_whole and is_plain else None


def _shared_homes(program: Program, stored: set[Definition]) -> dict[Definition, Definition]:
    """What is stored only as the start of a scatter is made in the memory of the chain's last."""
    readers = Counter(source for tensor in program.definitions for source in tensor.sources)
    last: dict[Definition, Definition] = {}
    for tensor in reversed(program.definitions):
        if isinstance(tensor, Scatter) and (start := tensor.initial) in stored:
            is_read = readers[start] > 1 or start in program.outputs or any(x.source is start for x in tensor.loads)
            if not is_read:
                last[start] = last.get(tensor, tensor)
    return last
