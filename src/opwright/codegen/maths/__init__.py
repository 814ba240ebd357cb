"""Vector maths: the transcendental primitives written in plain arithmetic.

An expansion is a function of the operands and the target. It is free of branches, except for `lazy_select` around
work that is rare. Nodes are interned, so expansions that build the same steps, as sin and cos do, share them.
"""

from collections.abc import Callable

from opwright.codegen.maths import (
    bessel_functions,
    error_functions,
    exact,
    exponentials,
    float8,
    gamma_functions,
    logarithms,
    powers,
    trigonometric,
)
from opwright.codegen.maths.on_cuda import expand_on_cuda
from opwright.codegen.maths.oscillating_bessel import oscillating
from opwright.codegen.maths.refinement import refined
from opwright.ir import elementary, primitives, special
from opwright.ir.dtypes import Float8
from opwright.ir.expressions import Apply, Expr, Primitive
from opwright.target import Target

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
    primitives.float_sign: exact.sign,
    primitives.ORDER_KEY: exact.order_key,
    elementary.fmod: exact.fmod,
    elementary.nextafter: exact.nextafter,
    special.entr: logarithms.entr,
    special.erfcx: error_functions.erfcx,
    special.log_ndtr: error_functions.log_ndtr,
    special.erfinv: error_functions.erfinv,
    special.ndtri: error_functions.ndtri,
    special.lgamma: gamma_functions.lgamma,
    special.digamma: gamma_functions.digamma,
    special.zeta: gamma_functions.zeta,
    special.igamma: gamma_functions.igamma,
    special.igammac: gamma_functions.igammac,
    special.i0: bessel_functions.i0,
    special.i1: bessel_functions.i1,
    special.i0e: bessel_functions.i0e,
    special.i1e: bessel_functions.i1e,
    special.k0e: bessel_functions.k0e,
    special.k1e: bessel_functions.k1e,
    special.airy_ai: bessel_functions.airy_ai,
    special.j0: oscillating(special.j0),
    special.j1: oscillating(special.j1),
    special.y0: oscillating(special.y0),
    special.y1: oscillating(special.y1),
}


def expand(node: Apply, target: Target, is_rough: bool = False) -> Expr:
    """`node` in terms of `ir.primitives` and `maths.machine`, given that its operands already are."""
    if node.primitive is primitives.CAST:
        (x,) = node.operands
        if isinstance(x.dtype, Float8):
            return float8.widened(x, x.dtype)
        if isinstance(node.dtype, Float8):
            return float8.rounded(x, node.dtype)
    if target.has_special_function_units and (own := expand_on_cuda(node, is_rough)) is not None:
        return own
    expansion = EXPANSIONS.get(node.primitive)
    expanded = expansion(*node.operands, target) if expansion else node
    return refined(expanded, node.operands, target) if target.may_relax_division else expanded
