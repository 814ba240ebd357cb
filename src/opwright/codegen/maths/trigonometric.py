"""sin, cos and tan, which share one range reduction and one pair of polynomials, and their inverses."""

import math

from opwright.codegen.maths.arithmetic import PI, choose, flip_sign, pieces, polynomial, round_product, to_bits
from opwright.codegen.maths.coefficients import ASIN, ATAN, COS, SIN
from opwright.codegen.maths.machine import from_library
from opwright.ir import elementary
from opwright.ir.dtypes import FLOAT32, FLOAT64
from opwright.ir.expressions import Expr, Primitive
from opwright.ir.primitives import copysign, eq, fma, lazy_select, ne, round_even, select, sqrt
from opwright.target import Target

# Up to here, three pieces of pi / 2 leave enough digits in the remainder of any float.
_REDUCIBLE = {FLOAT32: 2.0**19, FLOAT64: 2.0**40}


def _near_zero(r: Expr) -> tuple[Expr, Expr]:
    z = r * r
    return r * polynomial(z, (1, *SIN[r.dtype])), polynomial(z, (1, *COS[r.dtype]))


def _quadrant(x: Expr) -> tuple[Expr, Expr, Expr]:
    """For x = n pi / 2 + r with |r| <= pi / 4: the low bits of n, sin r and cos r."""
    n, r = round_product(x, 2 / math.pi), x
    for piece in pieces(PI / 2, x.dtype, 3):
        r = fma(n.value, -piece, r)
    return n.bits, *_near_zero(r)


def _is_odd(n: Expr) -> Expr:
    return ne(n & 1, 0)


def _negated_in_lower_half(value: Expr, quadrant: Expr) -> Expr:
    return flip_sign(value, quadrant << 8 * value.dtype.size - 2)


def _unless_huge(primitive: Primitive, x: Expr, value: Expr) -> Expr:
    return lazy_select(abs(x) > _REDUCIBLE[x.dtype], from_library(primitive)(x), value)


def sin(x: Expr, target: Target) -> Expr:
    n, sine, cosine = _quadrant(x)
    return _unless_huge(elementary.sin, x, _negated_in_lower_half(select(_is_odd(n), cosine, sine), n))


def cos(x: Expr, target: Target) -> Expr:
    n, sine, cosine = _quadrant(x)
    return _unless_huge(elementary.cos, x, _negated_in_lower_half(select(_is_odd(n), sine, cosine), n + 1))


def tan(x: Expr, target: Target) -> Expr:
    n, sine, cosine = _quadrant(x)
    return _unless_huge(elementary.tan, x, select(_is_odd(n), -cosine, sine) / select(_is_odd(n), sine, cosine))


def sin_and_cos_of_half_turns(x: Expr) -> tuple[Expr, Expr]:
    """sin(pi r) and cos(pi r), where r is the distance from the nearest whole number to x, which is exact."""
    r = x - round_even(x)
    steep = abs(r) > 0.25
    sine, cosine = _near_zero(select(steep, 0.5 - abs(r), abs(r)) * math.pi)
    return copysign(select(steep, cosine, sine), r), select(steep, sine, cosine)


def _arcsine_near_zero(x: Expr) -> tuple[Expr, Expr]:
    """Whether |x| > 1/2, and asin|x| if not. If so, the angle asin(sqrt((1 - |x|) / 2)), which is acos|x| / 2."""
    a = abs(x)
    outer = a > 0.5
    z = select(outer, fma(a, -0.5, 0.5), a * a)
    s = select(outer, sqrt(z), a)
    return outer, fma(z * polynomial(z, ASIN[x.dtype]), s, s)


def asin(x: Expr, target: Target) -> Expr:
    outer, angle = _arcsine_near_zero(x)
    return copysign(select(outer, fma(angle, -2, math.pi / 2), angle), x)


def acos(x: Expr, target: Target) -> Expr:
    outer, angle = _arcsine_near_zero(x)
    signed = copysign(angle, x)
    return select(outer, fma(signed, 2, choose(x < 0, math.pi, 0, x)), math.pi / 2 - signed)


def _first_quadrant_angle(steep: Expr, ratio: Expr) -> Expr:
    """The angle whose tangent is `ratio`, at most 1, or its inverse where `steep`."""
    z = ratio * ratio
    angle = fma(z * polynomial(z, ATAN[z.dtype]), ratio, ratio)
    return select(steep, math.pi / 2 - angle, angle)


def atan(x: Expr, target: Target) -> Expr:
    a = abs(x)
    return copysign(_first_quadrant_angle(a > 1, select(a > 1, 1 / a, a)), x)


def atan2(y: Expr, x: Expr, target: Target) -> Expr:
    rise, run = abs(y), abs(x)
    steep = rise > run
    ratio = select(steep, run, rise) / select(steep, rise, run)
    # 0 / 0 lies along the axis, and inf / inf along the diagonal.
    angle = _first_quadrant_angle(steep, select(eq(rise, run), choose(eq(run, 0), 0, 1, x), ratio))
    return copysign(select(to_bits(x) < 0, math.pi - angle, angle), y)
