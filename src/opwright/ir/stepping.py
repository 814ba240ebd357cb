"""From one step of a loop to all of them."""

from collections.abc import Sequence

from opwright.ir.batching import batched, member, repeated
from opwright.ir.convolutions import Convolution
from opwright.ir.definitions import Definition, RuleResult, define
from opwright.ir.dtypes import DType
from opwright.ir.index import ONE, ZERO, Index, Shape, Size
from opwright.ir.node import Node, postorder, rewrite
from opwright.ir.recurrences import Recurrence, RecurrenceResult, State, bound_by, with_values


class StandIn(Definition):
    """A carry as one step sees it. Steps that are nested in each other use different numbers."""

    number: int
    shape: Shape
    dtype: DType


def over_steps(
    carries: Sequence[StandIn],
    nexts: Sequence[Definition],
    initials: Sequence[Definition],
    ys: Sequence[Definition],
    step: Size,
    length: Index,
    is_reversed: bool = False,
) -> tuple[tuple[Definition, ...], tuple[Definition, ...]]:
    """The carries after the step that is taken last, and the `ys` of all steps, stacked along a new first dimension.

    A step computes `nexts` and `ys` from `carries` and its own position, which is `step` - 1 since a size is at least
    1. No shape may depend on that. There are at least two steps.
    """
    roots = _without_convolutions([*nexts, *ys], carries, step)
    varying = _varying(roots, carries, step)
    shared = {node for node in postorder(roots) if isinstance(node, Definition) and node not in varying}
    states = tuple(State(n, (length, *carry.shape), carry.dtype, 0) for n, carry in enumerate(carries))
    new = batched(roots, length, {step: member(length) + 1, **dict(zip(carries, states, strict=True))}, shared)
    stacked = tuple(repeated(tensor, length) if tensor in shared else new[tensor] for tensor in roots)
    if not carries:
        return (), stacked
    starts = tuple(repeated(initial, ONE) for initial in initials)
    recurrence = Recurrence(states, stacked[: len(nexts)], starts, length, is_reversed)
    opened = with_values(stacked[len(nexts) :], dict(zip(states, recurrence.histories, strict=True)))
    return tuple(map(_without_time, recurrence.finals)), tuple(opened[y] for y in stacked[len(nexts) :])


def _without_time(final: Definition) -> Definition:
    return define(final.shape[1:], lambda i: final.at((ZERO, *i)))


def _without_convolutions(roots: list[Definition], carries: Sequence[StandIn], step: Size) -> list[Definition]:
    """Those of the step become plain sums, which take another dimension like any definition."""
    varying = _varying(roots, carries, step)
    new = rewrite(
        roots,
        lambda original, node: node.expansion if isinstance(node, Convolution) else node,
        enter=lambda node: not isinstance(node, Definition) or node in varying,
    )
    return [new[root] for root in roots]


def _varying(roots: Sequence[Definition], carries: Sequence[StandIn], step: Size) -> set[Node]:
    """What differs from step to step, and with it the placeholders of any rule or inner recurrence that does."""
    nodes, varying = postorder(roots), set[Node]([step, *carries])
    for node in nodes:
        if not varying.isdisjoint(node.children):
            varying.add(node)
    for node in reversed(nodes):
        if node in varying and isinstance(node, RecurrenceResult):
            varying.update(node.recurrence.states, node.recurrence.inside)
        elif node in varying and isinstance(node, RuleResult):
            varying.update(bound_by(node.rule))
    return varying
