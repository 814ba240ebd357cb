"""Products of many elements. A reduction or a scan has one accumulator, so these are recurrences with two states."""

from typing import Any

from opwright.ir.index import ZERO, Index
from opwright.trace.complex import Complex, as_complex
from opwright.trace.lowerings.complex_numbers.linear import converted, real_part
from opwright.trace.lowerings.complex_numbers.pointwise import multiply
from opwright.trace.lowerings.complex_numbers.table import extends
from opwright.trace.lowerings.creation.constructors import filled
from opwright.trace.lowerings.elementwise.casts import convert
from opwright.trace.lowerings.shapes.views import flatten, movedim, reshape
from opwright.trace.steps import Values, at_step, over_time
from opwright.trace.table import OPERATORS, Lowering
from opwright.trace.value import Value


def _multiplied_along(x: Complex, dim: int) -> tuple[Complex, Complex]:
    """The whole product, and the running ones with `dim` in front."""
    parts = [movedim(part, dim, 0) for part in (x.real, x.imag)]

    def step(carries: Values, position: Index) -> tuple[Values, Values]:
        product = multiply(Complex.of(*carries), Complex.of(*(at_step(part, position) for part in parts)))
        return [product.real, product.imag], [product.real, product.imag]

    length, *others = parts[0].shape
    one = [filled(x.context, others, value, x.memory.dtype) for value in (1, 0)]
    last, running = over_time(x.context, step, one, length)
    return Complex.of(*last), Complex.of(*running)


@extends("prod")
def prod(real: Lowering, x: Complex | Value, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    x = x if dtype is None else converted(OPERATORS["to"], x, dtype)
    of_reals = real.function(real_part(x), dim, keepdim)
    if isinstance(x, Value):
        return of_reals
    if x.numel is ZERO:
        return as_complex(of_reals)
    product, _ = _multiplied_along(x.map(flatten), 0) if dim is None or not x.ndim else _multiplied_along(x, dim)
    return product.map(lambda part: reshape(part, of_reals.shape))


@extends("cumprod")
def cumprod(real: Lowering, x: Complex | Value, dim: int, *, dtype: Any = None) -> Any:
    x = x if dtype is None else converted(OPERATORS["to"], x, dtype)
    if isinstance(x, Value):
        return real.function(x, dim)
    if not x.ndim or x.numel is ZERO:
        return x.map(lambda part: real.function(part, dim))
    own = x.memory.dtype
    _, running = _multiplied_along(x.map(lambda part: convert(part, x.context.precise(own))), dim)  # as PyTorch does
    return running.map(lambda part: convert(movedim(part, 0, dim), own))
