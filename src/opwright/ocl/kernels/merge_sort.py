"""A stable sort of each row of a matrix, in one launch for short blocks and one for each doubling of their length.

Every element of a merged run finds its own source by bisection, so nothing is scattered and no thread waits for
another. The length of the runs is a run-time value, so a few kernels serve every size.
"""

import torch
from torch import Tensor

from opwright.ocl.arguments.integers import AsSize
from opwright.ocl.compiled import Compiled

_BLOCK = 32
_SELECTIVE = 8  # blocks for each wanted element, from which it pays to throw most of them away first


def sorted_positions(rows: Tensor, descending: bool, count: int) -> Tensor:
    """Where the first `count` elements of each sorted row are. It costs less when they are few. NaN is the largest."""
    height, length = rows.shape
    width = min(length, _BLOCK)
    length = -(-length // width) * width
    blocks = _keys(rows, AsSize(length), descending).view(height, -1, width)
    if blocks.shape[1] >= _SELECTIVE * count:
        return _among_best_blocks(blocks, count)
    keys, positions = _sort_blocks(blocks)
    while width < length:
        merged = width if width >= count else 2 * width  # the rest of a merged run can no longer be wanted
        length = length // (2 * width) * merged + min(length % (2 * width), merged)
        steps = -(-width.bit_length() // 4) * 4
        sizes = map(AsSize, (width, merged, length))
        keys, positions = _merge(keys.view(height, -1), positions.view(height, -1), *sizes, steps)
        width = merged
    return positions.view(height, -1)[:, :count]


def _among_best_blocks(blocks: Tensor, count: int) -> Tensor:
    """The least `count` keys lie in the `count` blocks whose own least keys are least."""
    best = sorted_positions(blocks.amin(2), False, count)
    places, keys = _contents(blocks, best.gather(1, sorted_positions(best, False, count)))  # in order, to stay stable
    return places.view(len(blocks), -1).gather(1, sorted_positions(keys.view(len(blocks), -1), False, count))


@Compiled
def _contents(blocks: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
    width = blocks.shape[2]
    return chosen[..., None] * width + torch.arange(width), blocks[torch.arange(blocks.shape[0])[:, None], chosen]


def ordered_integers(x: Tensor) -> Tensor:
    """Signed integers that compare as `x` should sort."""
    integer = torch.int64 if x.itemsize == 8 or x.dtype is torch.uint32 else torch.int32
    if not x.is_floating_point():
        return x.to(integer) ^ torch.iinfo(integer).min if x.dtype is torch.uint64 else x.to(integer)
    bits, largest = x.to(torch.promote_types(x.dtype, torch.float32)).view(integer), torch.iinfo(integer).max
    return torch.where(x.isnan(), largest, torch.where(bits < 0, -(bits & largest), bits))


@Compiled
def _keys(rows: Tensor, length: int, descending: bool) -> Tensor:
    """Filled up to `length` with the largest key, which a stable sort leaves at the end."""
    keys, place = ordered_integers(rows), torch.arange(length)
    keys = (~keys if descending else keys)[:, place.clamp(max=rows.shape[1] - 1)]
    return torch.where(place < rows.shape[1], keys, torch.iinfo(keys.dtype).max)


@Compiled
def _sort_blocks(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """An element's rank is the number of those in its block that go before it."""
    _, count, width = blocks.shape
    place = torch.arange(width, dtype=torch.int32)
    own, other = blocks[..., :, None], blocks[..., None, :]
    ranks = ((other < own) | ((other == own) & (place < place[:, None]))).sum(-1, dtype=torch.int32)
    sources = torch.where(ranks[..., None, :] == place[:, None], place, 0).sum(-1, dtype=torch.int32).long()
    return blocks.gather(2, sources), sources + torch.arange(count)[:, None] * width


@Compiled
def _merge(keys: Tensor, positions: Tensor, width: int, merged: int, length: int, steps: int) -> tuple[Tensor, Tensor]:
    """The first `merged` elements of each pair of sorted runs of `width`. Both are powers of two."""
    end, place = keys.shape[1], torch.arange(length).expand(keys.shape[0], -1)
    rank = place & (merged - 1)
    left = (place - rank) * (1 if merged > width else 2)
    right = (left + width).clamp(max=end)
    right_end = (right + width).clamp(max=end)

    def key(position: Tensor) -> Tensor:
        return keys.gather(1, position.clamp(0, end - 1))

    # Bisect for how many of the `rank` elements before this one come from the left run.
    low, high = (rank - (right_end - right)).clamp(min=0), torch.minimum(rank, right - left)
    for _ in range(steps):
        middle = (low + high) >> 1
        is_more = (low < high) & (key(left + middle) <= key(right + rank - 1 - middle))
        low, high = torch.where(is_more, middle + 1, low), torch.where(is_more, high, middle)
    a, b = left + low, right + rank - low
    source = torch.where((b >= right_end) | ((a < right) & (key(a) <= key(b))), a, b)
    return keys.gather(1, source), positions.gather(1, source)
