"""The three products behind `rowcolrow_sharded_matmul` and its gradients, without autograd.

On each rank x is (m, K), y is (K, n) and z is (m, R n). With Y for all ranks' y side by side:

    z = x Y          x = z Y^T          y = this rank's columns of the sum over ranks of x^T z

Y moves in pieces, each one chunk of rows of one rank's y, and a piece travels while the one before it is multiplied.
A rank therefore holds two pieces of other ranks' shards at most, however many ranks there are.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from opwright.collectives.agreement import check_if_asked
from opwright.collectives.buffers import accumulator_dtype, packed
from opwright.collectives.replicas import Replicas
from opwright.collectives.transport import in_flight


def z_from(x: Tensor, y: Tensor, num_chunks: int, replicas: Replicas) -> Tensor:
    call = _begin("rowcolrow_sharded_matmul", y, num_chunks, replicas)
    z = x.new_empty((x.shape[0], replicas.size * y.shape[1]), dtype=_sum_dtype(x, num_chunks))

    def multiply(piece: Tensor, rows: slice, owner: int) -> None:
        _add_product(z[:, _part(owner, y.shape[1])], x[:, rows], piece, first=rows.start == 0)

    _for_each_piece(call, y, num_chunks, replicas, multiply)
    return z.to(x.dtype)


def x_from(y: Tensor, z: Tensor, num_chunks: int, replicas: Replicas) -> Tensor:
    call = _begin("rowcolrow_sharded_matmul's gradient for X", y, num_chunks, replicas)
    x = z.new_empty((z.shape[0], y.shape[0]), dtype=_sum_dtype(z, replicas.size))

    def multiply(piece: Tensor, rows: slice, owner: int) -> None:
        _add_product(x[:, rows], z[:, _part(owner, y.shape[1])], piece.T, first=owner == replicas.rank)

    _for_each_piece(call, y, num_chunks, replicas, multiply)
    return x.to(z.dtype)


def y_from(x: Tensor, z: Tensor, num_chunks: int, replicas: Replicas) -> Tensor:
    y = x.new_empty((x.shape[1], z.shape[1] // replicas.size))
    call = _begin("rowcolrow_sharded_matmul's gradient for Y", y, num_chunks, replicas)
    height, width = y.shape[0] // num_chunks, y.shape[1]
    outgoing, incoming = y.new_empty(height, width), y.new_empty(height, width)
    # With two ranks there is one message each way, and so no term to prepare meanwhile and no running sum.
    following, others = outgoing, incoming
    if replicas.size > 2:
        following, others = y.new_empty(height, width), y.new_empty(height, width, dtype=accumulator_dtype(y.dtype))

    def term(rows: slice, distance: int, out: Tensor) -> None:
        torch.mm(x[:, rows].T, z[:, _part(replicas.peer(distance), width)], out=out)

    for chunk in range(num_chunks):
        rows = _part(chunk, height)
        term(rows, 1, outgoing)
        # Each term goes straight to its owner while the next is computed. This rank's own term comes last.
        for distance in range(1, replicas.size):
            sends, receives = [(replicas.peer(distance), outgoing)], [(replicas.peer(-distance), incoming)]
            with in_flight(call, replicas, sends, receives):
                term(rows, distance + 1, y[rows] if distance == replicas.size - 1 else following)
            outgoing, following = following, outgoing
            if distance == 1:
                others.copy_(incoming)
            else:
                others.add_(incoming)
        y[rows].add_(others)
    return y


def _begin(name: str, y: Tensor, num_chunks: int, replicas: Replicas) -> str:
    call = f"{name} with num_chunks={num_chunks} and a Y of shape {tuple(y.shape)} and dtype {y.dtype}"
    check_if_asked(call, y.device, replicas)
    return call


def _for_each_piece(
    call: str, y: Tensor, num_chunks: int, replicas: Replicas, use: Callable[[Tensor, slice, int], None]
) -> None:
    """Calls `use(piece, rows, owner)` on every piece of Y: chunk by chunk, and this rank's own piece first."""
    height = y.shape[0] // num_chunks
    buffers = [y.new_empty((height, y.shape[1])) for _ in range(min(2, replicas.size - 1))]
    for chunk in range(num_chunks):
        rows = _part(chunk, height)
        piece = own = packed(y[rows])
        for distance in range(1, replicas.size):
            incoming = buffers[distance % len(buffers)]
            with in_flight(call, replicas, [(replicas.peer(-distance), own)], [(replicas.peer(distance), incoming)]):
                use(piece, rows, replicas.peer(distance - 1))
            piece = incoming
        use(piece, rows, replicas.peer(-1))


def _part(index: int, size: int) -> slice:
    return slice(index * size, (index + 1) * size)


def _sum_dtype(x: Tensor, terms: int) -> torch.dtype:
    # The sum of two terms is rounded once in any case.
    return accumulator_dtype(x.dtype) if terms > 2 else x.dtype


def _add_product(total: Tensor, a: Tensor, b: Tensor, *, first: bool) -> None:
    """Adds `a @ b` to `total`, which holds no values yet if this is the `first` term."""
    if total.dtype == a.dtype:
        total.addmm_(a, b, beta=0 if first else 1)
        return
    product = torch.mm(a, b, out=a.new_empty(total.shape))
    if first:
        total.copy_(product)
    else:
        total.add_(product)
