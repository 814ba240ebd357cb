"""Borders around a tensor."""

from collections.abc import Sequence

from opwright.ir.expressions import TRUE, Expr, NotNegative
from opwright.ir.index import ONE, ZERO, Index, IndexLike, Shape, index, total
from opwright.ir.primitives import cast, select
from opwright.trace.lowerings.shapes.joins import cat
from opwright.trace.lowerings.shapes.slices import strided_range
from opwright.trace.table import lowers
from opwright.trace.value import Number, Value, scalar


def _require_pairs(x: Value, pad: Sequence[IndexLike]) -> None:
    if len(pad) % 2 or len(pad) > 2 * x.ndim:
        raise RuntimeError(f"Padding length must be even and at most twice the {x.ndim} dimensions, but is {len(pad)}")


@lowers("pad")
def pad(x: Value, pad: Sequence[IndexLike], mode: str = "constant", value: Number | None = None) -> Value:
    _require_pairs(x, pad)
    if mode == "constant":
        return constant_pad(x, pad, 0 if value is None else value)
    if mode not in ("reflect", "replicate", "circular") or x.ndim - len(pad) // 2 not in (1, 2):
        raise NotImplementedError(f"padding mode {mode!r} with {len(pad)} widths is not defined for a {x.ndim}-D input")
    if value is not None and x.context.static(value) != 0:
        raise RuntimeError(f"Padding mode {mode!r} doesn't take in value argument")
    if mode != "circular" and ZERO in x.shape[-len(pad) // 2 - 1 :]:
        raise RuntimeError(f"only the batch may be empty in {mode} padding, but got {x.context.hints(x.shape)}")
    for n in range(len(pad) // 2):
        x = _pad_from_itself(x, x.ndim - 1 - n, index(pad[2 * n]), index(pad[2 * n + 1]), mode)
    return x


@lowers("constant_pad_nd")
def constant_pad(x: Value, pad: Sequence[IndexLike], value: Number = 0) -> Value:
    _require_pairs(x, pad)
    before = {x.ndim - 1 - n: index(width) for n, width in enumerate(pad[0::2])}
    after = {x.ndim - 1 - n: index(width) for n, width in enumerate(pad[1::2])}
    for dim in before:
        cut = total(width for width in (before[dim], after[dim]) if not x.context.at_least(width, 0))
        if not x.context.at_least(x.shape[dim] + cut, 0):
            raise RuntimeError(f"negative padding removes more than all of dimension {dim}")
    shape = x.context.shape(n + before.get(dim, 0) + after.get(dim, 0) for dim, n in enumerate(x.shape))

    def element(i: Shape) -> Expr:
        place = [position - before.get(dim, 0) for dim, position in enumerate(i)]
        inside: Expr = TRUE
        for dim in before:
            inside = inside & NotNegative.build(place[dim]) & NotNegative.build(x.shape[dim] - 1 - place[dim])
        return select(inside, x.at(place, inside), cast(cast(scalar(value, x.dtype), x.dtype), x.dtype.compute))

    return x.new(shape, element)


def _pad_from_itself(x: Value, dim: int, before: Index, after: Index, mode: str) -> Value:
    context, extent = x.context, x.shape[dim]
    grown = [width if context.at_least(width, 0) else ZERO for width in (before, after)]
    if mode != "replicate" and not all(context.at_least(extent - int(mode == "reflect"), width) for width in grown):
        raise RuntimeError(f"{mode} padding of {context.hints(grown)} is too wide for size {context.hint(extent)}")
    if mode == "circular":
        x = strided_range(x, dim, grown[0] - before, extent + before - grown[0] + after - grown[1])
        (before, after), extent = grown, x.shape[dim]
        edges = [strided_range(x, dim, extent - before, before), strided_range(x, dim, 0, after)]
    else:
        step = -1 if mode == "reflect" else 0
        starts = (grown[0], extent - 2) if mode == "reflect" else (ZERO, extent - ONE)
        edges = [strided_range(x, dim, start, width, step) for start, width in zip(starts, grown, strict=True)]
    return strided_range(cat([edges[0], x, edges[1]], dim), dim, grown[0] - before, extent + before + after)
