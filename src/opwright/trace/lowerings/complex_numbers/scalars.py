"""A complex number as two scalar expressions, and its elementary functions.

Their derivatives are those of these formulas. So no formula has a kink where the function has none: `abs(x)` is
written with a sign that is constant, since its own slope at zero would be zero.
"""

import math
from dataclasses import dataclass

from opwright.ir import elementary as el
from opwright.ir import primitives as p
from opwright.ir.dtypes import DType
from opwright.ir.expressions import Const, Expr, const, is_constant
from opwright.ir.primitives import detach, eq, select, where
from opwright.trace.value import Number, scalar

_LARGEST_MULTIPLIED_OUT = 64
_SATURATED = 40  # beyond this real part, tanh is 1 or -1 to the last bit


@dataclass(frozen=True)
class Pair:
    real: Expr
    imag: Expr

    @staticmethod
    def of(number: "Number | complex | Pair", dtype: DType) -> "Pair":
        real, imag = (number.real, number.imag) if isinstance(number, complex | Pair) else (number, 0)
        return Pair(scalar(real, dtype), scalar(imag, dtype))

    @property
    def is_zero(self) -> Expr:
        return eq(self.real, 0) & eq(self.imag, 0)

    def like(self, number: "Number | complex | Pair") -> "Pair":
        return Pair.of(number, self.real.dtype)

    def scaled(self, factor: Expr | float) -> "Pair":
        return Pair(self.real * factor, self.imag * factor)

    def conjugate(self) -> "Pair":
        return Pair(self.real, -self.imag)

    def __neg__(self) -> "Pair":
        return Pair(-self.real, -self.imag)

    def __add__(self, other: "Pair") -> "Pair":
        return Pair(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: "Pair") -> "Pair":
        return Pair(self.real - other.real, self.imag - other.imag)

    def __mul__(self, other: "Pair") -> "Pair":
        (a, b), (c, d) = (self.real, self.imag), (other.real, other.imag)
        return Pair(a * c - b * d, a * d + b * c)

    def __truediv__(self, other: "Pair") -> "Pair":
        """The divisor is scaled to about 1 first, because its square may overflow or vanish."""
        if is_constant(other.imag, 0):
            return Pair(self.real / other.real, self.imag / other.real)
        size = detach(p.maximum(abs(other.real), abs(other.imag)))
        unit = Pair(select(eq(size, 0), 1, other.real / size), select(eq(size, 0), 0, other.imag / size))
        return self * unit.conjugate() / other.like((unit.real * unit.real + unit.imag * unit.imag) * size)

    def __abs__(self) -> Expr:
        return el.hypot(self.real, self.imag)


def choose(condition: Expr, a: Pair, b: Pair) -> Pair:
    return Pair(where(condition, a.real, b.real), where(condition, a.imag, b.imag))


def equal(z: Pair, other: Pair) -> Expr:
    return eq(z.real, other.real) & eq(z.imag, other.imag)


def _flat_at_zero(z: Pair, value: Expr) -> Expr:
    """As in PyTorch, all its derivatives are zero there."""
    return p.with_gradient_of(value, where(z.is_zero, 0, value))


def magnitude(z: Pair) -> Expr:
    return _flat_at_zero(z, abs(z))


def angle(z: Pair) -> Expr:
    return _flat_at_zero(z, el.atan2(z.imag, z.real))


def polar(length: Expr, turn: Expr) -> Pair:
    return Pair(length * el.cos(turn), length * el.sin(turn))


def sign(z: Pair) -> Pair:
    return choose(z.is_zero, z.like(0), z / z.like(abs(z)))


def reciprocal(z: Pair) -> Pair:
    return z.like(1) / z


def exp(z: Pair) -> Pair:
    return polar(el.exp(z.real), z.imag)


def expm1(z: Pair) -> Pair:
    half = el.sin(z.imag * 0.5)
    return Pair(el.expm1(z.real) * el.cos(z.imag) - half * half * 2, exp(z).imag)


def _log(z: Pair, excess: Expr) -> Pair:
    """`excess` is the real part less 1. Near the unit circle, rounding the length would lose its logarithm."""
    square = excess * (excess + 2) + z.imag * z.imag
    return Pair(where(abs(square) < 0.5, el.log1p(square) * 0.5, el.log(abs(z))), angle(z))


def log(z: Pair) -> Pair:
    return _log(z, z.real - 1)


def log1p(z: Pair) -> Pair:
    return _log(Pair(z.real + 1, z.imag), z.real)


def sqrt(z: Pair) -> Pair:
    """The larger part is found without cancellation, and the other from their product."""
    side, is_left = detach(p.copysign(const(1, z.real.dtype), z.imag)), z.real < 0
    larger = p.sqrt(where(is_left, -z.real, z.real) * 0.5 + abs(z) * 0.5)
    smaller = z.imag / select(eq(larger, 0), 1, larger + larger)
    return choose(is_left, Pair(smaller, larger).scaled(side), Pair(larger, smaller))


def sinh(z: Pair) -> Pair:
    return Pair(el.sinh(z.real) * el.cos(z.imag), el.cosh(z.real) * el.sin(z.imag))


def cosh(z: Pair) -> Pair:
    return Pair(el.cosh(z.real) * el.cos(z.imag), el.sinh(z.real) * el.sin(z.imag))


def tanh(z: Pair) -> Pair:
    """(sinh a cosh a + i sin b cos b) / (sinh^2 a + cos^2 b), with both divided by cosh^2 a."""
    slope = el.tanh(z.real)
    damping = 1 / el.cosh(where(abs(z.real) > _SATURATED, _SATURATED, z.real))
    sine, cosine = el.sin(z.imag) * damping, el.cos(z.imag) * damping
    return Pair(slope, sine * cosine) / z.like(slope * slope + cosine * cosine)


def _times_i(z: Pair) -> Pair:
    return Pair(-z.imag, z.real)


def _over_i(z: Pair) -> Pair:
    return Pair(z.imag, -z.real)


def sin(z: Pair) -> Pair:
    return _over_i(sinh(_times_i(z)))


def cos(z: Pair) -> Pair:
    return cosh(_times_i(z))


def tan(z: Pair) -> Pair:
    return _over_i(tanh(_times_i(z)))


def sigmoid(z: Pair) -> Pair:
    is_left = z.real < 0
    small = exp(choose(is_left, z, -z))
    return choose(is_left, small, z.like(1)) / (z.like(1) + small)


def power(z: Pair, exponent: Pair) -> Pair:
    if isinstance(exponent.real, Const) and is_constant(exponent.imag, 0):
        count = abs(exponent.real.value)
        if count == 0.5 or count in range(1, _LARGEST_MULTIPLIED_OUT + 1):
            positive = sqrt(z) if count == 0.5 else _multiplied_out(z, int(count))
            return positive if exponent.real.value > 0 else reciprocal(positive)
    at_zero = choose(equal(exponent, z.like(1)), z, z.like(select(exponent.real > 0, const(0, z.real.dtype), math.nan)))
    return choose(z.is_zero, choose(exponent.is_zero, z.like(1), at_zero), exp(exponent * log(z)))


def _multiplied_out(z: Pair, count: int) -> Pair:
    if count == 1:
        return z
    half = _multiplied_out(z, count // 2)
    return half * half * z if count % 2 else half * half
