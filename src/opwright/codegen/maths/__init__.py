"""Vector maths: the transcendental primitives written in plain arithmetic.

An expansion is a function of the operands and the target. It is free of branches, except for `lazy_select` around
work that is rare. Nodes are interned, so expansions that build the same steps, as sin and cos do, share them.
"""

from collections.abc import Callable

from opwright.codegen.maths import error_functions, exact, exponentials, logarithms, powers, trigonometric
from opwright.ir import elementary
from opwright.ir.expressions import Apply, Expr, Primitive
from opwright.schedule.target import Target

EXPANSIONS: dict[Primitive, Callable[..., Expr]] = {
    elementary.exp: exponentials.exp,
    elementary.exp2: exponentials.exp2,
    elementary.expm1: exponentials.expm1,
    elementary.sigmoid: exponentials.sigmoid,
    elementary.sinh: exponentials.sinh,
    elementary.cosh: exponentials.cosh,
    elementary.tanh: exponentials.tanh,
    elementary.log: logarithms.log,
    elementary.log2: logarithms.log2,
    elementary.log10: logarithms.log10,
    elementary.log1p: logarithms.log1p,
    elementary.asinh: logarithms.asinh,
    elementary.acosh: logarithms.acosh,
    elementary.atanh: logarithms.atanh,
    elementary.sin: trigonometric.sin,
    elementary.cos: trigonometric.cos,
    elementary.tan: trigonometric.tan,
    elementary.asin: trigonometric.asin,
    elementary.acos: trigonometric.acos,
    elementary.atan: trigonometric.atan,
    elementary.atan2: trigonometric.atan2,
    elementary.erf: error_functions.erf,
    elementary.erfc: error_functions.erfc,
    elementary.power: powers.power,
    elementary.hypot: powers.hypot,
    elementary.fmod: exact.fmod,
    elementary.nextafter: exact.nextafter,
}


def expand(node: Apply, target: Target) -> Expr:
    """`node` in terms of `ir.primitives` and `maths.machine`, given that its operands already are."""
    expansion = EXPANSIONS.get(node.primitive)
    return expansion(*node.operands, target) if expansion else node
