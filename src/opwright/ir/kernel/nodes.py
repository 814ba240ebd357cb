"""A kernel before it is scheduled: writes to flat buffers, with no order among their loops."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from opwright.ir.definitions import Definition, Load, is_local, local_nodes
from opwright.ir.dtypes import DTYPES, FLOAT32, INT32, UINT32, DType
from opwright.ir.expressions import Expr
from opwright.ir.index import ONE, Axis, Index, Shape, Size
from opwright.ir.kernel.steps import Strided
from opwright.ir.node import NO_AXES, Node, rewrite
from opwright.ir.reductions import Reduce, Reducer, axes_outside, bound_axes
from opwright.matrix_instructions import MatrixInstruction

# Stands in the offset of a partial result for the number of its split, until a schedule splits the reduction's range.
SPLIT = Size("part")


class NestedAxis(Axis):
    """An axis of a reduction that is not stored, but rematerialised inside its consumer's loops."""


def is_nested(reduction: Reduce) -> bool:
    return any(isinstance(axis, NestedAxis) for axis in reduction.over[:1])


class Buffer(Definition):
    """Memory, addressed by one offset in elements."""

    slot: int
    dtype: DType
    layout: tuple[tuple[Index, Index], ...]  # the extent and the stride of each of the tensor's dimensions
    shape = ()

    @staticmethod
    def of(whole: Strided) -> "Buffer":
        layout = tuple(pair for pair in zip(whole.shape, whole.strides, strict=True) if pair[0] is not ONE)
        return Buffer(whole.slot, whole.dtype, layout)


class Words(Buffer):
    """A buffer of narrower `elements`, read and addressed 32 bits at a time. Its layout is still the elements'."""

    slot: int
    dtype: DType
    layout: tuple[tuple[Index, Index], ...]
    elements: DType

    @staticmethod
    def over(buffer: Buffer) -> "Words":
        return Words(buffer.slot, UINT32, buffer.layout, buffer.dtype)


class Fragment(Buffer):
    """A work-item's own part of a buffer, in its registers. Each offset is a constant once the code is unrolled."""


class Write(Node):
    """`buffer[offset] = value` at each point of `loops` where `mask` holds.

    With a reducer, the value is combined with what the buffer holds, except where `fresh` says it holds nothing yet.
    """

    buffer: Buffer
    offset: Index
    loops: tuple[Axis, ...]
    value: Expr
    mask: Expr
    reducer: Reducer | None
    fresh: Expr

    def free_axes(self) -> frozenset[Axis]:
        return NO_AXES

    @classmethod
    def build(cls, *fields: Any) -> "Write":
        buffer, offset, loops, *rest = fields
        return cls(buffer, offset, bound_axes(loops), *rest)

    def changed(self, **changes: Any) -> "Write":
        return self.build(*(changes.get(name, old) for name, old in zip(self.field_names, self.fields, strict=True)))


class Stage(Node):
    """An array in a thread's scratch memory that holds `body` at each point of `over`.

    A packed panel, a row of exponentials and a strip of pairwise scores are all stages.
    """

    over: tuple[Axis, ...]
    body: Expr

    @property
    def loops(self) -> tuple[Axis, ...]:
        """Those that fill it."""
        return self.over

    def free_axes(self) -> frozenset[Axis]:
        return axes_outside(self.loops, self.body)


class Accumulation(Stage):
    """A stage that holds the reduction of `body` along an axis whose loop is outside those of the stage itself."""

    over: tuple[Axis, ...]
    body: Expr
    reducer: Reducer
    along: Axis

    @property
    def loops(self) -> tuple[Axis, ...]:
        return self.along, *self.over


class SharedTile(Stage):
    """An array of `size` in a work-group's shared memory, with `body` at `place` for each point of `over`."""

    over: tuple[Axis, ...]
    body: Expr
    place: Index
    size: int


class NextTile(SharedTile):
    """Double buffering: each trip of a loop reads one half of it, and meanwhile fills the other for the next."""


class PaddedStage(Stage):
    """Its array has a `shape` that is larger than the points that are filled."""

    over: tuple[Axis, ...]
    body: Expr
    shape: Shape


class TileSums(PaddedStage):
    """A matrix of sums, of which each point of `over` is a square of four of AMX's registers.

    Its body multiplies the squares that start at two elements of other stages, for `steps` steps along their first
    dimension. The sums go on from one trip of `along` to the next.
    """

    over: tuple[Axis, ...]
    body: Expr
    shape: Shape
    steps: Index
    along: Axis

    @property
    def loops(self) -> tuple[Axis, ...]:
        return bound_axes((self.along, *self.over))


class MatrixProduct(Expr):
    """As the term of a sum, what matrix instructions add to one result where `mask` holds.

    A dot product takes two `registers`. Each of a warp's takes six, and gives a work-item the four `results` along
    two axes.
    """

    instruction: MatrixInstruction
    registers: tuple[Expr, ...]
    results: tuple[Axis, ...]
    mask: Expr

    @cached_property
    def dtype(self) -> DType:  # type: ignore[override]
        return FLOAT32 if DTYPES[self.instruction.left].is_float else INT32


class MatrixSum(Reduce):
    """A sum whose instructions are all in its one term, and so has no axis. They add to `start`."""

    reducer: Reducer
    over: tuple[Axis, ...]
    body: Expr
    start: Expr

    def free_axes(self) -> frozenset[Axis]:
        return self.body.axes | self.start.axes

    @classmethod
    def build(cls, *fields: Any) -> Expr:
        return cls(*fields)


class StageLoad(Expr):
    """An element of a stage."""

    stage: Stage
    indices: Shape

    @cached_property
    def dtype(self) -> DType:  # type: ignore[override]
        return self.stage.body.dtype


@dataclass(frozen=True)
class Kernel:
    writes: tuple[Write, ...]
    rows: frozenset[Axis] | None = None  # the loops that must be outermost, where reductions need any
    summed: frozenset[Axis] = frozenset()  # the loops that partial results are reduced over
    pairwise: bool = False  # its reductions read their operands many times over
    scatters: bool = False
    split_count: Size | None = (
        None  # stands for its number of splits in later shapes and kernels, until it is scheduled
    )

    @cached_property
    def nodes(self) -> list[Node]:
        return local_nodes(self.writes)

    @cached_property
    def reductions(self) -> list[Reduce]:
        return [node for node in self.nodes if isinstance(node, Reduce)]

    @cached_property
    def offsets(self) -> list[Index]:
        """Of every access to memory, writes first."""
        loads = [node.indices[0] for node in self.nodes if isinstance(node, Load)]
        return [write.offset for write in self.writes] + loads

    @cached_property
    def sources(self) -> list[Buffer]:
        """The buffers that it reads, if only for the length of a loop."""
        nodes = [*self.nodes, *local_nodes(axis.extent for axis in self.axes if axis.extent.constant is None)]
        read = dict.fromkeys(node.source for node in nodes if isinstance(node, Load))
        return [source for source in read if isinstance(source, Buffer)]

    @cached_property
    def buffers(self) -> list[Buffer]:
        return list(dict.fromkeys([*self.sources, *(write.buffer for write in self.writes)]))

    @cached_property
    def updated(self) -> list[Buffer]:
        """The buffers that are read at the places where they are written."""
        read = {(node.source, node.indices[0]) for node in self.nodes if isinstance(node, Load)}
        own = [write for write in self.writes if write.buffer in self.sources]
        return [write.buffer for write in own if self.scatters or (write.buffer, write.offset) in read]

    @property
    def slots(self) -> list[int]:
        return [buffer.slot for buffer in self.buffers]

    @cached_property
    def binders(self) -> list[tuple[Axis, ...]]:
        return [write.loops for write in self.writes] + [reduction.over for reduction in self.reductions]

    @cached_property
    def axes(self) -> list[Axis]:
        return list(dict.fromkeys(axis for binder in self.binders for axis in binder))

    @cached_property
    def outer(self) -> list[Axis]:
        """The loops that every write has, and that may be outermost."""
        shared = [axis for axis in self.writes[0].loops if all(axis in write.loops for write in self.writes)]
        return shared if self.rows is None else [axis for axis in shared if axis in self.rows]

    def rewritten(
        self, given: Mapping[Any, Any] | None = None, rule: Callable[[Any, Any], Any] | None = None
    ) -> "Kernel":
        """With axes replaced, in the loops that bind them too, or with sizes replaced."""
        of_sizes = any(isinstance(key, Size) for key in given or ())
        enter = (lambda node: True) if of_sizes else is_local
        new = rewrite(self.writes, rule, given, enter)

        def follow(axes: frozenset[Axis]) -> frozenset[Axis]:
            return frozenset(bound_axes(new.get(axis, axis) for axis in axes))

        rows = None if self.rows is None else follow(self.rows)
        return replace(self, writes=tuple(new[w] for w in self.writes), rows=rows, summed=follow(self.summed))
