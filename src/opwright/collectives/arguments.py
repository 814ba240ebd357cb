"""Checks on a call's tensors that need no communication."""

import torch

from opwright.collectives.replicas import Replicas


def require_dense(name: str, x: torch.Tensor) -> None:
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(x).__name__}. Wrap it in torch.as_tensor.")
    if x.layout != torch.strided or x.is_nested:
        raise TypeError(f"{name} must be a dense tensor, not a sparse or nested one. Convert or pad it first.")


def require_summable(name: str, x: torch.Tensor) -> None:
    require_dense(name, x)
    if x.dtype == torch.bool:
        raise TypeError(f"{name} has dtype torch.bool, which cannot hold a sum. Convert it with {name}.int().")


def require_divisible_rows(x: torch.Tensor, replicas: Replicas) -> None:
    if x.ndim == 0:
        raise ValueError("x has no axis 0 to split between the ranks. Pass a tensor with at least one dimension.")
    if x.shape[0] % replicas.size != 0:
        raise ValueError(
            f"Axis 0 of x has size {x.shape[0]}, which does not divide between {replicas.size} ranks. "
            f"Pad it to a multiple of {replicas.size}."
        )
