"""Rotary position embeddings. Elements 2i and 2i + 1 at position m are turned by m / base**(2i / rotary_dim)."""

from typing import Any

import numpy as np
import torch

from opwright.graph import dtypes
from opwright.graph.building.recording import compute, value_of
from opwright.graph.core.graphs import Tensor
from opwright.graph.core.tensors import constant
from opwright.graph.errors import mistake


def trig_tables(
    seq_len: int, rotary_dim: int, base: float = 10000, np_dtype: Any = "float32"
) -> tuple[np.ndarray, np.ndarray]:
    """The sines and the cosines, each (seq_len, rotary_dim / 2)."""
    angles = np.arange(seq_len)[:, None] / float(base) ** (np.arange(0, rotary_dim, 2) / rotary_dim)
    return np.sin(angles).astype(np_dtype), np.cos(angles).astype(np_dtype)


def trig_table_constants(
    seq_len: int, rotary_dim: int, base: float = 10000, dtype: Any = dtypes.float32
) -> tuple[Tensor, Tensor]:
    sines, cosines = trig_tables(seq_len, rotary_dim, base, "float64")
    return constant(sines, dtype, "sin"), constant(cosines, dtype, "cos")


def rotary_pos_embed(t: Tensor, sin: Tensor, cos: Tensor, rotary_dim: int | None = None) -> Tensor:
    """Turns the first `rotary_dim` features of (batch, positions, heads, features). A table may have a batch axis."""
    width = rotary_dim or value_of(t).shape[-1]
    fits = value_of(t).rank == 4 and width % 2 == 0 and 0 < width <= t.shape[3]
    if not fits or any(value_of(x).rank > 3 or x.shape[-2:] != (t.shape[1], width // 2) for x in (sin, cos)):
        raise mistake(
            "rotary_pos_embed takes (batch, positions, heads, features), an even rotary_dim, and tables of "
            f"(positions, rotary_dim / 2), but got {t.shape}, {width}, {sin.shape} and {cos.shape}."
        )

    def turn(x: torch.Tensor, sin: torch.Tensor, cos: torch.Tensor) -> torch.Tensor:
        even, odd, sin, cos = x[..., 0:width:2], x[..., 1:width:2], sin[..., None, :], cos[..., None, :]
        turned = torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2)
        return torch.cat([turned.to(x.dtype), x[..., width:]], -1)

    return compute("rotary_pos_embed", turn, t, sin, cos)
