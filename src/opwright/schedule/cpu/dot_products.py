"""A tile's sums of products, a word of terms at a time: AVX-512 BF16, VNNI, NEON's dot products and AMX.

    sum(a[k] * b[k] for k)  =  sum(dot(word(a, w), word(b, w)) for w) + the few terms that fill no word

The words are operands like any other, so later passes pack them into panels. An instruction for bytes may want `a`
with the other sign. Flipping its top bit adds the same constant c to each byte, and sum(c * b) is taken off again.
"""

from dataclasses import dataclass, replace

from opwright.ir.definitions import Load, loads_in, reads_data
from opwright.ir.dtypes import INT32, UINT32
from opwright.ir.expressions import TRUE, Expr, NotNegative, const
from opwright.ir.index import ONE, Axis, Clamped, Index, capacity, index, product, substitute
from opwright.ir.kernel.nodes import Buffer, Kernel, MatrixProduct, Words, is_nested
from opwright.ir.kernel.products import (
    Product,
    factors_along,
    fits_in,
    narrowest,
    packed,
    product_by,
    terms_in_word,
    type_of,
)
from opwright.ir.primitives import cast, select
from opwright.ir.reductions import SUM, Reduce
from opwright.ir.sizes import Sizes
from opwright.matrix_instructions import ON_CPUS, MatrixInstruction, Operand, Unit
from opwright.schedule.context import ScheduleContext, Scheduled
from opwright.schedule.cpu.blocking import matrix_axes
from opwright.schedule.cpu.tile_registers import fills_tile_registers
from opwright.schedule.passes.alignment import exact_quotient
from opwright.schedule.record import Schedule, Strategy

_LEAST_TERMS = 8
_TURNING = 48  # the cost in multiply-adds of gathering a vector of words term by term
_MOST_BYTES = (2**31 - 1) // 255**2  # whose products add up within 32 bits
_TOP_BITS = const(0x80808080, UINT32)
_OTHER_SIGN = {Operand.INT8: Operand.UINT8, Operand.UINT8: Operand.INT8}


@dataclass(frozen=True)
class _Dot:
    """How an instruction takes one sum. The left factor is broadcast, and the right one lies along the vectors."""

    product: Product
    kinds: tuple[Operand, Operand]  # as the two are packed
    is_swapped: bool = False  # the instruction takes the right one first
    is_flipped: bool = False


def use_dot_products(kernel: Kernel, schedule: Schedule, context: ScheduleContext) -> Scheduled:
    """For all of a tile's sums or none, since its blocks and panels serve them all."""
    sizes, ranges = context.sizes, {reduction.over for reduction in kernel.reductions}
    if schedule.strategy is not Strategy.TILE or len(ranges) != 1 or any(map(is_nested, kernel.reductions)):
        return kernel, schedule
    term = max(reversed(ranges.pop()), key=lambda axis: sizes.hint(capacity(axis)))
    for instruction in filter(context.target.matrix_instructions.__contains__, ON_CPUS):
        dots = {r: dot for r in kernel.reductions if (dot := _dot_by(instruction, r, term, schedule, sizes))}
        if len(dots) < len(kernel.reductions) or not sizes.at_least(capacity(term), _LEAST_TERMS):
            continue
        words = Axis(f"{term.name}_words", term.extent // terms_in_word(instruction))
        if instruction.unit is Unit.TILES:
            if not (axes := matrix_axes(kernel, schedule)) or not fills_tile_registers(*axes[:2], words, sizes):
                continue
        elif instruction.lanes != schedule.lanes or not all(_repays(*pair, sizes) for pair in dots.items()):
            continue
        if not context.choose("instruction", 1, (0, 1)):
            break
        sums = {reduction: _sum(reduction, dot, term, words, sizes) for reduction, dot in dots.items()}
        return kernel.rewritten(sums), schedule.renamed(term, words)
    return kernel, schedule


def _dot_by(
    instruction: MatrixInstruction, reduction: Reduce, term: Axis, schedule: Schedule, sizes: Sizes
) -> _Dot | None:
    factors = factors_along(reduction.body, (), schedule.vector, [term]) if reduction.reducer is SUM else None
    if factors is None or any(reads_data(load.indices[0]) for load in loads_in(factors)):
        return None  # a sparse product packs the rows that it picks
    left, right = factors
    kinds = instruction.left, instruction.right
    if not type_of(kinds[0]).is_float and reduction.dtype is not INT32:  # then the sum must not wrap
        is_of_bytes = all(any(fits_in(factor, kind) for kind in _OTHER_SIGN) for factor in factors)
        if not is_of_bytes or not sizes.at_least(_MOST_BYTES, product(map(capacity, reduction.over))):
            return None
    found = product_by(instruction, left, right)
    if instruction.unit is Unit.TILES:  # so much faster than the vectors that it repays two pieces
        return _Dot(found, kinds) if found else None
    if found:
        return _Dot(found, kinds) if len(found.left + found.right) == 2 else None
    for is_swapped, (own, other) in ((True, kinds[::-1]), (False, kinds)):
        for kind in (own, _OTHER_SIGN[own]) if own in _OTHER_SIGN else ():
            if product_by(replace(instruction, left=kind, right=other), left, right):
                return _Dot(Product(instruction, (left,), (right,)), (kind, other), is_swapped, kind is not own)
    return None


def _repays(reduction: Reduce, dot: _Dot, sizes: Sizes) -> bool:
    """A word saves each row an instruction. One that must be widened cannot be turned round whole."""
    (right,) = dot.product.right
    turned = [x for x in loads_in([right]) if any(x.indices[0].stride(axis) is ONE for axis in reduction.over)]
    is_widened = any(load.dtype.size < type_of(dot.kinds[1]).size for load in turned)
    return not is_widened or sizes.at_least(product(map(capacity, reduction.axes - right.axes)), _TURNING)


def _sum(reduction: Reduce, dot: _Dot, term: Axis, words: Axis, sizes: Sizes) -> Expr:
    instruction = dot.product.instruction
    count, over = terms_in_word(instruction), tuple(words if axis is term else axis for axis in reduction.over)

    def summed(a: Expr, b: Expr) -> Expr:
        return Reduce(SUM, over, MatrixProduct(instruction, (b, a) if dot.is_swapped else (a, b), (), TRUE))

    left, right = (
        [_word(piece, kind, count, term, words, sizes) for piece in pieces]
        for pieces, kind in zip((dot.product.left, dot.product.right), dot.kinds, strict=True)
    )
    if dot.is_flipped:
        total = summed(left[0] ^ _TOP_BITS, right[0]) - summed(_TOP_BITS, right[0])
    else:
        first, *others = (summed(a, b) for a in left for b in right)
        total = sum(others, first)
    total = cast(total, reduction.dtype)
    if term.extent.axes or not sizes.equal(term.extent % count, 0):
        for place in (words.extent * count + n for n in range(count - 1)):
            last = substitute(reduction.body, {term: index(Clamped(term.extent - 1, place))})
            rest = Reduce.build(SUM, (axis for axis in reduction.over if axis is not term), last)
            total += select(NotNegative.build(term.extent - 1 - place), rest, 0)
    return total


def _word(operand: Expr, kind: Operand, count: int, term: Axis, words: Axis, sizes: Sizes) -> Expr:
    """It is read whole if its `count` terms lie together."""
    load = narrowest(operand)
    if isinstance(load, Load) and isinstance(load.source, Buffer) and load.mask is TRUE and load.dtype is type_of(kind):
        start: Index = substitute(load.indices[0], {term: index(words) * count})
        if load.indices[0].stride(term) is ONE and (offset := exact_quotient(start, count, sizes)) is not None:
            return Words.over(load.source).at([offset])
    return packed([substitute(operand, {term: index(words) * count + n}) for n in range(count)], kind)
