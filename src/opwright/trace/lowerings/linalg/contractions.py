"""Matrix products and their relatives. All are a sum of products, which the Tile strategy makes fast."""

import functools
import itertools
import string
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from opwright.ir.definitions import define_reduction
from opwright.ir.dtypes import INT8, INT32, INT64, UINT8
from opwright.ir.expressions import Expr
from opwright.ir.index import ONE, ZERO, Index, Shape, product
from opwright.ir.primitives import eq
from opwright.ir.reductions import SUM
from opwright.trace.lowerings.elementwise.casts import convert
from opwright.trace.lowerings.reductions.aggregates import reduce
from opwright.trace.lowerings.shapes.joins import stack
from opwright.trace.lowerings.shapes.slices import unbind
from opwright.trace.lowerings.shapes.views import expand, transpose, unsqueeze
from opwright.trace.table import Aliasing, Autocast, lowers
from opwright.trace.value import Number, Value, broadcast_shape, listed, normalise_dim, promote, scalar

LOW = {"autocast": Autocast.LOW, "kinds": "iuf"}
Labelled = tuple[Value, Sequence[Any]]  # a tensor, and a label for each of its dimensions


def contract(operands: Sequence[Labelled], result: Sequence[Any]) -> Value:
    """The product of the operands, summed over the labels that `result` lacks. Extents of 1 broadcast."""
    first = operands[0][0]
    if any(value.dtype is not first.dtype for value, _ in operands):
        raise RuntimeError(f"expected operands of one dtype, but got {[value.dtype for value, _ in operands]}")
    extents: dict[Any, Index] = {}
    for value, labels in operands:
        for label, extent in zip(labels, value.shape, strict=True):
            extents[label] = broadcast_shape(first.context, [(extents.get(label, ONE),), (extent,)])[0]
    summed = [label for label in extents if label not in result]

    def term(free: Shape, bound: Shape) -> Expr:
        places = dict(zip([*result, *summed], (*free, *bound), strict=True))
        factors = [
            v.at(ZERO if n is ONE else places[k] for k, n in zip(ls, v.shape, strict=True)) for v, ls in operands
        ]
        return factors[0] * factors[1] if len(factors) > 1 else factors[0]

    shape, over = (tuple(first.context.canonical(extents[label]) for label in labels) for labels in (result, summed))
    return Value(first.context, define_reduction(SUM, shape, over, term), first.dtype)


@lowers("einsum", autocast=Autocast.LOW, aliasing=Aliasing.EACH)
def einsum(equation: str, *tensors: Any, path: Any = None) -> Value:
    values: list[Value] = listed(tensors)
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(values):
        raise RuntimeError(f"einsum(): the equation has {len(terms)} operands, but {len(values)} were given")
    operands = [(value, _labels(term, value.ndim)) for term, value in zip(terms, values, strict=True)]
    seen = [label for _, labels in operands for label in labels]
    batch = sorted({label for label in seen if isinstance(label, int)})
    if arrow:
        result = _labels(right, len(right.replace("...", "")) + len(batch) * ("..." in right))
    else:
        result = [*batch, *sorted(label for label in seen if isinstance(label, str) and seen.count(label) == 1)]
    if len(set(result)) < len(result) or not set(result) <= set(seen):
        raise RuntimeError(f"einsum(): each output subscript of {equation!r} must appear once there, and in an input")
    if not _has_inner_product(operands, result):
        common = promote(values[0].context, values)
        summed = set(seen) if len(values) == 1 else set().union(*map(_long_labels, operands))
        common = INT64 if not common.is_float and summed - set(result) else common  # a plain sum widens integers
        operands = [(convert(value, common), labels) for value, labels in operands]
    if len(operands) > 1:
        operands = [_with_own_labels_summed(place, operands, result) for place in range(len(operands))]
    while len(operands) > 2:
        first, second = min(itertools.combinations(range(len(operands)), 2), key=partial(_work_of_pair, operands))
        operands = [operands[first], operands[second], *(x for n, x in enumerate(operands) if n not in (first, second))]
        needed = set(result).union(*(labels for _, labels in operands[2:]))
        kept = [label for label in dict.fromkeys(operands[0][1] + operands[1][1]) if label in needed]
        operands[:2] = [(contract(operands[:2], kept), kept)]
    return contract(operands, result)


def _work_of_pair(operands: Sequence[Labelled], pair: tuple[int, int]) -> int:
    """In this call. Any order is right, so it leaves no guard."""
    chosen = [operands[place] for place in pair]
    extents = {
        label: extent
        for x, labels in chosen
        for label, extent in zip(labels, x.shape, strict=True)
        if extent is not ONE
    }
    return chosen[0][0].context.hint(product(extents.values()))


def _long_labels(operand: Labelled) -> set[Any]:
    value, labels = operand
    return {label for label, extent in zip(labels, value.shape, strict=True) if extent is not ONE}


def _with_own_labels_summed(place: int, operands: Sequence[Labelled], result: Sequence[Any]) -> tuple[Value, list[Any]]:
    """A sum that no other operand varies along is taken first, which saves a whole loop."""
    value, labels = operands[place]
    others = (_long_labels(operand) for n, operand in enumerate(operands) if n != place)
    own = _long_labels(operands[place]).difference(result, *others)
    kept = [label for label in dict.fromkeys(labels) if label not in own]
    return (contract([operands[place]], kept), kept) if own else (value, list(labels))


def _has_inner_product(operands: Sequence[Labelled], result: Sequence[Any]) -> bool:
    """Without one PyTorch only multiplies, which promotes mixed types."""
    long = list(map(_long_labels, operands))
    return any(sum(label in labels for labels in long) > 1 for label in set().union(*long) - set(result))


def _labels(term: str, ndim: int) -> list[Any]:
    """The dimensions under an ellipsis are labelled by their distance from its end."""
    before, ellipsis, after = term.partition("...")
    hidden = ndim - len(before) - len(after)
    if hidden < 0 or (hidden and not ellipsis) or not set(before + after) <= set(string.ascii_letters):
        raise RuntimeError(f"einsum(): the subscripts {term!r} do not fit an operand of {ndim} dimensions")
    return [*before, *range(-hidden, 0), *after]


@lowers("matmul linalg_matmul", **LOW)
def matmul(x: Value, other: Value) -> Value:
    context = x.context
    if not x.ndim or not other.ndim or not context.same(x.shape[-1], other.shape[-min(2, other.ndim)]):
        raise RuntimeError(f"shapes {context.hints(x.shape)} and {context.hints(other.shape)} cannot be multiplied")
    rows, columns = ["i"] * (x.ndim > 1), ["j"] * (other.ndim > 1)
    left, right = [*range(2 - x.ndim, 0), *rows, "k"], [*range(2 - other.ndim, 0), "k", *columns]
    return contract([(x, left), (other, right)], [*range(2 - max(x.ndim, other.ndim), 0), *rows, *columns])


def _of_ranks(name: str, *ranks: int) -> Callable[[Value, Value], Value]:
    def product(x: Value, other: Value) -> Value:
        if (x.ndim, other.ndim) != ranks or not x.context.same_shape(x.shape[:-2], other.shape[:-2]):
            raise RuntimeError(f"{name}: expected tensors of {ranks[0]} and {ranks[1]} dimensions with equal batches")
        return matmul(x, other)

    return product


_mm, _bmm, _mv, _dot = _of_ranks("mm", 2, 2), _of_ranks("bmm", 3, 3), _of_ranks("mv", 2, 1), _of_ranks("dot", 1, 1)
lowers("mm", **LOW)(lambda x, mat2: _mm(x, mat2))
lowers("bmm", **LOW)(lambda x, mat2: _bmm(x, mat2))
lowers("mv", kinds="iuf")(lambda x, vec: _mv(x, vec))
lowers("dot", kinds="iuf")(lambda x, tensor: _dot(x, tensor))
lowers("vdot", kinds="iuf")(_dot)
lowers("linalg_vecdot", **LOW)(lambda x, y, *, dim=-1: reduce(SUM, x * y, dim, False))
lowers("linalg_multi_dot", **LOW)(lambda tensors: functools.reduce(matmul, tensors))


@lowers("_int_mm")
def int_mm(x: Value, mat2: Value) -> Value:
    if x.dtype not in (INT8, UINT8) or mat2.dtype is not INT8:
        raise RuntimeError(f"_int_mm: expected int8 or uint8 times int8, but got {x.dtype} and {mat2.dtype}")
    return _mm(convert(x, INT32), convert(mat2, INT32))


@lowers("outer ger")
def outer(x: Value, vec2: Value) -> Value:
    if x.ndim != 1 or vec2.ndim != 1:
        raise RuntimeError(f"outer: expected 1-D tensors, but got {x.ndim}-D and {vec2.ndim}-D")
    return unsqueeze(x, 1) * vec2


def _added(x: Value, product: Value, beta: Number = 1, alpha: Number = 1) -> Value:
    """With a `beta` of zero, NaNs in `x` are ignored."""
    if x.dtype is not product.dtype:
        raise RuntimeError(f"expected operands of one dtype, but got {x.dtype} and {product.dtype}")
    scale, weight = scalar(alpha, x.dtype), scalar(beta, x.dtype)
    bias, is_ignored = expand(x, product.shape), x.context.holds(eq(weight, 0))
    return product.new(
        product.shape, lambda i: product.at(i) * scale if is_ignored else product.at(i) * scale + bias.at(i) * weight
    )


lowers("addmm", **LOW)(lambda x, mat1, mat2, **scales: _added(x, _mm(mat1, mat2), **scales))
lowers("baddbmm", **LOW)(lambda x, batch1, batch2, **scales: _added(x, _bmm(batch1, batch2), **scales))
lowers("addbmm", **LOW)(
    lambda x, batch1, batch2, **scales: _added(x, reduce(SUM, _bmm(batch1, batch2), 0, False), **scales)
)
lowers("addmv", kinds="iuf")(lambda x, mat, vec, **scales: _added(x, _mv(mat, vec), **scales))
lowers("addr")(lambda x, vec1, vec2, **scales: _added(x, outer(vec1, vec2), **scales))


@lowers("linear", **LOW)
def linear(x: Value, weight: Value, bias: Value | None = None) -> Value:
    if weight.ndim > 2:
        raise RuntimeError(f"linear: expected a weight of 1 or 2 dimensions, but got {weight.ndim}")
    result = matmul(x, transpose(weight, 0, -1))
    if bias is not None and bias.dtype is not x.dtype:
        raise RuntimeError(f"linear: the bias is {bias.dtype}, but the input is {x.dtype}")
    return result if bias is None else result + expand(bias, result.shape)


@lowers("bilinear", kinds="iuf")
def bilinear(x: Value, input2: Value, weight: Value, bias: Value | None = None) -> Value:
    result = einsum("...i,oij,...j->...o", x, weight, input2)
    return result if bias is None else result + bias


@lowers("tensordot", **LOW)
def tensordot(x: Value, other: Value, dims_self: Sequence[int], dims_other: Sequence[int]) -> Value:
    pairs = zip(dims_self, dims_other, strict=True)
    paired = {normalise_dim(theirs, other.ndim): normalise_dim(ours, x.ndim) for ours, theirs in pairs}
    left, right = list(range(x.ndim)), [paired.get(dim, x.ndim + dim) for dim in range(other.ndim)]
    return contract([(x, left), (other, right)], [label for label in left + right if label not in paired.values()])


lowers("inner")(lambda x, other: tensordot(x, other, [-1], [-1]) if x.ndim and other.ndim else x * other)


@lowers("cross", kinds="iuf")
def cross(x: Value, other: Value, dim: int | None = None) -> Value:
    if x.ndim != other.ndim or x.dtype is not other.dtype:
        raise RuntimeError("cross: the inputs must have the same dtype and number of dimensions")
    dim = next((d for d, extent in enumerate(x.shape) if x.context.equal(extent, 3)), -1) if dim is None else dim
    a, b = unbind(x, dim), unbind(other, dim)
    if len(a) != 3 or len(b) != 3:
        raise RuntimeError(f"cross: dimension {dim} must have length 3, but has {len(a)} and {len(b)}")
    return stack([a[n - 2] * b[n - 1] - a[n - 1] * b[n - 2] for n in range(3)], dim)


lowers("linalg_cross", kinds="iuf")(lambda x, other, *, dim=-1: cross(x, other, dim))
