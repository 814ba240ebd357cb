"""One function forward and another backward."""

from torch import Tensor

from opwright.ops.op import op


@op
def autograd_proxy(fwd: Tensor, proxy: Tensor) -> Tensor:
    """The value of `fwd`, exactly, with the whole gradient going to `proxy`. The two have the same shape.

    `autograd_proxy(x.round(), x)` is the straight-through estimator.
    """
    if fwd.shape != proxy.shape:
        raise ValueError(f"fwd and proxy must have the same shape, but got {list(fwd.shape)} and {list(proxy.shape)}")
    return _first(fwd.detach(), proxy)


# Not `proxy + (fwd - proxy).detach()`, which rounds, and is NaN wherever the proxy is infinite. The rule belongs to an
# inner op so that `autograd_proxy.reference` has the right gradient too.
@op
def _first(fwd: Tensor, proxy: Tensor) -> Tensor:
    return fwd.clone()


@_first.register_backward
def _to_second(grad: Tensor, fwd: Tensor, proxy: Tensor) -> tuple[None, Tensor]:
    return None, grad.to(proxy.dtype)
