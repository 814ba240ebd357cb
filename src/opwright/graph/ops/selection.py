"""Top-k, with the indices in int32."""

from typing import Any

from opwright.graph.building.recording import compute, value_of
from opwright.graph.core.graphs import Tensor
from opwright.graph.errors import mistake


def topk(
    t: Tensor,
    k: int,
    axis: int = -1,
    largest: bool = True,
    sorted: bool = True,
    available_memory_proportion: Any = None,
) -> tuple[Tensor, Tensor]:
    """The values and their int32 indices, always best first. NaN is the largest, and equals stay in order."""
    if not -value_of(t).rank <= axis < t.rank or not hasattr(k, "__index__") or not 0 <= k <= t.shape[axis]:
        raise mistake(f"topk cannot take {k!r} elements along the axis {axis} of the shape {t.shape}.")
    indices = compute("topk_indices", lambda x: x.topk(int(k), axis, bool(largest)).indices.int(), t)
    return compute("topk", lambda x, where: x.gather(axis, where.long()), t, indices), indices
