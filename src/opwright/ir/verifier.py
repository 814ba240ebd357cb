"""The rules that every program obeys. A breach is a bug in whatever built it, or a damaged saved program."""

from collections.abc import Collection

from opwright.errors import OpwrightError
from opwright.ir.convolutions import Convolution
from opwright.ir.definitions import (
    Carry,
    Cotangent,
    Define,
    Definition,
    Input,
    Load,
    Program,
    Scan,
    Scatter,
    local_nodes,
)
from opwright.ir.dtypes import BOOL, INT64
from opwright.ir.expressions import Apply, Lookup
from opwright.ir.index import ONE, axes_of, ceil_div
from opwright.ir.node import Node
from opwright.ir.primitives import BITCAST, CAST
from opwright.ir.recurrences import State, recurrences_in, with_extent
from opwright.ir.reductions import Reduce
from opwright.ir.stepping import StandIn


def verify(program: Program) -> None:
    _require(all(tensor.slot == slot for slot, tensor in enumerate(program.inputs)), "inputs are out of order")
    inputs = set(program.inputs)
    for definition in program.definitions:
        _require(not isinstance(definition, Input) or definition in inputs, "an input is not declared")
        _require(not isinstance(definition, Cotangent), "a cotangent is used outside its rule")
        _require(not isinstance(definition, State | StandIn), "a state is used outside its loop")
    _verify_all(program.definitions)


def _verify_all(definitions: Collection[Definition]) -> None:
    for definition in definitions:
        _require(not any(extent.axes for extent in definition.shape), "a shape depends on an axis")
        _verify_body(definition)
    for recurrence in recurrences_in(definitions):
        along = recurrence.along
        stretches = ceil_div(recurrence.length, recurrence.interval) if recurrence.is_resumed else ONE
        for state, following, start in zip(recurrence.states, recurrence.nexts, recurrence.starts, strict=True):
            _require(state.along == along and state.shape[along] is recurrence.length, "states differ in their steps")
            _require(following.shape == state.shape, "a state changes its shape")
            _require(start.shape == with_extent(state.shape, along, stretches), "a start has the wrong shape")
            _require(following.dtype is start.dtype is state.dtype, "a state changes its type")
        _verify_all(recurrence.inside)


def _verify_body(definition: Definition) -> None:
    roots: list[Node]
    if isinstance(definition, Define):
        domain, body = axes_of(definition.shape), definition.body
        if isinstance(body, Reduce):
            _require(set(body.over).isdisjoint(domain), "a reduction binds an axis of its own result")
            _require(len(body.over) == 1 or not body.reducer.finds_position, "a position is sought along two axes")
            domain, body = domain + body.over, body.body
        roots = [body]
    elif isinstance(definition, Scatter):
        _require(len(definition.indices) == len(definition.shape), "a scatter has the wrong number of indices")
        _require(definition.value.dtype is definition.dtype, "a scatter mixes types")
        domain, roots = axes_of(definition.domain), [definition.value, definition.mask, *definition.indices]
    elif isinstance(definition, Scan):
        _require(0 <= definition.along < len(definition.shape), "a scan runs along no dimension")
        _require(definition.body.dtype is definition.dtype, "a scan mixes types")
        domain, roots = axes_of(definition.shape), [definition.body]
    else:
        if isinstance(definition, Convolution):
            ranks = {len(side.shape) for side in definition.sides}
            _require(ranks == {len(definition.window.taps) + 2}, "a convolution's sides differ in rank")
        return
    _require(all(root.axes <= set(domain) for root in roots), "an axis is unbound")
    for node in local_nodes(roots):
        _require(not isinstance(node, Reduce), "a reduction is not the whole of its definition")
        _require(not isinstance(node, Carry) or isinstance(definition, Scan), "a carry is used outside a scan")
        if isinstance(node, Load):
            _require(len(node.indices) == len(node.source.shape), "a load has the wrong number of indices")
        if breach := type_error(node):
            _require(False, breach)


def type_error(node: Node) -> str | None:
    """What is wrong with the types of a node's operands, in a program or in a kernel."""
    if isinstance(node, Load) and node.mask.dtype is not BOOL:
        return "a mask is not boolean"
    if isinstance(node, Lookup) and node.value.dtype is not INT64:
        return "an index is not int64"
    if not isinstance(node, Apply) or node.primitive in (CAST, BITCAST):
        return None
    count = node.primitive.conditions
    types = {operand.dtype for operand in node.operands[count:]}
    if any(operand.dtype is not BOOL for operand in node.operands[:count]):
        return "a condition is not boolean"
    if len(types) > 1:
        return f"{node.primitive} mixes the types {types}"
    return f"{node.primitive} computes below 32 bits" if any(dtype.compute is not dtype for dtype in types) else None


def _require(holds: bool, breach: str) -> None:
    if not holds:
        raise OpwrightError(f"invalid program: {breach}")
