"""The products behind `repcolcol_sharded_matmul` and `colrowrep_sharded_matmul`, without autograd.

    z = x y          x = z y^T          y = x^T z

Each is a product of this rank's operands. The one that yields the replicated operand is then summed over the ranks.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from opwright.collectives.algorithms import all_reduce_in_place
from opwright.collectives.replicas import Replicas


def local_products(
    replicated: str, y_like: Tensor, replicas: Replicas
) -> dict[str, Callable[[Tensor, Tensor], Tensor]]:
    """The function that yields each of "x", "y" and "z" from the other two, when "x" or "z" is `replicated`."""
    # A layer's y is its weight transposed. A gradient in the other order would have to be copied into `weight.grad`.
    y_by_columns = y_like.stride(0) < y_like.stride(1)

    def finish(name: str, result: Tensor) -> Tensor:
        return all_reduce_in_place(result, replicas) if name == replicated else result

    return {
        "x": lambda y, z: finish("x", _multiply(z, y.T)),
        "y": lambda x, z: _multiply(z.T, x).T.detach() if y_by_columns else _multiply(x.T, z),
        "z": lambda x, y: finish("z", _multiply(x, y)),
    }


def _multiply(a: Tensor, b: Tensor) -> Tensor:
    # With `out`, autocast leaves the product alone: the operands already have the dtype that forward chose.
    return torch.mm(a, b, out=a.new_empty(a.shape[0], b.shape[1]))
