"""The inputs that share memory with one that a call writes, and so see the write.

One tensor that is given twice has a trace of its own, in which it is one tensor. Any other overlap is left to PyTorch.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch

from opwright.ops.overlap import may_overlap_in_storage, overlapping_pairs, reach
from opwright.ops.tensor_kinds import NoBackEnd, is_plain
from opwright.torch_internals import private, storage_key

_ADDRESS = torch.Tensor.data_ptr


def twins_of(inputs: Sequence[torch.Tensor | None], written: Collection[int]) -> dict[int, int]:
    """From the slot of each input that is given again, and written, to its first slot."""
    partners: dict[int, list[int]] = defaultdict(list)
    for slot, other in _overlaps(inputs, written):
        if not _is_same(inputs[slot], inputs[other]):
            raise NoBackEnd("a tensor that overlaps one that is updated")
        partners[slot].append(other)
        partners[other].append(slot)
    return {slot: min(others) for slot, others in partners.items() if min(others) < slot}


def sharing_check(inputs: Sequence[torch.Tensor], written: Collection[int]) -> Callable[..., bool]:
    """A fast test that tensors, which are laid out as these are, have memory and share it as these do."""
    written, reaches, twins = frozenset(written), list(map(reach, inputs)), twins_of(inputs, written)
    passed: list[int] = []

    def holds(*tensors: torch.Tensor) -> bool:
        nonlocal passed
        if (addresses := list(map(_ADDRESS, tensors))) == passed:
            return True
        if 0 in itertools.compress(addresses, reaches):
            return False
        if twins:
            try:
                return twins_of(tensors, written) == twins
            except NoBackEnd:
                return False
        end = 0
        for slot in sorted(range(len(addresses)), key=addresses.__getitem__):
            if addresses[slot] < end:
                if any(overlapping_pairs(tensors, written, reaches)):
                    return False
                break
            end = addresses[slot] + reaches[slot]
        passed = addresses
        return True

    return holds


def may_share_version(tensors: Sequence[torch.Tensor], written: Collection[int]) -> set[int]:
    """The slots whose version may go up with a written one's, and those themselves."""
    keys = [storage_key(_innermost(tensor)) for tensor in tensors]
    changed = {keys[slot] for slot in written}
    return {slot for slot, key in enumerate(keys) if key in changed}


def _overlaps(inputs: Sequence[torch.Tensor | None], written: Collection[int]) -> Iterator[tuple[int, int]]:
    tensors = {slot: _innermost(tensor) for slot, tensor in enumerate(inputs) if tensor is not None}
    if all(map(is_plain, tensors.values())):
        slots, written = [slot for slot, tensor in tensors.items() if tensor.data_ptr()], set(written)
        among = {n for n, slot in enumerate(slots) if slot in written}
        yield from ((slots[a], slots[b]) for a, b in overlapping_pairs([tensors[slot] for slot in slots], among))
        return
    by_storage: dict[int, list[int]] = defaultdict(list)
    for slot, tensor in tensors.items():
        by_storage[storage_key(tensor)].append(slot)
    for a, b in (pair for slots in by_storage.values() for pair in itertools.combinations(slots, 2)):
        if (a in written or b in written) and may_overlap_in_storage(tensors[a], tensors[b]):
            yield a, b


def _innermost(tensor: torch.Tensor) -> torch.Tensor:
    while private("is_transformed")(tensor):
        tensor = private("unwrap")(tensor)
    return tensor


def _is_same(a: Any, b: Any) -> bool:
    """Two objects on the same elements are one tensor, unless autograd can tell them apart."""
    if a is b:
        return True
    if not all(
        is_plain(t) and t is _innermost(t) and not (t.requires_grad and torch.is_grad_enabled()) for t in (a, b)
    ):
        return False
    return len({(t.data_ptr(), t.dtype, t.shape, t.stride(), t.is_neg(), t.is_conj()) for t in (a, b)}) == 1
