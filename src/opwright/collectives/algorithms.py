"""The collectives on plain tensors, without autograd. Results are contiguous, and new unless the name says not.

NCCL's own collectives know the network's topology, so they are used as they are. On other back ends each is built from
direct messages, which sends the same bytes as a ring, saves gloo's extra copies, and rounds a sum once.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from opwright.collectives.agreement import check_if_asked, describe
from opwright.collectives.buffers import as_bytes, packed, summable, summable_by_nccl
from opwright.collectives.replicas import Replicas
from opwright.collectives.transport import exchange, in_flight, reporting_failure, uses_nccl

# An all-reduce goes in segments of this much per rank. The allocator recycles scratch space that small, whereas
# faulting in a new buffer as large as the tensor takes about as long as sending it.
_MESSAGE_BYTES = 4 << 20


def all_gather(x: Tensor, replicas: Replicas) -> Tensor:
    """(*shape) -> (R, *shape): every rank's `x`."""
    call = _begin("all_gather", x, replicas)
    if uses_nccl(x.device, replicas):
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # its name in PyTorch 2.11
        return _moved_by_nccl(gather, call, x, (replicas.size, *x.shape), replicas)
    return _transpose(call, packed(x).expand(replicas.size, *x.shape), replicas)


def all_to_all(x: Tensor, replicas: Replicas) -> Tensor:
    """(R * n, *shape) -> the same: part i of the result is rank i's part for this rank."""
    call = _begin("all_to_all", x, replicas)
    if uses_nccl(x.device, replicas):
        return _moved_by_nccl(dist.all_to_all_single, call, x, x.shape, replicas)
    result = x.new_empty(x.shape)
    _transpose(call, _parts(x, replicas), replicas, _parts(result, replicas))
    return result


def reduce_scatter(x: Tensor, replicas: Replicas) -> Tensor:
    """(R, *shape) -> (*shape): the sum over ranks of `x[this rank]`."""
    return _reduce_scatter(_begin("reduce_scatter", x, replicas), summable(x), replicas).view(x.dtype)


def _reduce_scatter(call: str, x: Tensor, replicas: Replicas) -> Tensor:
    if uses_nccl(x.device, replicas):
        scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
        terms, result = summable_by_nccl(packed(x)), x.new_empty(x.shape[1:])
        with _summing_into(result, call, replicas) as total:
            scatter(total, terms, group=replicas.group)
        return result
    if replicas.size == 2:
        return _swap(call, x[replicas.peer(1)], replicas).add_(x[replicas.rank])
    return _transpose(call, x, replicas).sum(0, dtype=x.dtype)


def all_reduce(x: Tensor, replicas: Replicas) -> Tensor:
    """(*shape) -> the same: the sum over ranks, with the same bits on each."""
    return all_reduce_in_place(copy(x, replicas), replicas)


def all_reduce_in_place(x: Tensor, replicas: Replicas) -> Tensor:
    """`all_reduce` for a contiguous tensor that may be overwritten."""
    call = _begin("all_reduce", x, replicas)
    if uses_nccl(x.device, replicas):
        with _summing_into(summable(x), call, replicas) as total:
            dist.all_reduce(total, group=replicas.group)
        return x
    for segment in summable(x).view(-1).split(replicas.size * (_MESSAGE_BYTES // x.element_size())):
        if replicas.size == 2:
            segment += _swap(call, segment, replicas)
        elif replicas.size > 2:
            _sum_by_parts(call, segment, replicas)
    return x


def copy(x: Tensor, replicas: Replicas) -> Tensor:
    """(*shape) -> the same, without communication."""
    return x.new_empty(x.shape).copy_(x)


def own_slice(x: Tensor, replicas: Replicas) -> Tensor:
    """(R, *shape) -> (*shape): `x[this rank]`, without communication."""
    return copy(x[replicas.rank], replicas)


def _begin(name: str, x: Tensor, replicas: Replicas) -> str:
    call = f"{name} with {describe(x)}"
    check_if_asked(call, x.device, replicas)
    return call


@contextmanager
def _summing_into(result: Tensor, call: str, replicas: Replicas) -> Iterator[Tensor]:
    total = summable_by_nccl(result)
    with reporting_failure(call, replicas):
        yield total
    if total.dtype.itemsize > result.dtype.itemsize:
        result.view(-1).copy_(total)


def _moved_by_nccl(
    collective: Callable[..., Any], call: str, x: Tensor, shape: tuple[int, ...], replicas: Replicas
) -> Tensor:
    result = x.new_empty(shape)
    with reporting_failure(call, replicas):
        collective(as_bytes(result), as_bytes(packed(x)), group=replicas.group)
    return result


def _others(replicas: Replicas) -> list[int]:
    # Each rank starts with its neighbour, so that they do not all send to rank 0 at once.
    return [replicas.peer(distance) for distance in range(1, replicas.size)]


def _parts(x: Tensor, replicas: Replicas) -> Tensor:
    return x.unflatten(0, (replicas.size, len(x) // replicas.size))


def _transpose(call: str, parts: Tensor, replicas: Replicas, out: Tensor | None = None) -> Tensor:
    """Sends `parts[i]` to rank i, and stacks what each rank sent to this one."""
    out = parts.new_empty(parts.shape) if out is None else out
    peers = _others(replicas)
    with in_flight(call, replicas, [(p, parts[p]) for p in peers], [(p, out[p]) for p in peers]):
        out[replicas.rank] = parts[replicas.rank]
    return out


def _swap(call: str, x: Tensor, replicas: Replicas) -> Tensor:
    """Trades `x` for the other rank's. A sum over two ranks needs no more than this one message each way."""
    theirs = x.new_empty(x.shape)
    exchange(call, replicas, [(replicas.peer(1), x)], [(replicas.peer(1), theirs)])
    return theirs


def _sum_by_parts(call: str, flat: Tensor, replicas: Replicas) -> None:
    """Each rank sums one part of `flat` and hands the total to the rest. The parts differ in length by one at most."""
    parts, peers = flat.tensor_split(replicas.size), _others(replicas)
    own = parts[replicas.rank]
    terms = own.new_empty(replicas.size, len(own))
    with in_flight(call, replicas, [(p, parts[p]) for p in peers], [(p, terms[p]) for p in peers]):
        terms[replicas.rank] = own
    torch.sum(terms, 0, dtype=flat.dtype, out=own)
    exchange(call, replicas, [(p, own) for p in peers], [(p, parts[p]) for p in peers])
