"""Giving traced values a gradient other than the derived one."""

from collections.abc import Sequence

from opwright.ir.definitions import Cotangent, Definition, GradientRule, RuleResult, defined
from opwright.ir.dtypes import INT64, DType
from opwright.ir.expressions import FALSE, Primitive
from opwright.ir.index import ONE, Index, Shape
from opwright.ir.reductions import SUM
from opwright.trace.context import TraceContext
from opwright.trace.lowerings.elementwise.casts import clone
from opwright.trace.lowerings.linearity import is_linear
from opwright.trace.lowerings.reductions.aggregates import reduce
from opwright.trace.lowerings.shapes.views import reshape
from opwright.trace.recording import Fresh, record, recorded
from opwright.trace.value import Value, scalar

Gradients = Sequence[Value | None]


def cotangent_for(result: Value) -> Value:
    """It stands for the result's gradient, in the gradients of one rule."""
    return record(result.context, Fresh(_cotangent), result.shape, result.dtype)


def _cotangent(context: TraceContext, shape: Shape, dtype: DType) -> Value:
    context.cotangents += 1
    return Value(context, Cotangent(context.cotangents, shape, dtype.compute), dtype)


@recorded
def with_gradients(
    results: Sequence[Value], arguments: Sequence[Value], cotangents: Sequence[Value], gradients: Gradients
) -> list[Value]:
    """The `results`, whose `cotangents` give these `gradients` of `arguments`. Their own gradient is added."""
    pairs = zip(gradients, arguments, strict=True)
    rule = GradientRule(
        definitions_of(arguments),
        definitions_of(results),
        definitions_of(cotangents),  # type: ignore[arg-type]
        tuple(_summed_to(gradient, like) if gradient else None for gradient, like in pairs),
    )
    return [Value(value.context, RuleResult(rule, n), value.dtype) for n, value in enumerate(results)]


def for_each_step(ruled: Sequence[Value]) -> list[Value]:
    """For the results of a rule that the user wrote. Each step of a loop applies it to a cotangent of its own.

    A rule whose arguments are the same at every step is otherwise applied once, to the sum of those cotangents.
    """
    return _for_each_step(ruled, [step.position for step in ruled[0].context.steps]) if ruled else []


@recorded
def _for_each_step(ruled: Sequence[Value], positions: Sequence[Index]) -> list[Value]:
    context, first = ruled[0].context, ruled[0].definition
    if not isinstance(first, RuleResult) or is_linear(first.rule):
        return list(map(clone, ruled))
    context.has_nonlinear_backward, old = True, first.rule
    positions = [*positions, *(step.position for step in context.steps if step.is_rolled)]
    clocks = tuple(defined((), scalar(position, INT64)) for position in positions)
    rule = GradientRule(old.arguments + clocks, old.results, old.cotangents, old.gradients + (None,) * len(clocks))
    return [Value(context, RuleResult(rule, n), value.dtype) for n, value in enumerate(ruled)]


@recorded
def failing(check: Primitive, argument: Value) -> Value | None:
    """A gradient that raises the check's error if it is ever computed."""
    return argument.map(lambda a: check(FALSE, a)) if argument.dtype.is_float else None


def without_gradients(results: Sequence[Value], arguments: Sequence[Value], check: Primitive) -> list[Value]:
    """The `results`, which raise the check's error if they are differentiated with respect to `arguments`."""
    cotangents = [cotangent_for(result) for result in results]
    return with_gradients(results, arguments, cotangents, [failing(check, argument) for argument in arguments])


def definitions_of(values: Sequence[Value]) -> tuple[Definition, ...]:
    return tuple(value.definition for value in values)


def _summed_to(gradient: Value, like: Value) -> Definition:
    """As in autograd, a gradient may have the shape that its argument was broadcast to."""
    extra = gradient.ndim - like.ndim
    dims = [dim for dim in range(gradient.ndim) if dim < extra or (extra >= 0 and like.shape[dim - extra] is ONE)]
    summed = reduce(SUM, gradient, dims, True) if dims else gradient
    if extra < 0 or not like.context.same_shape(summed.shape[extra:], like.shape):
        shapes = [like.context.hints(value.shape) for value in (gradient, like)]
        raise RuntimeError(f"the backward gave a gradient of shape {shapes[0]} for an argument of {shapes[1]}")
    return reshape(summed, like.shape).definition
