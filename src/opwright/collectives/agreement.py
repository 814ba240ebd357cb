"""Comparing a call across ranks before its tensors are sent."""

import zlib
from collections import Counter
from collections.abc import Sequence

import torch
import torch.distributed as dist

from opwright import config
from opwright.collectives.replicas import Replicas
from opwright.collectives.torch_internals import assert_on_device
from opwright.collectives.transport import CollectiveError, direct_backend, exchange, reporting_failure, uses_nccl


def describe(x: torch.Tensor) -> str:
    return f"shape {tuple(x.shape)} and dtype {x.dtype}"


def gather_text(text: str, device: torch.device, replicas: Replicas) -> list[str]:
    """Every rank's `text`, in rank order, sent by the back end that would send a tensor on `device`."""
    if replicas.size == 1:
        return [text]
    if direct_backend(device, replicas) is None:
        device = torch.device("cpu")

    def gather(own: torch.Tensor, lengths: Sequence[int]) -> list[torch.Tensor]:
        parts = [own if rank == replicas.rank else own.new_empty(length) for rank, length in enumerate(lengths)]
        peers = [replicas.peer(distance) for distance in range(1, replicas.size)]
        exchange("Comparing calls", replicas, [(p, own) for p in peers], [(p, parts[p]) for p in peers])
        return parts

    encoded = torch.tensor(list(text.encode()), dtype=torch.uint8, device=device)
    lengths = gather(torch.tensor([len(encoded)], device=device), [1] * replicas.size)
    return [bytes(part.tolist()).decode() for part in gather(encoded, [int(length) for length in lengths])]


def require_same(calls: Sequence[str]) -> None:
    """Given each rank's description of its call, raises an error that names the ranks outside the majority."""
    usual, count = Counter(calls).most_common(1)[0]
    if count == len(calls):
        return
    odd = "; ".join(f"rank {rank} called {call}" for rank, call in enumerate(calls) if call != usual)
    others = f"rank {calls.index(usual)}" if count == 1 else f"the other {count}"
    raise CollectiveError(
        f"The ranks disagree: {odd}, but {others} called {usual}. "
        "Every rank of the group must make matching calls in the same order."
    )


def check_if_asked(call: str, device: torch.device, replicas: Replicas) -> None:
    """Under OPWRIGHT_CHECK_COLLECTIVES=1, raises on every rank unless all give the same `call`.

    With the variable unset, NCCL's calls are still compared, in a way that does not wait for the GPU.
    """
    if asked := config.checks_collectives():
        require_same(gather_text(call, device, replicas))
    elif asked is None and uses_nccl(device, replicas):
        _assert_same(call, device, replicas)


def _assert_same(call: str, device: torch.device, replicas: Replicas) -> None:
    """NCCL matches messages by their order alone, and hangs or gives wrong values if their sizes differ.

    So a checksum, which has one size, goes first. The call's own messages are queued behind the assertion.
    """
    checksum = zlib.crc32(call.encode())
    total = torch.full((1,), checksum, dtype=torch.int64, device=device)
    with reporting_failure(call, replicas):
        dist.all_reduce(total, group=replicas.group)
        assert_on_device(
            total == checksum * replicas.size,
            "The ranks disagree about a collective. Set OPWRIGHT_CHECK_COLLECTIVES=1 on all of them to see how.",
        )
