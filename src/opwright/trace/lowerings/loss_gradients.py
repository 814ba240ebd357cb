"""ATen's backward operators for losses, and the forward ones that save something for them."""

from opwright.ir.index import ZERO
from opwright.trace.lowerings import losses
from opwright.trace.lowerings.pullbacks import backward_of, gradient_of, zeros
from opwright.trace.lowerings.views import reshape
from opwright.trace.table import lowers
from opwright.trace.value import Value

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
