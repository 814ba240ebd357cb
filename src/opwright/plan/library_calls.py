"""Which products and convolutions are left to PyTorch's libraries."""

from functools import partial

from opwright.ir.convolutions import Convolution, Side, expanded
from opwright.ir.definitions import Load
from opwright.ir.dtypes import FLOAT32
from opwright.ir.expressions import TRUE, Expr, operands_of
from opwright.ir.index import ONE, ZERO, Axis, Index, never_negative, product, substitute, volume
from opwright.ir.kernel.nodes import Buffer, Kernel
from opwright.ir.kernel.steps import Gemm, Strided
from opwright.ir.primitives import CAST, mul
from opwright.ir.reductions import SUM, Reduce, Reducer
from opwright.ir.sizes import Sizes
from opwright.plan.draft import Draft
from opwright.target import Library, Target

_LEAST_SIDE = 32
_LEAST_WORK = 1 << 24
_WIDE_WINDOW = 32  # taps
_LONG_ROW = 12
_MANY_PAIRS = 64 * 64  # of a channel and a filter, which make its copies negligible


def expand_convolutions(draft: Draft) -> None:
    """Those that no library takes become plain sums."""
    draft.program = expanded(draft.program, partial(calls_convolution, sizes=draft.sizes, target=draft.target))


def calls_convolution(convolution: Convolution, sizes: Sizes, target: Target) -> bool:
    """oneDNN copies its tensors into blocks of channels and back. It wins where dense arithmetic repays that.

    cuDNN takes every dense one that is not a plain product.
    """
    window, (image, _, response) = convolution.window, convolution.sides
    if target.libraries.isdisjoint([Library.CONVOLUTIONS, Library.CUDNN]) or convolution.dtype is not FLOAT32:
        return False
    settings = zip(image.shape[2:], response.shape[2:], *window.fields[:4], strict=True)
    spare = [n + width * 2 - (count - 1) * step - (taps - 1) * gap - 1 for n, count, taps, step, width, gap in settings]
    if not all(sizes.at_least(step - 1, left) for step, left in zip(window.stride, spare, strict=True)):
        return False  # PyTorch would take more windows than there are responses
    lanes, taps = target.vector_bytes // 4, product(window.taps)
    fills_blocks = sizes.at_least(window.channels, lanes)
    if taps is ONE:
        return False  # a plain product
    if Library.CUDNN in target.libraries:
        return window.groups is ONE
    if window.groups is not ONE and not (
        fills_blocks and sizes.equal(window.filters % lanes + window.channels % lanes, 0)
    ):
        return False
    if convolution.side == Side.IMAGE:  # a few channels waste its lanes, while our phases and wide windows fill ours
        is_compact = len(window.taps) == 1 or (len(window.taps) == 2 and set(window.dilation) == {ONE})
        is_narrow = set(window.stride) == {ONE} and (sizes.at_least(_WIDE_WINDOW, taps) or not is_compact)
        return fills_blocks or is_narrow or not sizes.at_least(response.shape[-1], _LONG_ROW)
    if convolution.side == Side.WEIGHT:  # our tile needs pairs of vectors of channels, and long rows of pixels to sum
        is_wide = sizes.at_least(window.channels * window.filters, _MANY_PAIRS)
        fills_tile = sizes.equal(window.channels % (2 * lanes), 0)
        return not fills_tile or is_wide or not sizes.at_least(response.shape[-1], _LONG_ROW)
    return True


def factors_of(reducer: Reducer | None, over: tuple[Axis, ...], term: Expr, sizes: Sizes) -> tuple[Load, Load] | None:
    """The two loads, if this is a large sum of their products."""
    factors = [
        operands_of(f, CAST)[0] if operands_of(f, CAST) and operands_of(f, CAST)[0].dtype.compute is f.dtype else f
        for f in (operands_of(term, mul) if reducer is SUM and term.dtype.is_float else ())
    ]
    loads = [factor for factor in factors if isinstance(factor, Load) and factor.mask is TRUE]
    if len(loads) != 2 or not all(set(over) <= load.axes for load in loads):
        return None
    a, b = loads
    if not all(_is_plain(position) for load in loads for position in load.indices):
        return None
    sides = [volume(a.axes - b.axes), volume(b.axes - a.axes), volume(over)]
    is_large = all(sizes.at_least(side, _LEAST_SIDE) for side in sides) and sizes.at_least(
        volume(term.axes), _LEAST_WORK
    )
    return (a, b) if is_large else None


def _is_plain(position: Index) -> bool:
    """Not read from data, and not a sliding window."""
    strides = [position.stride(axis) for axis in position.axes]
    return None not in strides and len(set(strides)) == len(strides)


def as_gemm(kernel: Kernel, sizes: Sizes) -> Gemm | None:
    """If the whole of a normalised kernel is one."""
    write, total = kernel.writes[0], kernel.writes[0].value
    if len(kernel.writes) > 1 or write.reducer or not isinstance(total, Reduce):
        return None
    if (factors := factors_of(total.reducer, total.over, total.body, sizes)) is None:
        return None
    a, b = factors
    groups = [(a.axes & b.axes).difference(total.over), a.axes - b.axes, b.axes - a.axes, frozenset(total.over)]
    if any(len(group) > 1 for group in groups) or set(write.loops) != total.axes:
        return None
    batch, rows, columns, terms = (next(iter(group), Axis("none", ONE)) for group in groups)
    left = _matrices(a.source, a.indices[0], (batch, rows, terms))
    right = _matrices(b.source, b.indices[0], (batch, terms, columns))
    result = _matrices(write.buffer, write.offset, (batch, rows, columns))
    return Gemm((left, right), (result,)) if left and right and result else None


def _matrices(buffer: object, offset: Index, axes: tuple[Axis, ...]) -> Strided | None:
    assert isinstance(buffer, Buffer)
    strides, start = [offset.stride(axis) for axis in axes], substitute(offset, dict.fromkeys(axes, ZERO))
    if not all(stride is not None and never_negative(stride) for stride in (*strides, start)):
        return None
    return Strided(
        buffer.slot,
        buffer.dtype,
        tuple(axis.extent for axis in axes),
        tuple(stride or ZERO for stride in strides),
        start,
    )
