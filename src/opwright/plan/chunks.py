"""Chunking: large intermediates are stored for a few rows at a time, in a `Loop`.

    for rows in chunks:
        logits = x[rows] @ w.T
        loss[rows] = f(logits)          # stacked
        dw += g(logits).T @ x[rows]     # carried

Every product runs as it would on stored operands, and nothing is computed twice.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from opwright.ir import lineage
from opwright.ir.convolutions import Convolution, Side
from opwright.ir.definitions import (
    STORE_ANYTHING,
    Define,
    Definition,
    Input,
    Load,
    Program,
    Scan,
    Scatter,
    define,
    domain_of,
    is_local,
)
from opwright.ir.dtypes import DType
from opwright.ir.expressions import Expr
from opwright.ir.index import ONE, ZERO, Index, N, Shape, axes_of, flatten, index, indices_of, product, total, unflatten
from opwright.ir.loops import LENGTH, START, Loop, LoopResult
from opwright.ir.node import Node, postorder, rewrite
from opwright.ir.reductions import SUM, Reduce, Reducer
from opwright.ir.sizes import Sizes
from opwright.plan.cost import bytes_of, maximum_of, peak
from opwright.plan.rows import Region, region_around
from opwright.plan.storage import in_outputs, stored_definitions, stored_sources
from opwright.target import Target

T = TypeVar("T")

_AMORTISING_ROWS = 256  # over which reading a weight again, and adding to its gradient, cost little
_LABELS = ((0,), (0, 1), (0, 1, 2), (1,), (2,), (3,))  # among the dimensions that are longer than 1


@dataclass(frozen=True)
class Chunked:
    program: Program
    body_bytes: Index = ZERO  # the most that one trip stores
    repeated_bytes: Index = ZERO  # what the trips after the first move again


def in_chunks(program: Program, chunk_bytes: int, sizes: Sizes, target: Target) -> Chunked:
    """For the intermediates over the program's allowance. One whose rows cannot be taken apart is stored whole."""
    rule = program.memory

    def is_large(tensor: Definition) -> bool:
        return not isinstance(tensor, Input | LoopResult) and not sizes.at_least(rule.allowance, tensor.numel)

    plain = program.without_rules()
    chunked, refused = Chunked(plain.with_memory(STORE_ANYTHING)), set[Definition]()
    while True:
        program = chunked.program
        stored = stored_definitions(program, set(), sizes, target)
        passed_over = refused | in_outputs(program)
        pivots = [tensor for tensor in stored if is_large(tensor) and tensor not in passed_over]
        if not pivots:
            largest = maximum_of([rule.allowance, *(tensor.numel for tensor in passed_over)], sizes)
            return replace(chunked, program=program.with_memory(rule.settled(largest)))
        pivot = max(pivots, key=lambda tensor: sizes.hint(tensor.numel))
        best: Chunker | None = None
        uncounted = set() if rule.limit is None else in_outputs(program)  # such as the gradient of a large weight
        long = [dim for dim, extent in enumerate(pivot.shape) if extent is not ONE]
        for label in (label for label in _LABELS if label[-1] < len(long)):
            if region := region_around(pivot, tuple(long[n] for n in label), program, is_large):
                found = Chunker(program, region, set(stored), sizes)
                if any(sizes.at_least(t.numel, pivot.numel) for t in found.results if t not in uncounted):
                    continue  # as much would be stored anyway
                best = found if best is None or not sizes.at_least(found.row_bytes, best.row_bytes) else best
                if sizes.at_least(chunk_bytes, best.row_bytes):
                    break
        if best is None:
            refused.add(pivot)
        else:
            new = best.chunked(chunk_bytes, is_limited=rule.limit is not None)
            most = maximum_of([chunked.body_bytes, new.body_bytes], sizes)
            chunked = Chunked(new.program, most, chunked.repeated_bytes + new.repeated_bytes)


class Chunker:
    """Turns one region of a program into a loop."""

    def __init__(self, program: Program, region: Region, stored: set[Definition], sizes: Sizes) -> None:
        self._program, self._region, self._stored, self._sizes = program, region, stored, sizes
        mapped = {tensor: rows.dims for tensor, rows in region.items() if rows.dims}
        first, dims = next(iter(mapped.items()))
        self._rows = product(first.shape[dim] for dim in dims)
        others = [tensor for tensor in program.definitions if tensor not in region]
        wanted = {*program.outputs, *(source for tensor in others for source in tensor.sources)}
        self.results = [tensor for tensor in region if tensor in wanted]
        kept = stored.union(self.results)
        steps = [[tensor, *stored_sources(tensor, kept)] for tensor in region if tensor in kept]
        per_row = {t: product(_without(t.shape, dims)) * t.dtype.size for t, dims in mapped.items() if t in stored}
        self.row_bytes = maximum_of([ONE, peak(steps, per_row, sizes)], sizes)

    def chunked(self, chunk_bytes: int, is_limited: bool) -> Chunked:
        region = self._region
        pieces: dict[Definition, Definition] = {}
        for tensor in region:
            pieces[tensor] = self._piece(tensor, pieces)
        results = [
            Input(slot, _with_rows(tensor.shape, region[tensor].dims, self._rows), tensor.dtype)
            for slot, tensor in enumerate(self.results)
        ]
        stand_ins = [_Carried(slot, tensor.shape, tensor.dtype) for slot, tensor in enumerate(results)]
        outputs = [self._output(t, pieces[t], carried) for t, carried in zip(self.results, stand_ins, strict=True)]
        outside = (self._stored - region.keys()).union(self._program.inputs)
        reached = postorder(outputs, lambda tensor: () if tensor in outside else tensor.sources)
        invariants = tuple(tensor for tensor in reached if tensor in outside)
        inputs = [*results, *(Input(slot, t.shape, t.dtype) for slot, t in enumerate(invariants, len(results)))]
        inner = rewrite(outputs, given=dict(zip((*stand_ins, *invariants), inputs, strict=True)))
        lineage.note(pieces)
        lineage.note(inner)
        body = Program(
            tuple(inputs), tuple(inner[output] for output in outputs), STORE_ANYTHING, (None,) * len(outputs)
        )

        carried = [tensor for tensor in self.results if not region[tensor].dims]
        whole = [t for t in invariants if self._rows not in t.shape]
        repeated = total(map(bytes_of, [*whole, *carried, *carried]))
        step = self._step(chunk_bytes, ZERO if is_limited else repeated)
        initial = tuple(None if region[tensor].dims else _initial(tensor) for tensor in self.results)
        stacked = tuple(min(region[tensor].dims, default=None) for tensor in self.results)
        loop = Loop(body, self._rows, step, initial, stacked, invariants)
        lineage.note(dict(zip(self.results, loop.results, strict=True)))
        given = {
            t: _unflattened(result, t, region[t].dims) for t, result in zip(self.results, loop.results, strict=True)
        }
        return Chunked(
            self._program.rewritten(given=given), self.row_bytes * step, repeated * ((self._rows - 1) // step)
        )

    def _step(self, chunk_bytes: int, repeated: Index) -> Index:
        """A power of two, so that plans serve many sizes and the usual batches leave no remainder."""
        at_least, step = self._sizes.at_least, 1
        while at_least(self._rows, 2 * step) and (
            at_least(chunk_bytes, self.row_bytes * 2 * step)
            or (step < _AMORTISING_ROWS and at_least(repeated, self.row_bytes * 4 * step))
        ):
            step *= 2
        return index(step)

    def _piece(self, tensor: Definition, pieces: Mapping[Definition, Definition]) -> Definition:
        """The definition for one chunk's rows. One that is accumulated gives that chunk's share."""
        rows = self._region[tensor]
        shape = _with_rows(tensor.shape, rows.dims, LENGTH)
        if isinstance(tensor, Convolution):
            weight = tensor.sides[Side.WEIGHT]
            first, second = (x if x is weight else pieces.get(x) or _sliced(x, (0,)) for x in tensor.operands)
            return Convolution(tensor.side, (first, second), tensor.window, shape)
        domain = domain_of(tensor)
        places = tuple(domain.index(axis) for axis in rows.axes)
        extents = _with_rows(tuple(axis.extent for axis in domain), places, LENGTH)
        point = dict(
            zip(domain, _whole_place(indices_of(extents), [axis.extent for axis in domain], places), strict=True)
        )
        row = indices_of(extents)[min(places)]

        def from_piece(original: Node, node: Node) -> Node:
            if isinstance(node, Load) and node.source in pieces:
                return pieces[node.source].at(_with_rows(node.indices, self._region[node.source].dims, row), node.mask)
            return node

        def moved(part: N) -> N:
            return rewrite([part], from_piece, point, is_local)[part]

        match tensor:
            case Scatter():
                indices = _with_rows(tuple(map(moved, tensor.indices)), rows.dims, row)
                start = pieces.get(tensor.initial) or _sliced(tensor.initial, rows.dims)
                return Scatter(start, tensor.reducer, extents, indices, moved(tensor.value), moved(tensor.mask))
            case Scan():
                along = _with_rows(tuple(range(len(tensor.shape))), rows.dims, -1).index(tensor.along)
                return Scan(shape, along, moved(tensor.body), tensor.start)
            case Define(body=Reduce() as whole):
                return Define(shape, Reduce.build(whole.reducer, axes_of(extents)[len(shape) :], moved(whole.body)))
        assert isinstance(tensor, Define)
        return Define(shape, moved(tensor.body))

    def _output(self, tensor: Definition, piece: Definition, carried: Definition) -> Definition:
        if self._region[tensor].dims:
            return piece
        if isinstance(piece, Scatter):
            return Scatter(carried, *piece.fields[1:])
        return Define(piece.shape, _reducer(tensor).combine(carried.element, piece.element))


class _Carried(Definition):
    """Stands for an input of a body until its inputs can be told from those of the program around it."""

    slot: int
    shape: Shape
    dtype: DType


def _reducer(tensor: Definition) -> Reducer:
    return tensor.body.reducer if isinstance(tensor, Define) and isinstance(tensor.body, Reduce) else SUM


def _initial(tensor: Definition) -> Definition:
    return (
        tensor.initial if isinstance(tensor, Scatter) else Define(tensor.shape, _reducer(tensor).identity(tensor.dtype))
    )


def _without(items: Sequence[T], dims: Sequence[int]) -> list[T]:
    return [item for dim, item in enumerate(items) if dim not in dims]


def _with_rows(items: tuple[T, ...], dims: Sequence[int], rows: T) -> tuple[T, ...]:
    """With the items at `dims` replaced by one, where the first of them stood."""
    rest = _without(items, dims)
    return (*rest[: min(dims)], rows, *rest[min(dims) :]) if dims else items


def _whole_place(place: Shape, shape: Sequence[Index], dims: Sequence[int]) -> Shape:
    """From a place in a chunk to that in a whole tensor of `shape`."""
    found = dict(zip(dims, unflatten(START + place[min(dims)], tuple(shape[dim] for dim in dims)), strict=True))
    rest = iter(_without(place, [min(dims)]))
    return tuple(found[dim] if dim in found else next(rest) for dim in range(len(shape)))


def _sliced(tensor: Definition, dims: Sequence[int]) -> Definition:
    if not dims:
        return tensor
    return define(_with_rows(tensor.shape, dims, LENGTH), lambda i: tensor.at(_whole_place(i, tensor.shape, dims)))


def _unflattened(result: Definition, like: Definition, dims: Sequence[int]) -> Definition:
    def element(i: Shape) -> Expr:
        return result.at(_with_rows(i, dims, flatten((i[dim] for dim in dims), (like.shape[dim] for dim in dims))))

    return define(like.shape, element)
