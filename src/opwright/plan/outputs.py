"""A statement for each stored definition, and a buffer for each output."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from opwright.ir.definitions import Definition, Input, Program, Scatter
from opwright.ir.dtypes import DType
from opwright.ir.index import ZERO, Shape, indices_of, volume
from opwright.ir.reductions import bound_axes
from opwright.plan.draft import Draft
from opwright.plan.inlining import Inliner
from opwright.plan.statements import Statement


class _Copy(Definition):
    """An output that repeats an input or another output."""

    position: int
    shape: Shape
    dtype: DType


def build_statements(draft: Draft) -> None:
    program = draft.program
    inliner = Inliner(program.definitions, set(draft.stored) - draft.never_read, draft.sizes, draft.target)
    last = _continued_scatters(program)
    for tensor in draft.stored:
        target = last.get(tensor, tensor)
        if isinstance(tensor, Scatter) and tensor.initial not in last:
            draft.statements.append(inliner.whole(target, tensor.initial))
        draft.statements.append(replace(inliner.statement(tensor), target=target))
    _place_outputs(draft, inliner)
    draft.fixed_sizes = inliner.fixed


def remove_dead_statements(draft: Draft) -> None:
    draft.last_copies = _live(draft.last_copies, draft.results)
    copied = (copy.loads[0].source for copy in draft.last_copies)
    draft.statements = _live(draft.statements, [*draft.results, *copied])


def _place_outputs(draft: Draft, inliner: Inliner) -> None:
    program, buffers = draft.program, draft.buffers
    into = dict(enumerate(draft.layout.into))
    for position, (output, strides) in enumerate(zip(program.outputs, buffers.orders.output_strides(), strict=True)):
        is_copied = output in buffers or position in draft.postponed
        result = _Copy(position, output.shape, output.dtype) if is_copied else output
        if position in draft.postponed:
            aside, indices = _Copy(-1 - position, output.shape, output.dtype), indices_of(output.shape)
            draft.statements.append(inliner.whole(aside, output))
            draft.last_copies.append(Statement(result, indices, bound_axes(indices), aside.element))
        elif is_copied:
            draft.statements.append(inliner.whole(result, output))
        if (slot := into.get(position)) is not None:
            strides = buffers.strides(program.inputs[slot])
        buffers.allocate(result, output.shape, strides)
        draft.results.append(result)


def _live(statements: list[Statement], results: Sequence[Definition]) -> list[Statement]:
    """Without those that are empty, and those that only a gradient would have read."""
    wanted = set(results)
    kept = []
    for statement in reversed(statements):
        if statement.target in wanted and volume(statement.axes) is not ZERO and statement.target.numel is not ZERO:
            kept.append(statement)
            wanted.update(load.source for load in statement.loads if not isinstance(load.source, Input))
    return kept[::-1]


def _continued_scatters(program: Program) -> dict[Definition, Definition]:
    """A scatter that is only the start of another is made in the memory of the last of their chain."""
    readers = Counter(source for tensor in program.definitions for source in tensor.sources)
    last: dict[Definition, Definition] = {}
    for tensor in reversed(program.definitions):
        if isinstance(tensor, Scatter) and isinstance(start := tensor.initial, Scatter):
            is_read = readers[start] > 1 or start in program.outputs or any(x.source is start for x in tensor.loads)
            if not is_read:
                last[start] = last.get(tensor, tensor)
    return last
