"""`scan`: a loop over time. On its own it is an op, which is kept for the next call with the same code."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.compiler import is_dynamo_compiling

from opwright.ops import eager
from opwright.ops.closures import Closure, Partial, put_together, taken_apart
from opwright.ops.method import BoundOp
from opwright.ops.op import Op
from opwright.runtime.bounded_cache import BoundedCache
from opwright.trace import scanning
from opwright.trace.tracer import ACTIVE
from opwright.trace.trees import leaves_of

C = TypeVar("C")

_MOST_STEPS = 256
_OPS: BoundedCache[Any, Op[..., Any]] = BoundedCache(_MOST_STEPS)


def scan(
    step: Callable[[C, Any], tuple[C, Any]], init: C, xs: Any, *, dim: int = 0, reverse: bool = False
) -> tuple[C, Any]:
    """Run `carry, y = step(carry, x)` for each slice `x` of `xs` along `dim`, and return the last carry and the `y`s.

    `init`, `xs` and `y` are tensors or nests of them, and `y` may be None. Each `y` is stacked along `dim`, at the
    place of its `x`, so `reverse` changes only the order of the steps. A carry keeps its shape and dtype. The step may
    close over tensors, which get gradients. It is compiled once for all lengths, inside an op or on its own.
    """
    if not callable(step):
        raise TypeError(f"scan() takes a function `step(carry, x)` first, but got {type(step).__name__}.")
    if isinstance(dim, bool) or not isinstance(dim, int) or not isinstance(reverse, bool):
        raise TypeError(f"scan() takes an int for `dim` and a bool for `reverse`, but got {dim!r} and {reverse!r}.")
    if is_dynamo_compiling():
        from opwright.ops.closures_under_compile import closure_in_graph

        return _IN_GRAPHS(taken_apart(step, closure_in_graph), init, xs, dim, reverse)
    if ACTIVE.tracer is not None or eager.is_requested():
        return scanning.scan(step, init, xs, int(dim), reverse, may_widen=eager.FORCED.is_on)
    parts = taken_apart(step)
    key = _code_of(parts)
    op = _OPS.get(key) or _OPS.remember(key, _new_op())
    # An op remembers few objects, and a model has many layers. So each layer keeps its own traces, as for a method.
    module = next((leaf for leaf in leaves_of(parts) if isinstance(leaf, torch.nn.Module)), None)
    return (op if module is None else BoundOp(op, module).__func__)(parts, init, xs, dim, reverse)


def _code_of(parts: Any) -> Any:
    if isinstance(parts, Partial):
        return _code_of(parts.function)
    return parts.factory if isinstance(parts, Closure) else getattr(parts, "__code__", type(parts))


def _new_op() -> Op[..., Any]:
    def scan(step: Any, init: Any, xs: Any, dim: int, reverse: bool) -> Any:
        return scanning.scan(put_together(step), init, xs, dim, reverse)

    return Op(scan)


_IN_GRAPHS = _new_op()  # each call in a graph keeps its own traces
