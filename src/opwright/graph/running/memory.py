"""Planned memory. Tensors that are never needed at the same time share a block."""

import heapq
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import torch


@dataclass(eq=False)
class PlannedTensor:
    """Dense memory for one value. It is row-major unless it has `strides`."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    strides: tuple[int, ...] = ()
    is_shared: bool = True
    tensor: torch.Tensor = field(init=False)

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


Lifetimes = dict[PlannedTensor, tuple[int, int]]  # the first and the last step that use each


def lifetimes_of(uses: Iterable[Iterable[PlannedTensor]]) -> Lifetimes:
    lifetimes: Lifetimes = {}
    for step, buffers in enumerate(uses):
        for buffer in buffers:
            lifetimes[buffer] = lifetimes.get(buffer, (step, step))[0], step
    return lifetimes


def allocate(lifetimes: Mapping[PlannedTensor, tuple[int, int]], device: torch.device) -> int:
    """Gives each buffer its tensor, and returns the bytes that they take together."""
    sizes: list[int] = []
    blocks: dict[PlannedTensor, int] = {}
    free: list[int] = []
    busy: list[tuple[int, int]] = []
    for buffer, (first, last) in sorted(lifetimes.items(), key=lambda item: (item[1][0], -item[0].size)):
        while busy and busy[0][0] < first:
            free.append(heapq.heappop(busy)[1])
        # The nearest in size, and of those the latest to be freed, which is still in cache. A small value that lives
        # long must not hold a large block.
        fitting = [block for block in reversed(free) if sizes[block] <= 2 * buffer.size]
        if fitting:
            block = min(fitting, key=lambda block: abs(sizes[block] - buffer.size))
            free.remove(block)
        else:
            block = len(sizes)
            sizes.append(0)
        blocks[buffer], sizes[block] = block, max(sizes[block], buffer.size)
        heapq.heappush(busy, (last, block))
    storages = [torch.empty(size, dtype=torch.uint8, device=device).untyped_storage() for size in sizes]
    for buffer, block in blocks.items():
        strides = buffer.strides or torch.empty(buffer.shape, device="meta").stride()
        empty = torch.empty(0, dtype=buffer.dtype, device=device)
        buffer.tensor = empty.set_(storages[block], 0, buffer.shape, strides)
    return sum(sizes)
