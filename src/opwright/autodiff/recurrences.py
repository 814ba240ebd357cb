"""The gradient of a recurrence is a recurrence in the other direction, called its adjoint.

    m[t] = the cotangent of next[t]
    m[t] = that of the final state      at the step that is taken last
    m[t] = that of state[t + 1]         at every other

The reverse sweep sends a placeholder for `m` into the opened body, where it meets what the step's other results send,
so the body is passed through once. What arrives at the histories is the adjoint's body. What arrives anywhere else is
an ordinary tensor over all steps, so the gradient of a weight is one large product.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence

from opwright.ir.definitions import Definition
from opwright.ir.expressions import Expr, NotNegative
from opwright.ir.index import indices_of
from opwright.ir.node import Node, postorder
from opwright.ir.recurrences import Final, History, Recurrence, RecurrenceResult, State

Sources = Callable[[Node], Sequence[Node]]


class Exit(Node):
    """In the order of computation, the end of a recurrence's opened body. The recurrence itself marks the start."""

    recurrence: Recurrence


def state_sources(result: RecurrenceResult) -> Sequence[Node]:
    """These close a cycle."""
    recurrence, position = result.recurrence, result.position
    assert not recurrence.is_resumed, "only a backward that is not differentiated again resumes from checkpoints"
    return [recurrence.opened[position], recurrence.starts[position]]


def active_in_order(reached: Sequence[Node], wanted: Collection[Node], sources: Sources) -> dict[Node, None]:
    """Those of `reached` that depend on the `wanted`. The opened body of a recurrence stands together."""
    readers: dict[Node, list[Node]] = defaultdict(list)
    for node in reached:
        for source in sources(node):
            readers[source].append(node)
    active = set(postorder([node for node in reached if node in wanted], readers.__getitem__))

    def earlier(node: Node) -> Sequence[Node]:
        match node:
            case History():
                return [node.recurrence]
            case Final():
                return [Exit(node.recurrence)]
            case Recurrence():
                return [tensor for tensor in node.operands if tensor in active]
            case Exit():
                return [node.recurrence, *(tensor for tensor in node.recurrence.opened if tensor in active)]
        return [source for source in sources(node) if source in active]

    order: dict[Node, None] = {}

    def add(roots: Sequence[Node]) -> None:
        for node in postorder(roots, lambda node: () if node in order else earlier(node)):
            if node not in order:
                order[node] = None
                if isinstance(node, Recurrence):
                    add([*(history for history in node.histories if history in active), Exit(node)])

    add([node for node in reached if node in active])
    return order


def adjoint_states(recurrence: Recurrence, active: Collection[Node]) -> dict[int, State]:
    """By the position of the state that each is the cotangent of."""
    pairs = enumerate(zip(recurrence.histories, recurrence.finals, strict=True))
    positions = [position for position, pair in pairs if any(result in active for result in pair)]
    states = recurrence.states
    return {k: State(n, states[k].shape, states[k].dtype.compute, recurrence.along) for n, k in enumerate(positions)}


def has_next_step(recurrence: Recurrence, state: Definition) -> Expr:
    step = indices_of(state.shape)[recurrence.along]
    return NotNegative.build(step - 1 if recurrence.is_reversed else recurrence.length - 2 - step)
