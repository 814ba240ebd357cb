"""Looking rows up in a table."""

from opwright.ir.dtypes import INT64
from opwright.ir.expressions import Expr, IndexValue
from opwright.ir.index import IndexLike, Shape, index
from opwright.ir.primitives import cast, detach, eq, select, with_gradient_of
from opwright.ir.reductions import SUM
from opwright.trace.context import Unsupported
from opwright.trace.lowerings.creation.constructors import filled
from opwright.trace.lowerings.indexing.gathers import checked, looked_up, select_along
from opwright.trace.lowerings.indexing.scatters import combined
from opwright.trace.lowerings.pullbacks import gradient_of, zeros
from opwright.trace.table import lowers
from opwright.trace.value import Value


@lowers("embedding")
def embedding(
    weight: Value, indices: Value, padding_idx: IndexLike = -1, scale_grad_by_freq: bool = False, sparse: bool = False
) -> Value:
    if weight.ndim != 2:
        raise RuntimeError("'weight' must be 2-D")
    if sparse:
        raise Unsupported("embedding has no sparse gradient here. Look it up outside the op.")
    positions = checked(indices, weight.shape[0])
    rows = select_along(weight, 0, positions)
    if not rows.dtype.is_float or (padding_idx == -1 and not scale_grad_by_freq):
        return rows

    def element(i: Shape) -> Expr:
        value = rows.at(i)
        if scale_grad_by_freq:
            value = with_gradient_of(value, value / _frequencies(weight, positions).at(i[:-1]))
        is_padding = eq(cast(indices.at(i[:-1]), INT64), IndexValue.build(index(padding_idx)))
        return value if padding_idx == -1 else select(is_padding, detach(value), value)

    return rows.new(rows.shape, element)


def _frequencies(weight: Value, positions: Value) -> Value:
    ones = filled(weight.context, positions.shape, 1, weight.dtype)
    counts = combined(SUM, zeros(weight, weight.shape[:1]), lambda i: [looked_up(positions, i)], ones)
    return select_along(counts, 0, positions)


@lowers("embedding_dense_backward", kinds="f")
def embedding_backward(grad: Value, indices: Value, rows: IndexLike, padding_idx: IndexLike, by_freq: bool) -> Value:
    return gradient_of(embedding, grad, zeros(grad, [rows, grad.shape[-1]]), indices, padding_idx, by_freq)
