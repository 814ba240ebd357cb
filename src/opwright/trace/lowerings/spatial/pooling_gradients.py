"""ATen's backward operators for pooling, and unpooling."""

from collections.abc import Sequence
from typing import Any

from opwright.ir.definitions import define_reduction
from opwright.ir.expressions import TRUE, Expr, IndexValue, within
from opwright.ir.index import Shape, ceil_div, flatten, product
from opwright.ir.primitives import eq, select
from opwright.ir.reductions import SUM
from opwright.trace.lowerings.elementwise.casts import contiguous
from opwright.trace.lowerings.indexing.scatters import scatter_reduce
from opwright.trace.lowerings.pullbacks import backward_of, gradient_of, zeros
from opwright.trace.lowerings.shapes import views
from opwright.trace.lowerings.spatial.pooling import pool_settings
from opwright.trace.table import OPERATORS, lowers
from opwright.trace.value import Value


def _placed(values: Value, indices: Value, image: Sequence[Any], reduce: str | None) -> Value:
    """Each value at its flat index in an image of zeros."""
    rank = len(image)
    if not values.context.same_shape(values.shape, indices.shape):
        raise RuntimeError("expected one index for each pooled value")
    lead, image = values.shape[:-rank], values.context.shape(image)
    flat = scatter_reduce(
        zeros(values, [*lead, product(image)]), -1, views.flatten(indices, -rank), views.flatten(values, -rank), reduce
    )
    return views.reshape(flat, [*lead, *image])


def _register(rank: int) -> None:
    @lowers(f"max_pool{rank}d_with_indices_backward", kinds="f")
    def max_pool_backward(grad: Value, x: Value, *rest: Any) -> Value:
        """Each element asks the few windows that cover it whether they chose it, so nothing is scattered."""
        *settings, indices = rest
        context, (size, steps, gaps, widths, _) = x.context, pool_settings(x, rank, *settings)
        if not context.same_shape(grad.shape, indices.shape) or not context.same_shape(
            grad.shape[:-rank], x.shape[:-rank]
        ):
            raise RuntimeError("the gradient and the indices must have the shape of the pooled tensor")
        covering = context.shape(ceil_div(gaps[n] * (size[n] - 1) + 1, steps[n]) for n in range(rank))

        def term(i: Shape, back: Shape) -> Expr:
            window = [(i[n - rank] + widths[n]) // steps[n] - back[n] for n in range(rank)]
            exists, place = TRUE, [*i[:-rank], *window]
            for position, count in zip(window, grad.shape[-rank:], strict=True):
                exists = exists & within(position, count)
            is_chosen = eq(indices.at(place, exists), IndexValue.build(flatten(i[-rank:], x.shape[-rank:])))
            return select(exists & is_chosen, grad.at(place, exists), 0)

        return contiguous(Value(context, define_reduction(SUM, x.shape, covering, term), x.dtype))

    lowers(f"avg_pool{rank}d_backward", kinds="f")(backward_of(OPERATORS[f"avg_pool{rank}d"].function))
    adaptive = lowers(f"_adaptive_avg_pool{rank}d", kinds="f")(OPERATORS[f"adaptive_avg_pool{rank}d"].function)
    lowers(f"_adaptive_avg_pool{rank}d_backward", kinds="f")(
        lambda grad, x: gradient_of(adaptive, grad, x, grad.shape[-rank:])
    )
    lowers(f"adaptive_max_pool{rank}d_backward fractional_max_pool{rank}d_backward", kinds="f")(
        lambda grad, x, *rest: _placed(grad, rest[-1], x.shape[-rank:], "sum")
    )
    lowers(f"max_unpool{rank}d", kinds="f")(lambda x, indices, size, *settings: _placed(x, indices, size, None))


_register(2)
_register(3)
