"""Following one dimension of a tensor through the definitions around it, to find what can be done a row at a time.

A definition's rows are some of its axes, flattened. A load agrees with them if the row that it reads is the row that is
being computed, whatever reshapes lie between. A definition is then mapped, if its rows are dimensions of its result,
or accumulated, if it reduces over them.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import permutations

from opwright.ir.convolutions import Convolution, Side
from opwright.ir.definitions import Define, Definition, Program, Scan, Scatter, definitions_under, reads_data
from opwright.ir.index import Axis, Index, Shape, flatten, in_order, index, indices_of, product, volume
from opwright.ir.reductions import Reduce

_MOST_AXES = 4


@dataclass(frozen=True)
class Rows:
    axes: tuple[Axis, ...]  # of the definition's domain
    dims: tuple[int, ...]  # of its result; none if it is accumulated


Region = dict[Definition, Rows]


class _Disagreement(Exception):
    """Some definition needs several rows of another."""


def region_around(
    pivot: Definition, dims: tuple[int, ...], program: Program, is_large: Callable[[Definition], bool]
) -> Region | None:
    """The large definitions that these rows run through, their readers, and all that lies between any of those."""
    readers = defaultdict(list)
    for tensor in program.definitions:
        for source in tensor.sources:
            readers[source].append(tensor)
    try:
        region = {pivot: _rows_of_result(pivot, dims)}
        pending = [pivot]
        while pending:
            while pending:
                tensor = pending.pop()
                found = {
                    s: _rows_read(tensor, region[tensor], s) for s in tensor.sources if is_large(s) and s not in region
                }
                if region[tensor].dims and is_large(tensor):
                    found |= {r: _rows_reading(r, tensor, region[tensor]) for r in readers[tensor] if r not in region}
                region.update((other, rows) for other, rows in found.items() if rows)
                pending += [other for other, rows in found.items() if rows]
            for tensor in _between(region, program):
                source = next(source for source in tensor.sources if source in region)
                region[tensor] = _rows_reading(tensor, source, region[source])
                pending.append(tensor)
        for tensor, rows in region.items():
            _check(tensor, rows, region)
    except _Disagreement:
        return None
    return {tensor: region[tensor] for tensor in program.definitions if tensor in region}


def _between(region: Region, program: Program) -> list[Definition]:
    before, after = set(definitions_under(region)), set(region)
    for tensor in program.definitions:
        if not after.isdisjoint(tensor.sources):
            after.add(tensor)
    return [tensor for tensor in program.definitions if tensor in before and tensor in after and tensor not in region]


def _check(tensor: Definition, rows: Rows, region: Region) -> None:
    for source in tensor.sources:
        if source in region:
            _require(bool(region[source].dims) and _rows_read(tensor, rows, source) == region[source])
    if isinstance(tensor, Define) and tensor.is_reduction and len(rows.axes) > 1:
        # An operand that changes with only a part of the row's number could not be packed once for many rows.
        _require(all(load.axes.isdisjoint(rows.axes) or load.axes.issuperset(rows.axes) for load in tensor.loads))


def _accesses(tensor: Definition, source: Definition) -> list[Shape]:
    return [load.indices for load in tensor.loads if load.source is source]


def _rows_of_result(tensor: Definition, dims: tuple[int, ...]) -> Rows:
    if isinstance(tensor, Convolution):
        _require(dims == (0,) and tensor.side != Side.WEIGHT)
        return Rows((), dims)
    _require(isinstance(tensor, Define | Scatter) or (isinstance(tensor, Scan) and tensor.along not in dims))
    return Rows(_axes_at(_written(tensor), tensor.shape, dims), dims)


def _rows_read(tensor: Definition, rows: Rows, source: Definition) -> Rows | None:
    """The rows of a source, or None if every row of `tensor` reads the same of it."""
    if isinstance(tensor, Convolution):
        is_weight = tensor.sides[Side.WEIGHT] is source
        _require(not is_weight or tensor.operands[0] is not tensor.operands[1])
        return None if is_weight else _rows_of_result(source, (0,))
    found = {_dims_along(indices, source.shape, rows.axes) for indices in _accesses(tensor, source)}
    if isinstance(tensor, Scatter) and source is tensor.initial:
        found.add(rows.dims)
    _require(len(found) == 1)
    return _rows_of_result(source, dims) if (dims := found.pop()) else None


def _rows_reading(tensor: Definition, source: Definition, theirs: Rows) -> Rows:
    _require(bool(theirs.dims) and isinstance(tensor, Define | Scatter | Scan | Convolution))
    if isinstance(tensor, Convolution):
        return Rows((), () if tensor.side == Side.WEIGHT else (0,))
    if isinstance(tensor, Scatter) and source is tensor.initial:
        return _rows_of_result(tensor, theirs.dims)
    axes = _axes_at(_accesses(tensor, source)[0], source.shape, theirs.dims)
    if isinstance(tensor, Scatter) and not any(i.atom in axes for i in tensor.indices):
        return Rows(axes, ())
    if isinstance(tensor, Define) and isinstance(tensor.body, Reduce) and set(axes) <= set(tensor.body.over):
        _require(not tensor.body.reducer.finds_position)
        return Rows(axes, ())
    rows = _rows_of_result(tensor, _dims_along(_written(tensor), tensor.shape, axes))
    _require(rows.axes == axes)
    return rows


def _written(tensor: Definition) -> Shape:
    return tensor.indices if isinstance(tensor, Scatter) else indices_of(tensor.shape)


def _row(indices: Shape, shape: Shape, dims: Sequence[int]) -> Index:
    return flatten((indices[dim] for dim in dims), (shape[dim] for dim in dims))


def _counts_rows(row: Index, count: Index, axes: Sequence[Axis]) -> bool:
    return bool(axes) and row is flatten(map(index, axes), (axis.extent for axis in axes)) and volume(axes) is count


def _axes_at(indices: Shape, shape: Shape, dims: Sequence[int]) -> tuple[Axis, ...]:
    """The axes that run through the rows in `dims`, once each and in order."""
    row, count = _row(indices, shape, dims), product(shape[dim] for dim in dims)
    _require(len(row.axes) <= _MOST_AXES)
    axes = next((axes for axes in permutations(in_order(row.axes)) if _counts_rows(row, count, axes)), ())
    _require(bool(axes))
    return axes


def _dims_along(indices: Shape, shape: Shape, axes: Sequence[Axis]) -> tuple[int, ...]:
    """The inverse of `_axes_at`. There are none if the axes move no index, or only those that are read from data."""
    dims = [dim for dim, position in enumerate(indices) if not (position.axes.isdisjoint(axes) or reads_data(position))]
    _require(len(dims) <= _MOST_AXES)
    count = product(shape[dim] for dim in dims)
    found = next((order for order in permutations(dims) if _counts_rows(_row(indices, shape, order), count, axes)), ())
    _require(bool(found) or not dims)
    return found


def _require(holds: bool) -> None:
    if not holds:
        raise _Disagreement
