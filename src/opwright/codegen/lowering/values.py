"""Lowering scalar expressions to the values of the loop IR."""

from opwright.codegen.loop_ir.builder import literal
from opwright.codegen.loop_ir.nodes import Fail, Function, Register
from opwright.codegen.lowering.access import Access
from opwright.codegen.lowering.indices import Indices
from opwright.codegen.lowering.scopes import Bundle, Copy, Scopes, across, restrict
from opwright.ir.definitions import Load
from opwright.ir.dtypes import INT64
from opwright.ir.expressions import TRUE, Apply, Const, Expr, IndexValue, NotNegative, Scalar
from opwright.ir.kernel.nodes import StageLoad
from opwright.ir.node import Steps, run_steps
from opwright.ir.primitives import CHECKS, bit_not, bit_or, lazy_select, select
from opwright.schedule.record import Schedule
from opwright.target import Target


class Values:
    def __init__(
        self, function: Function, schedule: Schedule, target: Target, scopes: Scopes, on_host: frozenset[Expr]
    ) -> None:
        self._on_host = on_host
        self._function = function
        self._scopes = scopes
        self.indices = Indices(function, scopes, self.of)
        self.access = Access(function, schedule, target, scopes, self.indices)

    def of(self, expr: Expr, copy: Copy) -> Bundle:
        return self._known(expr, copy) or run_steps(self._lower(expr, copy))

    def mask(self, condition: Expr, copy: Copy) -> Bundle | None:
        return None if condition is TRUE else self.of(condition, copy)

    def _known(self, expr: Expr, copy: Copy) -> Bundle | None:
        if isinstance(expr, Const):
            return (literal(expr.value, expr.dtype),)
        return self._scopes.home(expr).values.get((expr, restrict(copy, expr.axes)))

    def _lower(self, expr: Expr, copy: Copy) -> Steps[Bundle]:
        scope, copy = self._scopes.home(expr), restrict(copy, expr.axes)
        match expr:
            case _ if expr in self._on_host or isinstance(expr, Scalar):
                bundle: Bundle = (self._function.scalars.setdefault(expr, Register(expr.dtype)),)
            case Apply() if expr.primitive is lazy_select:
                bundle = yield from self._lazy_select(expr, copy)
            case Apply():
                operands = []
                for operand in expr.operands:
                    operands.append(self._known(operand, copy) or (yield self._lower(operand, copy)))
                if expr.primitive in CHECKS:
                    bundle = self._check(expr, *operands)
                else:
                    compute = scope.builder.compute
                    bundle = tuple([compute(expr.primitive, *values, dtype=expr.dtype) for values in across(*operands)])
            case Load():
                bundle = self.access.load(expr, copy, self.mask(expr.mask, copy))
            case StageLoad() if expr.stage in self._scopes.home(expr.stage).finished:
                bundle = self.access.read_stage(scope.builder, expr.stage, expr.indices, copy)
            case StageLoad():  # we are in the loop that fills it
                bundle = self._known(expr.stage.body, copy) or (yield self._lower(expr.stage.body, copy))
            case IndexValue():
                bundle = tuple(scope.builder.cast(value, INT64) for value in self.indices.lanes(expr.index, copy))
            case NotNegative():
                bundle = self.indices.test(expr, copy)
            case _:
                raise AssertionError(f"{type(expr).__name__} is used before its loop has run")
        vector = self._scopes.vector_of(expr.axes)
        if vector and (len(bundle) < vector.count or bundle[0].lanes < vector.lanes):
            bundle = tuple(scope.builder.spread(value, vector.lanes) for value in bundle) * (
                vector.count // len(bundle)
            )
        scope.values[expr, copy] = bundle
        return bundle

    def _lazy_select(self, expr: Apply, copy: Copy) -> Steps[Bundle]:
        condition, rare, usual = expr.operands
        conditions = self._known(condition, copy) or (yield self._lower(condition, copy))
        usuals = self._known(usual, copy) or (yield self._lower(usual, copy))
        scope, vector = self._scopes.home(expr), self._scopes.vector_of(expr.axes)
        build = scope.builder
        if vector:
            usuals = tuple(build.spread(value, vector.lanes) for value in usuals) * (vector.count // len(usuals))
        results = [build.variable(value) for value in usuals]
        with scope.branch(self._any(expr, conditions), likely=not condition.axes) as inner:
            rares = self._known(rare, copy) or (yield self._lower(rare, copy))
            for result, choice in zip(results, across(conditions, rares, usuals), strict=True):
                inner.assign(result, inner.compute(select, *choice))
        return tuple(map(build.fetch, results))

    def _check(self, expr: Apply, holds: Bundle, value: Bundle) -> Bundle:
        build = self._scopes.home(expr).builder
        with build.when(self._any(expr, tuple(build.compute(bit_not, ok) for ok in holds)), likely=False) as inner:
            inner.block.append(Fail(expr.primitive))
        self._function.can_fail = True
        return value

    def _any(self, expr: Expr, conditions: Bundle) -> Register:
        """Whether a condition holds in any lane that is in range."""
        build, vector = self._scopes.home(expr).builder, self._scopes.vector_of(expr.axes)
        merged = conditions[0]
        for condition in conditions[1:]:
            merged = build.compute(bit_or, merged, condition)
        return build.any_lane(build.both(merged, vector.mask if vector and merged.lanes > 1 else None) or merged)
