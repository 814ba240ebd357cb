"""Cotangents that know where they are live, and their way back through one expression.

`where(c, sqrt(x), x)` sends `g` to `sqrt` only where `c` holds. Sending a zero elsewhere would not do, because the
slope of `sqrt` there may be NaN. So a cotangent carries a mask, the mask travels with it through every derivative,
and it is applied when the cotangent is finally added to something.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from opwright.ir.definitions import Load
from opwright.ir.expressions import FALSE, TRUE, Apply, Const, Expr
from opwright.ir.node import postorder
from opwright.ir.primitives import CAST, add, bit_and, bit_not, bit_or, neg, row_major, select, where, with_gradient_of

_MOST_ATOMS = 8  # of a mask whose truth table is worked out


@dataclass(frozen=True)
class Flow:
    value: Expr
    live: Expr = TRUE
    zeroed: bool = False  # `value` is already zero wherever `live` is false

    @property
    def masked(self) -> Expr:
        return self.value if self.zeroed else where(self.live, self.value, 0)


def merge(flows: Sequence[Flow]) -> Flow:
    first = flows[0]
    if all(flow.live is first.live for flow in flows):
        return Flow(reduce(add, [flow.value for flow in flows]), first.live, all(flow.zeroed for flow in flows))
    if len(flows) == 2 and first.live is ~flows[1].live:
        return Flow(where(first.live, first.value, flows[1].value))
    return Flow(reduce(add, [flow.masked for flow in flows]), _union([flow.live for flow in flows]), True)


def _union(masks: Sequence[Expr]) -> Expr:
    """Where the branches of nested choices meet again, this is the mask that they started from, or TRUE."""
    union = reduce(bit_or, masks)
    nodes = postorder([TRUE, union], lambda node: node.operands if _is_logic(node) else ())
    atoms = [node for node in nodes if not (_is_logic(node) or isinstance(node, Const))]
    if len(atoms) > _MOST_ATOMS:
        return union
    cases = dict(zip(atoms, np.indices((2,) * len(atoms)).astype(bool), strict=True))
    for node in nodes:
        if node not in cases:
            cases[node] = node.evaluate(*map(cases.get, node.operands)) if _is_logic(node) else np.bool_(node.value)
    return next(node for node in nodes if np.all(cases[node] == cases[union]))


def _is_logic(node: Expr) -> bool:
    return isinstance(node, Apply) and node.primitive in (bit_and, bit_or, bit_not)


def differentiable_operands(expr: Expr) -> Sequence[Expr]:
    if not isinstance(expr, Apply) or expr.primitive.derivative is None or not expr.dtype.is_float:
        return ()
    skipped = 1 if expr.primitive is with_gradient_of else expr.primitive.conditions
    return [operand for operand in expr.operands[skipped:] if operand.dtype.is_float]


def differentiable_loads(expr: Expr) -> list[Load]:
    nodes = postorder([expr], differentiable_operands)
    return [node for node in nodes if isinstance(node, Load) and node.dtype.is_float]


def pull_back(expr: Expr, flow: Flow, is_wanted: Callable[[Load], bool]) -> dict[Load, Flow]:
    """The cotangent of each wanted load in `expr`, given that of `expr`."""
    wanted: dict[Expr, list[Flow]] = {}
    for node in postorder([expr], differentiable_operands):
        if is_wanted(node) if isinstance(node, Load) else any(o in wanted for o in differentiable_operands(node)):
            wanted[node] = []
    if expr not in wanted:
        return {}
    wanted[expr].append(flow)
    found = {}
    for node, flows in reversed(wanted.items()):
        if not flows:
            continue
        if isinstance(node, Load):
            found[node] = merge(flows)
            continue
        assert isinstance(node, Apply)
        for operand, passed in zip(node.operands, _operand_flows(node, merge(flows)), strict=True):
            if passed is not None and passed.live is not FALSE and operand in wanted:
                wanted[operand].append(passed)
    return found


def _operand_flows(node: Apply, flow: Flow) -> Sequence[Flow | None]:
    if node.primitive is where:
        condition = node.operands[0]
        return None, Flow(flow.value, flow.live & condition), Flow(flow.value, flow.live & ~condition)
    assert node.primitive.derivative is not None
    keeps_zeros = node.primitive in (neg, CAST, select, row_major)
    return [
        None if value is None else Flow(value, flow.live, flow.zeroed and (keeps_zeros or value is flow.value))
        for value in node.primitive.derivative(flow.value, node, *node.operands)
    ]
