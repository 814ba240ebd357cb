"""Finding the masks of a pairwise formula: conditions under which every term is its reducer's identity.

Nothing is matched. Each condition that the formula tests is assumed in turn, and constants are followed from there, as
from a score of -inf to a weight of 0 and on to a term of 0. Whatever is not known is taken to be finite,
except where the formula itself tests that.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from opwright.ir.definitions import Define, Definition, Load, is_local, loads_in, local_nodes
from opwright.ir.dtypes import BOOL
from opwright.ir.elementary import exp, power
from opwright.ir.expressions import FALSE, TRUE, Apply, Const, Expr, IndexValue, const, is_constant, operands_of
from opwright.ir.index import Axis, index, never_negative
from opwright.ir.inlining import open_load
from opwright.ir.node import Node, postorder, rewrite
from opwright.ir.primitives import (
    CAST,
    add,
    bit_and,
    bit_not,
    bit_or,
    cast,
    div,
    eq,
    le,
    lt,
    mul,
    ne,
    select,
    sqrt,
    sub,
    where,
)
from opwright.ir.reductions import SUM, Reduce
from opwright.plan.pairs.region import PairRegion
from opwright.plan.sweeps.labels import Label


@dataclass(frozen=True)
class Mask:
    """A pair is removed where `node`, which is in the region's own axes, has this value."""

    node: Expr
    value: Const

    @property
    def removes(self) -> Expr:
        if self.node.dtype is BOOL:
            return self.node if self.value is TRUE else ~self.node
        return eq(*(cast(side, self.node.dtype.compute) for side in (self.node, self.value)))

    @property
    def cases(self) -> list[Expr]:
        """Conditions of which any one removes a pair."""

        def alternatives(case: Expr) -> list[Expr]:
            (kept,) = operands_of(case, bit_not) or (None,)
            return (
                [~part for part in operands_of(kept, bit_and)] if kept is not None else list(operands_of(case, bit_or))
            )

        return [case for case in postorder([self.removes], alternatives) if not alternatives(case)]


class Masks:
    def __init__(self, region: PairRegion) -> None:
        self._region = region
        labels = [region.rows, region.columns, *region.batches]
        self.axes: dict[Label, Axis] = {label: Axis(f"pair{n}", label.extent) for n, label in enumerate(labels)}
        self._opened: dict[Node, Node] = {}
        # For each definition, its conditions and what it reads from outside, as they are in the region's own axes.
        self._named = {tensor: self._names_in(tensor) for tensor in region.tensors if tensor in region.columns.axes}
        self.found = [mask for mask in dict.fromkeys(self._candidates()) if self._removes_all(mask)]

    def when_none_removes(self, tensor: Definition, masks: list[Mask]) -> dict[Node, Expr]:
        """What is then known of the nodes of a definition."""
        values = {mask.node: ~mask.value for mask in masks if mask.node.dtype is BOOL}
        return {node: values[name] for node, name in self._named.get(tensor, {}).items() if name in values}

    def _names_in(self, tensor: Definition) -> dict[Node, Expr]:
        assert isinstance(tensor, Define)
        region = self._region
        own = {label.axes[tensor]: index(axis) for label, axis in self.axes.items() if tensor in label.axes}
        nodes = [
            node
            for node in local_nodes([tensor.body])
            if isinstance(node, Expr) and not isinstance(node, Reduce) and node.axes and node.axes <= own.keys()
            if node.dtype is BOOL or (isinstance(node, Load) and node.source not in region.rows.axes)
        ]
        renamed = rewrite(nodes, given=own, enter=is_local)
        return {node: self._written_out(renamed[node]) for node in nodes}

    def _written_out(self, expr: Expr) -> Expr:
        """With the integers and conditions that it loads replaced by their formulas."""

        def opened(original: Node, node: Node) -> Node:
            is_formula = isinstance(node, Load) and isinstance(node.source, Define) and not node.source.is_reduction
            return open_load(node) if isinstance(node, Load) and is_formula and not node.dtype.is_float else node

        while (new := rewrite([expr], opened, enter=is_local)[expr]) is not expr:
            expr = new
        return expr

    def _candidates(self) -> Iterator[Mask]:
        sides = {self.axes[self._region.rows], self.axes[self._region.columns]}
        for tensor, names in self._named.items():
            assert isinstance(tensor, Define)
            for node in local_nodes([tensor.body]):
                if isinstance(node, Load) and node.dtype.is_float and node in names and sides <= names[node].axes:
                    yield Mask(names[node], const(-math.inf, node.dtype))
                if isinstance(node, Apply) and node.primitive in (where, select, CAST) and node.operands[0] in names:
                    condition = names[node.operands[0]]
                    condition = next(iter(operands_of(condition, bit_not)), condition)
                    if condition.dtype is BOOL and not sides.isdisjoint(condition.axes) and self._is_known(condition):
                        yield from (Mask(condition, value) for value in (const(True, BOOL), const(False, BOOL)))

    def _is_known(self, condition: Expr) -> bool:
        """Before the sweep, and without its products."""
        pending, rows = [load.source for load in loads_in([condition])], self._region.rows
        seen = set(pending)
        while pending:
            if (tensor := pending.pop()) in rows.axes:
                if tensor in self._region.products or tensor in self._region.roots:
                    return False
                pending += (fresh := set(tensor.sources) - seen)
                seen |= fresh
        return True

    def _removes_all(self, mask: Mask) -> bool:
        known: dict[Definition, Const] = {}
        assumed: dict[Expr, Expr] = {mask.node: mask.value}
        if mask.node.dtype is BOOL:
            assumed[~mask.node] = ~mask.value
        for tensor, names in self._named.items():
            assert isinstance(tensor, Define)
            body = tensor.body
            given = {node: assumed[name] for node, name in names.items() if name in assumed}
            value = _constant(body.body if isinstance(body, Reduce) else body, given, known)
            reducer = body.reducer if isinstance(body, Reduce) else SUM
            is_identity = value is not None and value.value == reducer.identity(value.dtype).value
            if tensor in self._region.roots and not is_identity:
                return False
            if value is not None and self._region.is_pair(tensor) and (is_identity or not isinstance(body, Reduce)):
                known[tensor] = value
        return True


def _constant(expr: Expr, given: Mapping[Node, Expr], known: Mapping[Definition, Const]) -> Const | None:
    values: dict[Node, Expr | None] = {}
    for node in local_nodes([expr]):
        if node in given or isinstance(node, Const):
            values[node] = given.get(node, node)
        elif isinstance(node, Load):
            values[node] = known.get(node.source, _filling(node.source))
        elif isinstance(node, Apply):
            values[node] = _folded(node, [values.get(operand) for operand in node.operands])
    found = values.get(expr)
    return found if isinstance(found, Const) else None


def _filling(tensor: Definition) -> Const | None:
    """Its value, if that is the same everywhere."""
    while isinstance(tensor, Define) and isinstance(tensor.body, Load):
        tensor = tensor.body.source
    return tensor.body if isinstance(tensor, Define) and isinstance(tensor.body, Const) else None


def _folded(node: Apply, operands: list[Expr | None]) -> Expr | None:
    primitive, constants = node.primitive, [operand for operand in operands if isinstance(operand, Const)]
    if _tests_finiteness(node, constants):
        return None
    if len(constants) == len(operands):
        return Apply.build(primitive, tuple(constants), node.dtype)
    if primitive in (where, select):
        condition, a, b = operands
        return a if condition is TRUE or a is b else b if condition is FALSE else None
    if len(constants) != 1:
        return None
    (known,), is_first = constants, operands[0] is not None
    if primitive in (add, sub) and math.isinf(known.value):
        return known if is_first or primitive is add else -known
    if primitive in (eq, ne) and math.isinf(known.value):
        return FALSE if primitive is eq else TRUE
    if math.isinf(known.value) and (primitive is mul or (primitive is div and is_first)):
        return known if _is_positive(node.operands[is_first]) else None
    if is_constant(known, 0) and (primitive in (mul, bit_and) or (primitive is div and is_first)):
        return known
    return known if primitive is bit_or and known is TRUE else None


def _tests_finiteness(node: Apply, constants: Sequence[Const]) -> bool:
    """Of a value that is only taken to be finite, as the weights of a row with no pairs are. They are NaN."""
    if node.primitive not in (eq, ne, lt, le):
        return False
    literals = (_filling(x.source) if isinstance(x, Load) else x for x in node.operands)
    is_with_infinity = any(isinstance(x, Const) and math.isinf(x.value) for x in literals)
    is_decided = len(constants) == 2 and (node.primitive in (eq, ne) or all(math.isinf(x.value) for x in constants))
    return node.operands[0] is node.operands[1] or (is_with_infinity and not is_decided)


def _is_positive(expr: Expr) -> bool:
    """Whether that follows from its form, as for the root of a size."""

    def factors(node: Node) -> Sequence[Node]:
        if isinstance(node, Load) and isinstance(node.source, Define) and not node.source.is_reduction:
            return [node.source.body]
        if isinstance(node, Apply) and node.dtype.is_float and node.primitive in (mul, div, sqrt, CAST, power):
            return node.operands[: 1 if node.primitive is power else 2]
        return ()

    return all(
        (isinstance(node, Const) and node.value > 0)
        or (isinstance(node, IndexValue) and never_negative(node.index - 1))
        or bool(operands_of(node, exp))
        for node in postorder([expr], factors)
        if not factors(node)
    )
