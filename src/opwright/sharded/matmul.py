"""Products X @ Y, named for how X, Y and the result are laid out: split by rows, by columns, or replicated.

R is `replication_factor`, which must equal the size of `group`. For gradients, the loss is the sum over the ranks of
what they compute from a split result, and counts once for a replicated one.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from opwright.collectives.arguments import require_summable
from opwright.collectives.replicas import Replicas, expect_replicas
from opwright.sharded.product_autograd import colrowrep, repcolcol, rowcolrow


def rowcolrow_sharded_matmul(
    X: Tensor, Y: Tensor, replication_factor: int, num_chunks: int = 1, group: ProcessGroup | None = None
) -> Tensor:
    """This rank's rows of X, (..., K), and columns of Y, (K, N / R), give its rows of the product, (..., N).

    Y travels in `num_chunks` slices of K, one rank's at a time, while the slice before is multiplied. A rank holds at
    most two slices from other ranks, in backward too. Ranks may have different numbers of rows.
    """
    _require_matrices(X, Y)
    replicas = expect_replicas(replication_factor, group)
    if not isinstance(num_chunks, int) or isinstance(num_chunks, bool):
        raise TypeError(f"num_chunks must be an int, not {type(num_chunks).__name__}. Pass a group as `group=`.")
    if num_chunks < 1 or Y.shape[0] % num_chunks != 0:
        raise ValueError(
            f"num_chunks is {num_chunks}, which does not divide the {Y.shape[0]} rows of Y into equal chunks. "
            f"Choose a positive divisor of {Y.shape[0]}."
        )
    return _multiply(rowcolrow, X, Y, replicas, num_chunks)


def repcolcol_sharded_matmul(
    X: Tensor, Y: Tensor, replication_factor: int, group: ProcessGroup | None = None
) -> Tensor:
    """All of X, (..., K), and this rank's columns of Y, (K, N / R), give its columns of the product, (..., N / R).

    Only backward communicates, to sum the gradient of X.
    """
    _require_matrices(X, Y)
    return _multiply(repcolcol, X, Y, expect_replicas(replication_factor, group))


def colrowrep_sharded_matmul(
    X: Tensor, Y: Tensor, replication_factor: int, group: ProcessGroup | None = None
) -> Tensor:
    """This rank's columns of X, (..., K / R), and rows of Y, (K / R, N), give the whole product, (..., N).

    Only forward communicates, to sum the ranks' partial products.
    """
    _require_matrices(X, Y)
    return _multiply(colrowrep, X, Y, expect_replicas(replication_factor, group))


def _multiply(product: Callable[..., Tensor], X: Tensor, Y: Tensor, replicas: Replicas, *options: int) -> Tensor:
    """Applies `product`, which takes two matrices of one dtype, with `torch.matmul`'s leading axes and autocast."""
    if replicas.size == 1:
        return X @ Y
    rows = X.to(_product_dtype(X)).reshape(math.prod(X.shape[:-1]), X.shape[-1])
    result = product(rows, Y.to(_product_dtype(Y)), replicas, *options)
    return result.view(*X.shape[:-1], result.shape[1])


def _require_matrices(X: Tensor, Y: Tensor) -> None:
    require_summable("X", X)
    require_summable("Y", Y)
    if X.ndim < 1 or Y.ndim != 2 or X.shape[-1] != Y.shape[0]:
        raise ValueError(
            f"Cannot multiply this rank's X, of shape {tuple(X.shape)}, by its Y, of shape {tuple(Y.shape)}. "
            "They must be (..., k) and (k, n); check which axis of each is split."
        )
    if X.device != Y.device:
        raise ValueError(f"X is on {X.device} and Y on {Y.device}. Move them to one device.")
    if _product_dtype(X) != _product_dtype(Y):
        raise TypeError(f"X has dtype {X.dtype} and Y has {Y.dtype}. Convert them to one dtype.")


def _product_dtype(x: Tensor) -> torch.dtype:
    """The dtype in which `torch.matmul` would read `x`."""
    device = x.device.type
    eligible = x.is_floating_point() and x.dtype != torch.float64 and torch.amp.is_autocast_available(device)
    return torch.get_autocast_dtype(device) if eligible and torch.is_autocast_enabled(device) else x.dtype
