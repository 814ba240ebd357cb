"""Operators on every pair of points from two sets.

Each spells out the M x N x K tensor of differences, which the compiler never stores. Leading dimensions broadcast.
"""

import torch
from torch import Tensor

from opwright.ops.op import op


@op
def distance_matrix(tensor1: Tensor, tensor2: Tensor, p: float) -> Tensor:
    """The `p`-norm distances (..., M, N) between the rows of (..., M, K) and (..., N, K). `p` may be `math.inf`."""
    if not p > 0:
        raise ValueError(f"p={p} is not a norm: it must be positive, or math.inf")
    differences = _differences(tensor1, tensor2)
    # With no coordinates every distance is zero, but the infinity norm refuses to take the largest of nothing.
    return torch.linalg.vector_norm(differences, p if differences.shape[-1] else 1, dim=-1)


@op
def nearest_neighbour(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """For each row of `a` (..., M, K), the Euclidean distance to the nearest row of `b` (..., N, K), and its index.

    Both results have shape (..., M). A tie goes to the lowest index.
    """
    squared, indices = _squared_distances(a, b).min(-1)
    return _root(squared), indices


@op
def knn(a: Tensor, b: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """For each row of `a` (..., M, K), the Euclidean distances to the `k` nearest rows of `b` (..., N, K).

    They come with those rows' indices, both (..., M, k) and nearest first. A tie goes to the lower index.
    """
    squared, indices = _squared_distances(a, b).topk(k, largest=False)
    return _root(squared), indices


@op
def chamfer_distance(a: Tensor, b: Tensor) -> Tensor:
    """The mean squared distance from a row of `a` to the nearest row of `b`, plus the same from `b` to `a`.

    (..., M, K) and (..., N, K) give (...).
    """
    squared = _squared_distances(a, b)
    # Unlike `amin`, `min` picks one neighbour, so backward visits M + N pairs and does not search them all for ties.
    return squared.min(-1).values.mean(-1) + squared.min(-2).values.mean(-1)


@op
def gaussian_kernel_product(x: Tensor, y: Tensor, v: Tensor, sigma: float | Tensor) -> Tensor:
    """The sum over j of `exp(-|x[i] - y[j]|^2 / (2 sigma^2)) * v[j]`, for `x` (..., M, K) and `y` (..., N, K).

    `v` (..., N) gives (..., M), and `v` (..., N, D), with at least as many dimensions as `y`, gives (..., M, D).
    `sigma` is a number, or a tensor that broadcasts to (..., M, N).
    """
    if not isinstance(sigma, Tensor) and not sigma > 0:
        raise ValueError(f"sigma={sigma} is not a width: it must be positive")
    kernel = torch.exp(_squared_distances(x, y) * (-0.5 / (sigma * sigma)))
    has_rows = v.ndim >= y.ndim
    if not v.ndim or v.shape[-2 if has_rows else -1] != y.shape[-2]:
        raise ValueError(f"v needs a value or a row for each point of y {list(y.shape)}, but it is {list(v.shape)}")
    if has_rows:
        return (kernel[..., None] * v[..., None, :, :]).sum(-2)
    return (kernel * v[..., None, :]).sum(-1)


def _differences(a: Tensor, b: Tensor) -> Tensor:
    if a.ndim < 2 or b.ndim < 2 or a.shape[-1] != b.shape[-1]:
        raise ValueError(
            f"points must have shapes (..., M, K) and (..., N, K), not {list(a.shape)} and {list(b.shape)}"
        )
    return a[..., :, None, :] - b[..., None, :, :]


def _squared_distances(a: Tensor, b: Tensor) -> Tensor:
    return _differences(a, b).square().sum(-1)


def _root(squared: Tensor) -> Tensor:
    coincide = squared == 0  # the root is infinitely steep there
    return squared.masked_fill(coincide, 1).sqrt().masked_fill(coincide, 0)
