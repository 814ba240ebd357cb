"""Arithmetic, logic, casts and selection: the primitives that every back end implements itself."""

from fractions import Fraction
from typing import Any

import numpy as np
from torch.linalg import LinAlgError

from opwright.ir.dtypes import BOOL, FLOAT32, INT32, INT64, DType, Float8
from opwright.ir.expressions import (
    FALSE,
    TRUE,
    Apply,
    Const,
    Expr,
    Operand,
    Primitive,
    const,
    is_constant,
    operands_of,
)


def _flat(g: Expr, y: Expr, *operands: Expr) -> tuple[Expr, ...]:
    return (const(0, g.dtype),) * len(operands)


def _simplify_mul(a: Expr, b: Expr) -> Expr | None:
    return a if is_constant(b, 1) else b if is_constant(a, 1) else None


def _simplify_div(a: Expr, b: Expr) -> Expr | None:
    """Dividing by a power of two is multiplying by its inverse, exactly."""
    if isinstance(b, Const) and 2.0**-100 < abs(b.value) < 2.0**100 and abs(np.frexp(b.value)[0]) == 0.5:
        return a * (1 / b.value)
    return None


def _mul_derivative(g: Expr, y: Expr, a: Expr, b: Expr) -> tuple[Expr, Expr | None]:
    """A square's is a product and a doubling, which a sum around it turns into one fused multiply-add."""
    return (g * a * 2, None) if a is b else (g * b, g * a)


def _div_derivative(g: Expr, y: Expr, a: Expr, b: Expr) -> tuple[Expr, Expr]:
    share = g * (1 / b) if b.axes < y.axes or not b.axes else g / b  # one reciprocal serves all it is spread over
    return share, -(share * y)


def _exact_fma(a: float, b: float, c: float) -> float:
    rough = a * b + c
    if not np.isfinite([a, b, c, rough]).all() or a == 0 or b == 0:
        return rough
    return float(Fraction(a) * Fraction(b) + Fraction(c))


def _fma(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    if a.dtype == np.float32:
        return a.astype(np.float64) * b + c
    return np.vectorize(_exact_fma, otypes=[np.float64])(a, b, c)


def _share_of_extreme(g: Expr, a: Expr, b: Expr, a_loses: Expr, b_loses: Expr) -> tuple[Expr, Expr]:
    share = select(eq(a, b), g * 0.5, g)
    return select(a_loses, 0, share), select(b_loses, 0, share)


add = Primitive("add", np.add, lambda g, y, a, b: (g, g))
sub = Primitive("sub", np.subtract, lambda g, y, a, b: (g, -g))
mul = Primitive("mul", np.multiply, _mul_derivative, simplify=_simplify_mul)
div = Primitive("div", np.divide, _div_derivative, cost=6, simplify=_simplify_div)
fma = Primitive("fma", _fma, lambda g, y, a, b, c: (g * b, g * a, g))
neg: Primitive = Primitive(
    "neg", np.negative, lambda g, y, x: (-g,), simplify=lambda x: next(iter(operands_of(x, neg)), None)
)
absolute = Primitive("abs", np.abs, lambda g, y, x: (g * sign(x),))
sqrt = Primitive("sqrt", np.sqrt, lambda g, y, x: (g / (y + y),), cost=8)
float_sign = Primitive("sign", lambda x: (x > 0).astype(x.dtype) - (x < 0))
floor = Primitive("floor", np.floor, _flat)
ceil = Primitive("ceil", np.ceil, _flat)
trunc = Primitive("trunc", np.trunc, _flat)
round_even = Primitive("round_even", np.rint, _flat)
copysign = Primitive("copysign", np.copysign, lambda g, y, a, b: (g * select(eq(a, 0), 0, y / a), const(0, g.dtype)))
# Both pass a NaN on, and split the gradient of a tie.
maximum = Primitive("maximum", np.maximum, lambda g, y, a, b: _share_of_extreme(g, a, b, a < b, a > b), cost=2)
minimum = Primitive("minimum", np.minimum, lambda g, y, a, b: _share_of_extreme(g, a, b, a > b, a < b), cost=2)

# Integer division rounds toward zero. It never traps: the result for a zero divisor is unspecified.
quotient = Primitive("quotient", lambda a, b: (a - np.fmod(a, b)) // b, cost=30)
remainder = Primitive("remainder", np.fmod, cost=30)

lt = Primitive("lt", np.less, result=BOOL)
le = Primitive("le", np.less_equal, result=BOOL)
eq: Primitive = Primitive("eq", np.equal, result=BOOL)
ne = Primitive("ne", np.not_equal, result=BOOL)


def _simplify_logic(a: Expr, b: Expr, neutral: Expr, decisive: Expr) -> Expr | None:
    if a is neutral or a is b:
        return b
    if b is neutral:
        return a
    if a.dtype is BOOL and (a is decisive or b is decisive or a is ~b):
        return decisive
    return None


bit_and = Primitive("and", np.bitwise_and, simplify=lambda a, b: _simplify_logic(a, b, TRUE, FALSE))
bit_or = Primitive("or", np.bitwise_or, simplify=lambda a, b: _simplify_logic(a, b, FALSE, TRUE))
bit_xor = Primitive("xor", np.bitwise_xor)
bit_not: Primitive = Primitive("not", np.invert, simplify=lambda x: next(iter(operands_of(x, bit_not)), None))
# The count must be less than the width. A right shift is arithmetic on signed types and logical on unsigned ones.
shift_left = Primitive("shift_left", np.left_shift)
shift_right = Primitive("shift_right", np.right_shift)


def _simplify_choice(condition: Expr, a: Expr, b: Expr) -> Expr | None:
    return a if condition is TRUE or a is b else b if condition is FALSE else None


def _choice_derivative(g: Expr, y: Expr, condition: Expr, a: Expr, b: Expr) -> tuple[None, Expr, Expr]:
    return None, select(condition, g, 0), select(condition, 0, g)


# Three spellings of one value. The zero that `select` sends down the branch not taken is an ordinary number, which
# an infinite slope turns into NaN, as in PyTorch. Autodiff keeps the branch that `where` did not take out of the
# gradient altogether. `lazy_select` computes its first branch only if some lane of the vector needs it.
select: Primitive = Primitive("select", np.where, _choice_derivative, conditions=1, simplify=_simplify_choice)
where = Primitive("where", np.where, _choice_derivative, conditions=1, simplify=_simplify_choice)
lazy_select = Primitive("lazy_select", np.where, _choice_derivative, conditions=1, simplify=_simplify_choice)

detach = Primitive("detach", lambda x: x, cost=0)
# The value of the first operand, with the gradient of the second.
with_gradient_of = Primitive("with_gradient_of", lambda value, proxy: value, lambda g, y, a, b: (None, g), cost=0)
# The identity. An output computed from it is laid out row by row, whatever the strides of the inputs.
row_major = Primitive("row_major", lambda x: x, lambda g, y, x: (g,), cost=0)


def new_check(name: str, error: Exception) -> Primitive:
    def reference(holds: np.ndarray, value: np.ndarray) -> np.ndarray:
        if not holds.all():
            raise type(error)(*error.args)
        return value

    primitive = Primitive(
        name,
        reference,
        lambda g, y, holds, value: (None, g),
        conditions=1,
        simplify=lambda holds, value: value if holds is TRUE else None,
        folds=False,
    )
    CHECKS[primitive] = error
    return primitive


# `check(holds, value)` is `value`, and makes the call raise if `holds` is false anywhere.
CHECKS: dict[Primitive, Exception] = {}
check_index = new_check("check_index", IndexError("an index is out of range for the dimension that it selects from"))
check_divisor = new_check("check_divisor", RuntimeError("ZeroDivisionError: an integer was divided by zero"))
check_gradient = new_check(
    "check_gradient",
    NotImplementedError(
        "an op in this graph has no gradient, because its registered backward raises NotImplementedError. "
        "Run with OPWRIGHT_EAGER=1 to see its message, or detach the op's result."
    ),
)
check_probability = new_check("check_probability", RuntimeError("all elements of input should be between 0 and 1"))
check_distribution = new_check(
    "check_distribution", RuntimeError("probability tensor contains either inf, nan or element < 0, or sums to zero")
)
check_invertible = new_check(
    "check_invertible", LinAlgError("a matrix is singular. linalg.solve_ex and linalg.inv_ex tell which one.")
)
check_definite = new_check(
    "check_definite", LinAlgError("a matrix is not positive-definite. linalg.cholesky_ex tells which one.")
)


def _reinterpret(x: np.ndarray, source: DType, target: DType) -> Any:
    return target.from_bits(source.to_bits(x))


def _cast_derivative(g: Expr, y: Expr, x: Expr) -> tuple[Expr]:
    """The gradient of an 8-bit float is rounded to that type, as in PyTorch. A 16-bit float's keeps its digits."""
    return (cast(cast(g, x.dtype) if isinstance(x.dtype, Float8) else g, x.dtype.compute),)


CAST: Primitive = Primitive("cast", lambda x: x, _cast_derivative)
BITCAST = Primitive("bitcast", _reinterpret, reinterprets=True)


def cast(x: Expr, dtype: DType) -> Expr:
    """Convert as C does. The narrower floats convert only to and from float32."""
    if x.dtype is dtype:
        return x
    if x.dtype is dtype.compute and (inner := operands_of(x, CAST)) and inner[0].dtype is dtype:
        return inner[0]  # widened and narrowed again, which must keep the bits of a NaN
    if FLOAT32 not in (x.dtype, dtype) and FLOAT32 in (x.dtype.compute, dtype.compute):
        x = cast(x, FLOAT32)
    return Apply.build(CAST, (x,), dtype)


def bitcast(x: Expr, dtype: DType) -> Expr:
    return x if x.dtype is dtype else Apply.build(BITCAST, (x,), dtype)


def _order_key(x: np.ndarray) -> np.ndarray:
    integer = f"int{8 * x.itemsize}"
    size = np.where(np.isnan(x), np.array(np.inf, x.dtype).view(integer) + 1, np.asarray(abs(x)).view(integer))
    return np.where(x < 0, ~size, size)


ORDER_KEY = Primitive("order_key", _order_key, cost=4)


def order_key(x: Expr) -> Expr:
    """An integer that compares as the float should sort: NaN is larger than any number, and the zeros are equal."""
    return Apply.build(ORDER_KEY, (x,), INT64 if x.dtype.size == 8 else INT32)


def is_nan(x: Expr) -> Expr:
    return ne(x, x) if x.dtype.is_float else FALSE


def is_infinite(x: Expr) -> Expr:
    return eq(abs(x), np.inf) if x.dtype.is_float else FALSE


def zero_if_infinite(top: Expr) -> Expr:
    """What a softmax takes from its scores, given their maximum. They may all be -inf."""
    return select(is_infinite(top), 0, top)


def sign(x: Expr) -> Expr:
    """-1, 0 or 1, and 0 for NaN."""
    if x.dtype.is_float:
        return float_sign(x)
    return x if x.dtype is BOOL else cast(x > 0, x.dtype) - cast(x < 0, x.dtype)


def typed(value: Operand, dtype: DType) -> Expr:
    return cast(value, dtype) if isinstance(value, Expr) else const(value, dtype)
