"""ATen's backward operators for losses, and the forward ones that save something for them."""

from opwright.ir.dtypes import INT64
from opwright.ir.expressions import Expr
from opwright.ir.index import ZERO, Shape
from opwright.ir.primitives import select
from opwright.trace.lowerings.elementwise.casts import convert
from opwright.trace.lowerings.elementwise.logic import where
from opwright.trace.lowerings.indexing.gathers import gather
from opwright.trace.lowerings.indexing.scatters import scatter_reduce
from opwright.trace.lowerings.nn import losses
from opwright.trace.lowerings.pullbacks import backward_of, gradient_of, zeros
from opwright.trace.lowerings.reductions.aggregates import amin, sum_over
from opwright.trace.lowerings.shapes.views import at_least, reshape, unsqueeze
from opwright.trace.table import lowers
from opwright.trace.value import Value, elementwise, scalar

for _loss in (
    losses.mse_loss,
    losses.huber_loss,
    losses.smooth_l1_loss,
    losses.soft_margin_loss,
    losses.multi_margin_loss,
    losses.binary_cross_entropy,
):
    lowers(f"{_loss.__name__}_backward", kinds="f")(backward_of(_loss))


def _one_target(x: Value, target: Value) -> Value:
    return reshape(target, []) if x.ndim == 1 else target


@lowers("nll_loss_forward nll_loss2d_forward", kinds="f")
def nll_loss_forward(
    x: Value, target: Value, weight: Value | None, reduction: int, ignore_index: int
) -> tuple[Value, Value]:
    target = _one_target(x, target)
    loss = losses.nll_loss(x, target, weight, reduction, ignore_index)
    is_counted = (reduction or x.ndim == 1) and target.numel is not ZERO
    return loss, losses.total_weight(x, target, weight, ignore_index) if is_counted else zeros(x, [])


@lowers("nll_loss_backward nll_loss2d_backward", kinds="f")
def nll_loss_backward(
    grad: Value, x: Value, target: Value, weight: Value | None, reduction: int, ignore_index: int, total: Value
) -> Value:
    grad = grad / total if reduction == 1 else grad
    return gradient_of(losses.nll_loss, grad, x, _one_target(x, target), weight, 0, ignore_index)


@lowers("multilabel_margin_loss_forward", kinds="f")
def multilabel_margin_loss(x: Value, target: Value, reduction: int) -> tuple[Value, Value]:
    """A row of `target` lists classes, up to its first negative entry. The second result marks those classes."""
    if x.ndim > 2 or not x.context.same_shape(at_least(x, 1).shape, at_least(target, 1).shape):
        raise RuntimeError("multilabel_margin_loss expects a vector or a matrix, and a target of the same shape")
    scores, labels = at_least(x, 2), at_least(target, 2)
    places = labels.new(labels.shape, lambda i: scalar(i[1], INT64))
    ends = amin(elementwise(lambda a, k: select(a < 0, k, scalar(labels.shape[1], INT64)), labels, places), 1, True)
    is_listed = elementwise(lambda k, end: k < end, places, ends)
    classes = where(is_listed, labels, 0)
    marks = scatter_reduce(zeros(scores, scores.shape), 1, classes, convert(is_listed, x.dtype), "amax")
    gaps = unsqueeze(scores, 1) - unsqueeze(gather(scores, 1, classes), 2) + 1

    def term(i: Shape) -> Expr:
        return select(is_listed.at(i[:2]) & (marks.at([i[0], i[2]]) < 1) & (gaps.at(i) > 0), gaps.at(i), 0)

    rows = sum_over(gaps.new(gaps.shape, term), [1, 2]) / scores.shape[1]
    return losses.reduced(reshape(rows, x.shape[:-1]), reduction), reshape(marks, target.shape)


@lowers("multilabel_margin_loss_backward", kinds="f")
def multilabel_margin_loss_backward(grad: Value, x: Value, target: Value, reduction: int, marks: Value) -> Value:
    return gradient_of(lambda *given: multilabel_margin_loss(*given)[0], grad, x, target, reduction)
