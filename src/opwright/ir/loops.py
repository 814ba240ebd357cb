"""A program that is run again and again, over consecutive ranges of rows."""

from functools import cached_property

from opwright.ir.definitions import Definition, Opaque, Program
from opwright.ir.dtypes import DType
from opwright.ir.index import Index, Shape, Size, index
from opwright.ir.node import Node

_FIRST, _LENGTH = Size("first_row"), Size("rows")  # a size is at least 1, so the first row is counted from 1
# A body knows its range by these.
START, LENGTH = index(_FIRST) - 1, index(_LENGTH)


class Loop(Node):
    """Each trip takes `step` of the `rows`, and the last takes what is left.

    The body has an input for each of its outputs, and then one for each of the `invariants`. An output with an
    `initial` value is carried to its input for the next trip. Any other is a piece of a result that is `stacked` along
    one dimension, and its input, which is that whole result, is not read.
    """

    body: Program
    rows: Index
    step: Index
    initial: tuple[Definition | None, ...]
    stacked: tuple[int | None, ...]
    invariants: tuple[Definition, ...]

    @property
    def results(self) -> "tuple[LoopResult, ...]":
        return tuple(LoopResult(self, position) for position in range(len(self.body.outputs)))


class LoopResult(Opaque):
    loop: Loop
    position: int

    @cached_property
    def sources(self) -> tuple[Definition, ...]:
        return (*filter(None, self.loop.initial), *self.loop.invariants)

    @cached_property
    def shape(self) -> Shape:  # type: ignore[override]
        return self.loop.body.inputs[self.position].shape

    @cached_property
    def dtype(self) -> DType:  # type: ignore[override]
        return self.loop.body.inputs[self.position].dtype


def trips(rows: int, step: int) -> list[dict[Size, int]]:
    """The sizes that each trip adds to the call's."""
    return [{_FIRST: start + 1, _LENGTH: min(step, rows - start)} for start in range(0, rows, step)]
