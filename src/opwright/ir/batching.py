"""Giving definitions a new leading dimension: the batch of `vmap`, or the time of a loop."""

from collections.abc import Container, Iterable, Mapping
from typing import Any

from opwright.ir.convolutions import Convolution
from opwright.ir.definitions import Cotangent, Define, Definition, GradientRule, Load, Scan, Scatter, define
from opwright.ir.index import Dimension, Index, axes_of, index
from opwright.ir.node import Node, rewrite
from opwright.ir.recurrences import Recurrence, State


def batched(
    roots: Iterable[Definition], count: Index, given: Mapping[Any, Any], shared: Container[Definition] = ()
) -> dict[Any, Any]:
    """Maps each definition under `roots` to one that has it for each of `count` members. None is a convolution.

    `given` has the definitions that are batched already, and may put `member(count)` in place of a size. Those in
    `shared` are the same for all members, and stay as they are.
    """

    def spread(original: Definition, tensor: Definition) -> Definition:
        return repeated(tensor, count) if original in shared else tensor

    def each_spread(originals: Iterable[Any], tensors: Iterable[Any]) -> tuple[Any, ...]:
        return tuple(new and spread(old, new) for old, new in zip(originals, tensors, strict=True))

    def widen(original: Any, node: Node) -> Node:
        match node:
            case Dimension():
                return Dimension.at(node.position + 1, node.extent)
            case Load() if isinstance(original, Load) and original.source not in shared:
                return node.source.at((member(count), *node.indices), node.mask)
            case Define():
                return type(node)((count, *node.shape), node.body)
            case Scan():
                return Scan((count, *node.shape), node.along + 1, node.body, node.start)
            case Cotangent():
                return Cotangent(node.number, (count, *node.shape), node.dtype)
            case State():
                return State(node.number, (count, *node.shape), node.dtype, node.along + 1)
            case Scatter():
                domain, indices = (count, *node.domain), (member(count), *node.indices)
                return Scatter(spread(original.initial, node.initial), node.reducer, domain, indices, *node.fields[4:])
            case Recurrence():
                nexts, starts = each_spread(original.nexts, node.nexts), each_spread(original.starts, node.starts)
                return Recurrence(node.states, nexts, starts, node.interval, node.is_reversed)
            case GradientRule():
                return GradientRule(*map(each_spread, original.fields, node.fields))
        assert not isinstance(node, Convolution)
        return node

    return rewrite(roots, widen, given, lambda node: node not in shared)


def member(count: Index) -> Index:
    """The position along the new dimension."""
    return index(axes_of([count])[0])


def repeated(tensor: Definition, count: Index) -> Definition:
    return define((count, *tensor.shape), lambda i: tensor.at(i[1:]))
