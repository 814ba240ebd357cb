"""Estimates of time and memory, as polynomials in the sizes, so that comparing two leaves a guard.

Time is counted in operations on one lane of a vector: a multiply-add in a tile is 1. The figures are those of a typical
CPU and not of this one, so that an op saves the same results on every machine.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from typing import TypeVar

from opwright.ir.convolutions import Convolution
from opwright.ir.definitions import (
    Define,
    Definition,
    Load,
    Scan,
    Scatter,
    domain_of,
    is_local,
    loads_in,
    local_nodes,
    reads_data,
)
from opwright.ir.expressions import Apply, operands_of
from opwright.ir.index import ONE, ZERO, Axis, Index, ceil_div, total, volume
from opwright.ir.kernel.buckets import COSTLY
from opwright.ir.kernel.nodes import NestedAxis, is_nested
from opwright.ir.node import Node, postorder
from opwright.ir.primitives import mul
from opwright.ir.reductions import SUM, Reduce
from opwright.ir.sizes import Sizes
from opwright.plan.statements import Statement, is_pairwise

T = TypeVar("T")

LANES = 8
BYTE = 3  # to move one to or from memory
BYTE_PRICE = 8 * BYTE  # to keep one: it is written, read a few times, and takes the place of something else in cache
WORKING_BYTES = 32 << 20
TOLERABLE_BYTES = 8 * WORKING_BYTES  # up to which no saving is worth being slower than eager PyTorch
_TILE_WIDTH = 16
_LOOKED_UP = 32 * LANES  # for PyTorch to gather or scatter one element
_LIBRARY_MATHS = 3  # how many times slower PyTorch's elementary functions are than ours
_UNTILED = 4  # how many times slower a nested sum is with no tile to hide its latency and share its loads
_DEEP = 16  # the same, for each further level of nesting: the outer levels repeat the inner for every tile


def maximum_of(values: Iterable[Index], sizes: Sizes) -> Index:
    return reduce(lambda a, b: a if sizes.at_least(a, b) else b, dict.fromkeys(values), ZERO)


def bytes_of(tensor: Definition) -> Index:
    return tensor.numel * tensor.dtype.size


def peak(steps: Sequence[Iterable[T]], bytes_by_key: Mapping[T, Index], sizes: Sizes) -> Index:
    """The most bytes alive together, where each lives from the first step that names it to the last."""
    named = [[key for key in step if key in bytes_by_key] for step in steps]
    last = {key: number for number, step in enumerate(named) for key in step}
    alive: set[T] = set()
    totals = []
    for number, step in enumerate(named):
        if not alive.issuperset(step):
            alive.update(step)
            totals.append(total(bytes_by_key[key] for key in alive))
        alive.difference_update(key for key in step if last[key] == number)
    return maximum_of(totals, sizes)


def cost_of_element(tensor: Definition) -> int:
    """Of the arithmetic at one point of its own domain."""
    nodes = local_nodes(child for child in tensor.children if is_local(child))
    fused = [node.body for node in nodes if isinstance(node, Reduce) and operands_of(node.body, mul)]
    own = sum(node.primitive.cost if isinstance(node, Apply) else isinstance(node, Reduce) for node in nodes)
    return own - len(fused) + isinstance(tensor, Scatter) if isinstance(tensor, Define | Scan | Scatter) else 0


def operations(tensor: Definition) -> Index:
    return volume(domain_of(tensor)) * cost_of_element(tensor)


def eager_time(tensor: Definition) -> Index:
    """Of a definition that is computed alone, written to memory and read back. A view costs nothing."""
    if isinstance(tensor, Convolution):
        return tensor.multiplications + bytes_of(tensor) * 2 * BYTE
    body = tensor.body if isinstance(tensor, Define) else None
    indices = tensor.indices if isinstance(tensor, Scatter) else body.indices if isinstance(body, Load) else ()
    if any(map(reads_data, indices)):
        return volume(domain_of(tensor)) * (_LOOKED_UP if reads_data(indices[-1]) else tensor.dtype.size * 2 * BYTE)
    if not isinstance(tensor, Define) or isinstance(tensor.body, Load):
        return ZERO
    costs = [node.primitive.cost for node in local_nodes([tensor.body]) if isinstance(node, Apply)]
    cost = sum(cost * (_LIBRARY_MATHS if cost >= COSTLY else 1) for cost in costs)
    if not cost and not tensor.is_reduction:
        return ZERO
    return volume(domain_of(tensor)) * max(1, cost) + bytes_of(tensor) * 2 * BYTE


def arithmetic(statement: Statement, sizes: Sizes, shared: set[object]) -> Index:
    """A nested sum that an earlier statement passes over in the same way is in `shared`, and costs nothing more."""
    fresh = {total: _pass_over(total, statement) for total in statement.nested}
    known = [total for total, key in fresh.items() if key in shared]
    shared.update(fresh.values())
    roots = [statement.result if statement.over else statement.value, statement.mask, *statement.indices]
    nodes = postorder(roots, lambda node: () if node in known else filter(is_local, node.children))
    costs = _costs([node for node in nodes if node not in known], statement, sizes)
    is_ordered = not statement.over and (statement.reducer or isinstance(statement.target, Scan))
    if is_ordered:  # a scatter's vectors lie along an axis that it does not look up
        candidates = [axis for axis in statement.axes if any(i.atom is axis for i in statement.indices)]
    elif not (statement.axes and is_pairwise(statement, sizes)):
        candidates = list(statement.axes + statement.over)
    elif not statement.nested and sizes.at_least(statement.axes[-1].extent, LANES):
        candidates = [statement.axes[-1]]  # a tile's vectors lie along the rows that it writes
    else:
        candidates = list(statement.axes)
    times = [_time(costs, vector, statement) for vector in candidates] or [_time(costs, None, statement)]
    return -reduce(lambda a, b: a if sizes.at_least(a, b) else b, (-time for time in times))


def _costs(
    nodes: Sequence[Node], statement: Statement, sizes: Sizes
) -> Counter[tuple[frozenset[Axis], frozenset[Axis]]]:
    """By the axes along which the work could be vectorised, and all those that it varies along."""
    is_tiled = bool(statement.over) and is_pairwise(statement, sizes)
    fused = {
        node.body for node in nodes if isinstance(node, Reduce) and node.reducer is SUM and operands_of(node.body, mul)
    }
    slowdowns: dict[Axis, int] = {}
    stalls: dict[Node, int] = {}
    for node in reversed(nodes):
        if isinstance(node, Reduce) and is_nested(node):
            around = max((slowdowns.get(axis, 0) for axis in node.axes), default=0)
            is_awkward = not is_tiled or len(node.over) > 1
            slowdowns.update(dict.fromkeys(node.over, around * _DEEP or 1))
            stalls[node] = _UNTILED if is_awkward else 1
    costs: Counter[tuple[frozenset[Axis], frozenset[Axis]]] = Counter()
    for node in nodes:
        if isinstance(node, Reduce | Apply) and node not in fused:
            axes = node.axes.union(node.over) if isinstance(node, Reduce) else node.axes
            cost = node.primitive.cost if isinstance(node, Apply) else stalls.get(node, 1)
            looked_up = (
                {a for load in loads_in([node]) for i in load.indices if reads_data(i) for a in i.axes}
                if isinstance(node, Reduce)
                else ()
            )
            costs[axes.difference(looked_up), axes] += cost * max((slowdowns.get(axis, 1) for axis in axes), default=1)
    return costs


def _time(costs: Counter[tuple[frozenset[Axis], frozenset[Axis]]], vector: Axis | None, statement: Statement) -> Index:
    """What does not vary along the vectors is done a lane at a time, and inside a reduction again for each tile."""
    times = []
    for (vectorisable, axes), cost in costs.items():
        time = volume(axes) * cost
        if vector not in vectorisable:
            is_repeated = vector in statement.axes and vector not in axes and not axes.isdisjoint(statement.over)
            time = time * LANES * (ceil_div(vector.extent, _TILE_WIDTH) if vector and is_repeated else ONE)
        elif any(isinstance(axis, NestedAxis) for axis in axes):
            time += time // 2  # a nested sum's tile is smaller, and not blocked
        times.append(time)
    return total(times)


def _pass_over(nested: Reduce, statement: Statement) -> object:
    """Statements that reduce the same dimensions of a nested sum's operands share a kernel, and compute it once."""
    loads = loads_in([nested])
    return frozenset((load.source, *(i.axes.isdisjoint(statement.over) for i in load.indices)) for load in loads)
