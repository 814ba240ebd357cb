"""Moving tensors between ranks: the choice of back end, staging through the host, and failures."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import torch
import torch.distributed as dist

from opwright.collectives.buffers import as_bytes, packed
from opwright.collectives.replicas import Replicas
from opwright.errors import OpwrightError

Message = tuple[int, torch.Tensor]  # The other end's rank within the group, and the tensor to send or to fill.


class CollectiveError(OpwrightError, RuntimeError):
    """The ranks disagree about a call, or one of them died or never made it."""


def direct_backend(device: torch.device, replicas: Replicas) -> str | None:
    """The group's back end that can send from `device`'s memory, or None if tensors must go through the host."""
    backends = dict(entry.split(":") for entry in dist.get_backend_config(replicas.group).split(","))
    backend = backends.get(device.type)
    # Gloo is registered for CUDA too, but its send and receive read host memory only.
    if backend is not None and (backend != "gloo" or device.type == "cpu"):
        return backend
    if "cpu" not in backends:
        raise ValueError(
            f"The process group can carry neither {device.type} tensors nor copies of them on the host. Move the "
            f"tensor to {' or '.join(backends)}, or create the group with backend='cpu:gloo,cuda:nccl'."
        )
    return None


def uses_nccl(device: torch.device, replicas: Replicas) -> bool:
    return replicas.size > 1 and direct_backend(device, replicas) == "nccl"


@contextmanager
def reporting_failure(call: str, replicas: Replicas) -> Iterator[None]:
    """Turns a back end's report of a timeout or a closed socket into an error that says what to look for."""
    try:
        yield
    except RuntimeError as error:
        raise CollectiveError(
            f"{call} failed on rank {replicas.rank} of {replicas.size}: another rank died, never made this call, or "
            "made it with another shape or dtype. Look for an earlier error on the other ranks, or set "
            f"OPWRIGHT_CHECK_COLLECTIVES=1 on all of them to compare their calls. The back end said: {error}"
        ) from error


@contextmanager
def in_flight(call: str, replicas: Replicas, sends: Sequence[Message], receives: Sequence[Message]) -> Iterator[None]:
    """Starts the messages, runs the body while they travel, and waits for them.

    Both ends must give the same `call`. The tensors in `receives` must be contiguous.
    """
    if not sends and not receives:
        yield
        return
    device = (sends or receives)[0][1].device
    backend = direct_backend(device, replicas)
    staged, is_nccl = backend is None, backend == "nccl"
    outgoing = [(peer, packed(x.cpu() if staged else x)) for peer, x in sends]
    incoming = [(peer, torch.empty_like(x, device="cpu") if staged else x) for peer, x in receives]

    def operation(direction: Callable[..., Any], peer: int, x: torch.Tensor) -> dist.P2POp:
        # Gloo accepts a message that is too short, and aborts the process on one that is too long. With the shape
        # and dtype in the tag, such a message is never matched, and the call times out instead. NCCL ignores tags,
        # and has a guard of its own in `agreement.py`.
        tag = zlib.crc32(f"{call} {x.shape} {x.dtype}".encode()) >> 1
        return dist.P2POp(direction, as_bytes(x) if is_nccl else x, group=replicas.group, tag=tag, group_peer=peer)

    operations = [operation(dist.irecv, *message) for message in incoming]
    operations += [operation(dist.isend, *message) for message in outgoing]
    # PyTorch starts a batch of NCCL's on the current device, and hangs if that is not the tensors'.
    with reporting_failure(call, replicas), torch.cuda.device(device) if is_nccl else nullcontext():
        requests = dist.batch_isend_irecv(operations)

    def wait() -> None:
        with reporting_failure(call, replicas):
            for request in requests:
                request.wait()

    try:
        yield
    except Exception:
        # Abandoned messages would be matched with a later call's, so see them through before reporting the error.
        with suppress(CollectiveError):
            wait()
        raise
    wait()
    if staged:
        for (_, destination), (_, arrived) in zip(receives, incoming, strict=True):
            destination.copy_(arrived)


def exchange(call: str, replicas: Replicas, sends: Sequence[Message], receives: Sequence[Message]) -> None:
    """Sends and receives the messages, and returns when all have arrived."""
    with in_flight(call, replicas, sends, receives):
        pass
