"""Lowering index arithmetic."""

from collections.abc import Callable

from opwright.codegen.loop_ir.builder import lane_numbers, literal
from opwright.codegen.loop_ir.nodes import Function, Register
from opwright.codegen.lowering.scopes import Bundle, Copy, Scopes, across, restrict
from opwright.ir.definitions import reads_data
from opwright.ir.dtypes import INT32, UINT32
from opwright.ir.expressions import Expr, Lookup, NotNegative
from opwright.ir.index import Axis, Index, Least, Quotient, index, never_negative
from opwright.ir.node import Node
from opwright.ir.primitives import add, le, lt, maximum, minimum, mul, quotient, select, sub


class Indices:
    """An index is lowered either for every lane, or for the first lane of each vector alone."""

    def __init__(self, function: Function, scopes: Scopes, value_of: Callable[[Expr, Copy], Bundle]) -> None:
        self.dtype = function.begin.dtype
        self._function = function
        self._scopes = scopes
        self._value_of = value_of

    def argument(self, size: Index) -> Register:
        return self._function.argument(size)

    def uniform(self, position: Index) -> Register:
        """An index that is the same throughout the current iteration."""
        return self.starts(position, frozenset())[0]

    def starts(self, position: Index, copy: Copy) -> Bundle:
        return self._lower(position, copy, False)

    def lanes(self, position: Index, copy: Copy) -> Bundle:
        return self._lower(position, copy, self._scopes.vector_of(position.axes) is not None)

    def test(self, node: NotNegative, copy: Copy) -> Bundle:
        build, vector = self._scopes.home(node).builder, self._scopes.vector_of(node.axes)
        stride = node.index.stride(vector.axis) if vector and vector.axis else None
        if vector is None or stride is None or not 0 < abs(stride.constant or 0) < 1 << 20:
            return tuple(build.compute(le, 0, value) for value in self.lanes(node.index, copy))
        # Clamped, the start fits 32 bits and gives the same answers, in half the registers.
        start = build.compute(minimum, self.starts(node.index, copy)[0], 1 << 30)
        start = build.cast(build.compute(maximum, start, -(1 << 30)), INT32)
        steps = (
            lane_numbers(vector.lanes, INT32, -(stride.constant or 0), n * vector.lanes) for n in range(vector.count)
        )
        return tuple(build.compute(le, step, start) for step in steps)

    def _lower(self, position: Index, copy: Copy, per_lane: bool) -> Bundle:
        if position.constant is not None:
            return (literal(position.constant, self.dtype),)
        scope, copy = self._scopes.home(position), restrict(copy, position.axes)
        per_lane = per_lane and self._scopes.vector_of(position.axes) is not None
        key = (position, copy, per_lane)
        if key not in scope.values:
            if not position.axes and not reads_data(position):
                scope.values[key] = (self.argument(position),)
            else:
                scope.values[key] = self._polynomial(position, copy, per_lane)
        return scope.values[key]

    def _polynomial(self, position: Index, copy: Copy, per_lane: bool) -> Bundle:
        """`slope * atom + rest` for an innermost atom, so that the slope and the rest are hoisted."""
        scopes = self._scopes
        atoms = [atom for monomial, _ in position.terms for atom in monomial]
        atom = max(atoms, key=lambda a: (scopes.home(a).depth, reads_data(index(a))))
        if position.atom is atom:
            return self._atom(atom, copy, per_lane)
        build = scopes.home(position).builder
        slope, rest = position.divided(index(atom))
        terms = self._lower(index(atom), copy, per_lane)
        if slope.constant != 1:
            terms = tuple(build.index(mul, *pair) for pair in across(terms, self._lower(slope, copy, per_lane)))
        if rest.constant != 0:
            terms = tuple(build.index(add, *pair) for pair in across(terms, self._lower(rest, copy, per_lane)))
        return terms

    def _atom(self, atom: Node, copy: Copy, per_lane: bool) -> Bundle:
        scope = self._scopes.home(atom)
        build = scope.builder
        if isinstance(atom, Axis):
            assert scope.counter is not None
            if scope.lanes == 1:
                step = dict(copy).get(atom, 0)
                return (build.index(add, scope.counter, step) if step else scope.counter,)
            if per_lane:
                steps = lane_numbers(scope.lanes, self.dtype)
                return tuple(build.index(add, start, steps) for start in self.starts(index(atom), copy))
            return tuple(build.index(add, scope.counter, n * scope.lanes) for n in range(scope.count))
        if isinstance(atom, Lookup):
            return self._value_of(atom.value, copy)
        assert isinstance(atom, Least | Quotient)
        pairs = list(across(*(self._lower(part, copy, per_lane) for part in atom.fields)))
        if isinstance(atom, Least):
            return tuple(build.index(minimum, *pair) for pair in pairs)
        if not never_negative(atom.dividend):  # the machine rounds toward zero
            lowered = [build.index(sub, a, build.index(sub, b, 1)) for a, b in pairs]
            pairs = [
                (build.index(select, build.compute(lt, a, 0), low, a), b)
                for (a, b), low in zip(pairs, lowered, strict=True)
            ]
        elif all(a.dtype is b.dtype is INT32 for a, b in pairs):  # unsigned division is shorter
            pairs = [(build.cast(a, UINT32), build.cast(b, UINT32)) for a, b in pairs]
            return tuple(build.cast(build.index(quotient, *pair), INT32) for pair in pairs)
        return tuple(build.index(quotient, *pair) for pair in pairs)
