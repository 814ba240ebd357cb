"""Simulating small floating-point formats."""

import math

import torch
from torch import Tensor

from opwright.ops.op import op

_EXPONENT_FIELDS = {torch.float32: (torch.int32, 0xFF << 23), torch.float64: (torch.int64, 0x7FF << 52)}


@op
def quantise_fpx(
    x: Tensor,
    exponent_bits: int,
    mantissa_bits: int,
    rounding: str = "stochastic",
    fwd: bool = True,
    bwd: bool | None = None,
) -> Tensor:
    """Round `x` to the values of a float format with a sign and this many bits. The dtype does not change.

    With `e = 2 ** (exponent_bits - 1) - 1`, values saturate at `2 ** e * (2 - 2 ** -mantissa_bits)`, and are subnormal
    below `2 ** -e`. NaN stays NaN. `rounding` is "stochastic", which is unbiased, or "nearest", with ties toward zero.

    `fwd` says whether to round the value. `bwd=True` rounds the gradient, `False` passes it through unchanged, and
    `None` stops it.
    """
    for name, bits, least, most in ("exponent_bits", exponent_bits, 1, 8), ("mantissa_bits", mantissa_bits, 0, 23):
        if bits not in range(least, most + 1):
            raise ValueError(f"{name}={bits!r} is not supported: use a whole number from {least} to {most}")
    if rounding not in ("nearest", "stochastic"):
        raise ValueError(f"rounding={rounding!r} is not supported: use 'nearest' or 'stochastic'")
    if not x.is_floating_point():
        raise TypeError(f"x must be a floating-point tensor, but it is {x.dtype}")
    return _quantise(x, int(exponent_bits), int(mantissa_bits), rounding, fwd, bwd)


@op
def quantise_fpx_ste(x: Tensor, exponent_bits: int, mantissa_bits: int, rounding: str = "stochastic") -> Tensor:
    """`quantise_fpx` on the value, with the gradient passed straight through."""
    return quantise_fpx(x, exponent_bits, mantissa_bits, rounding, fwd=True, bwd=False)


@op
def quantise_fpx_grad(x: Tensor, exponent_bits: int, mantissa_bits: int, rounding: str = "stochastic") -> Tensor:
    """`quantise_fpx` on the gradient, with the value unchanged."""
    return quantise_fpx(x, exponent_bits, mantissa_bits, rounding, fwd=False, bwd=True)


@op
def _quantise(x: Tensor, exponent_bits: int, mantissa_bits: int, rounding: str, fwd: bool, bwd: bool | None) -> Tensor:
    return _rounded(x, exponent_bits, mantissa_bits, rounding) if fwd else x.clone()


@_quantise.register_backward
def _quantise_backward(
    grad: Tensor, x: Tensor, exponent_bits: int, mantissa_bits: int, rounding: str, fwd: bool, bwd: bool | None
) -> Tensor | None:
    if bwd is None:
        return None
    return _rounded(grad, exponent_bits, mantissa_bits, rounding) if bwd else grad


def _rounded(x: Tensor, exponent_bits: int, mantissa_bits: int, rounding: str) -> Tensor:
    """Every step but the rounding itself scales by a power of two or takes a fraction, and so is exact."""
    exponent = 2 ** (exponent_bits - 1) - 1
    wide = x.detach().to(torch.promote_types(x.dtype, torch.float32))
    magnitude = wide.abs().clamp(max=_largest(exponent, mantissa_bits, x.dtype))
    # The power of two at or below the magnitude is its exponent field alone. Subnormals share the lowest one.
    integer, field = _EXPONENT_FIELDS[wide.dtype]
    power = (magnitude.view(integer) & field).view(wide.dtype).clamp(min=2.0**-exponent)
    steps = magnitude / power * 2.0**mantissa_bits
    threshold = 0.5 if rounding == "nearest" else torch.rand_like(steps)
    steps = steps.floor() + (steps - steps.floor() > threshold)
    return (steps * 2.0**-mantissa_bits * power).copysign(wide).to(x.dtype)


def _largest(exponent: int, mantissa_bits: int, dtype: torch.dtype) -> float:
    """The largest value that both the format and `dtype` hold, so that the result is not rounded a second time."""
    info = torch.finfo(dtype)
    return 2.0 ** min(exponent, math.frexp(info.max)[1] - 1) * (2 - max(2.0**-mantissa_bits, info.eps))
