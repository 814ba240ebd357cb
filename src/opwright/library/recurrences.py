"""Linear recurrences of sequence models. Time is the first dimension, and any batch dimensions follow it."""

from typing import Any

import torch
from torch import Tensor

from opwright.ops.op import op
from opwright.ops.scan import scan


@op
def selective_scan(
    u: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, state: Tensor | None = None, *, return_state: bool = False
) -> Any:
    """Mamba's recurrence: `h = exp(dt * a) * h + dt * u * b`, and `y = sum(h * c)` over the N states of each channel.

    `u`, `dt` and the result are (T, ..., D), `a` is (D, N), and `b` and `c` are (T, ..., N). `state` is the first `h`,
    of shape (..., D, N), and is zero if not given. With `return_state`, the result is a pair that has the last `h` too.
    """
    if u.ndim < 2 or a.ndim != 2:
        raise ValueError(f"u must be (T, ..., D) and a (D, N), but they are {list(u.shape)} and {list(a.shape)}")
    by_state, whole = (*u.shape[:-1], a.shape[1]), (*u.shape[1:], a.shape[1])
    _require_shapes(dt=(dt, u.shape), a=(a, whole[-2:]), b=(b, by_state), c=(c, by_state), state=(state, whole))

    def step(h: Tensor, inputs: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        u, dt, b, c = inputs
        h = (dt[..., None] * a).exp() * h + (dt * u)[..., None] * b[..., None, :]
        return h, (h * c[..., None, :]).sum(-1)

    state, y = scan(step, _first(state, whole, u, dt, a, b), (u, dt, b, c))
    return (y.to(u.dtype), state) if return_state else y.to(u.dtype)


@op
def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    decay: Tensor,
    rate: Tensor,
    state: Tensor | None = None,
    *,
    return_state: bool = False,
) -> Any:
    """Gated DeltaNet's recurrence: `s = decay * s`, then `s += rate * outer(k, v - k @ s)`, and `y = q @ s`.

    `q` and `k` are (T, ..., K), and `v` and the result (T, ..., V). `decay` and `rate` are (T, ...) or (T, ..., 1), and
    `decay` may be (T, ..., K). `state` is the first `s`, of shape (..., K, V), and is zero if not given. With
    `return_state`, the result is a pair that has the last `s` too.
    """
    if q.ndim < 2 or v.ndim != q.ndim:
        raise ValueError(f"q must be (T, ..., K) and v (T, ..., V), but they are {list(q.shape)} and {list(v.shape)}")
    decay, rate = (x[..., None] if x.ndim < q.ndim else x for x in (decay, rate))
    leading, whole = q.shape[:-1], (*q.shape[1:], v.shape[-1])
    _require_shapes(k=(k, q.shape), v=(v, (*leading, v.shape[-1])), rate=(rate, (*leading, 1)), state=(state, whole))
    _require_shapes(decay=(decay, (*leading, 1) if decay.shape[-1] == 1 else q.shape))

    def step(s: Tensor, inputs: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        q, k, v, decay, rate = inputs
        s = s * decay[..., None]
        s = s + k[..., None] * ((v - (s * k[..., None]).sum(-2)) * rate)[..., None, :]
        return s, (s * q[..., None]).sum(-2)

    state, y = scan(step, _first(state, whole, k, v, decay, rate), (q, k, v, decay, rate))
    return (y.to(v.dtype), state) if return_state else y.to(v.dtype)


def _first(state: Tensor | None, shape: tuple[int, ...], *operands: Tensor) -> Tensor:
    """In the widest dtype of what goes into it, which a step then keeps."""
    state = operands[0].new_zeros(shape) if state is None else state
    for operand in operands:
        state = state.to(torch.promote_types(state.dtype, operand.dtype))
    return state


def _require_shapes(**named: tuple[Tensor | None, tuple[int, ...]]) -> None:
    for name, (tensor, shape) in named.items():
        if tensor is not None and (tensor.ndim != len(shape) or tuple(tensor.shape) != tuple(shape)):
            raise ValueError(f"{name} must have the shape {list(shape)}, but it has {list(tensor.shape)}")
