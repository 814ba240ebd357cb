"""The term of a floating-point sum, taken apart so that adding it is one instruction."""

import math
from dataclasses import dataclass

from opwright.ir.dtypes import BOOL
from opwright.ir.expressions import TRUE, Const, Expr, const, is_constant, operands_of
from opwright.ir.primitives import CAST, mul, neg, select


@dataclass(frozen=True)
class Term:
    """`scale` times the product of the `factors` where `mask` holds, and zero elsewhere."""

    factors: tuple[Expr, ...]
    mask: Expr = TRUE
    scale: float = 1.0  # plus or minus a power of two, so applying it once at the end rounds nothing differently


def split_term(term: Expr, fuses: bool) -> Term:
    mask, scale = TRUE, 1.0
    while True:
        choice, factors = operands_of(term, select), operands_of(term, mul)
        if choice and is_constant(choice[2], 0):
            mask, term = mask & choice[0], choice[1]
        elif (counted := operands_of(term, CAST)) and counted[0].dtype is BOOL:
            mask, term = mask & counted[0], const(1, term.dtype)
        elif operands_of(term, neg):
            scale, term = -scale, operands_of(term, neg)[0]
        elif factors and isinstance(factors[1], Const) and _doubles(factors[1].value):
            scale, term = scale * factors[1].value, factors[0]
        else:
            return Term(factors if factors and fuses else (term,), mask, scale)


def _doubles(value: float) -> bool:
    """A factor below 1 stays inside, where it may be what keeps the sum from overflowing."""
    return 1 <= abs(value) <= 16 and abs(math.frexp(value)[0]) == 0.5
