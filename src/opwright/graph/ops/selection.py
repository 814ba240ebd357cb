"""Top-k by selection: a loop of k rounds, each of which takes the best element that is left. It costs O(k n)."""

from typing import Any

import torch

from opwright.graph import dtypes
from opwright.graph.building.calls import repeat
from opwright.graph.building.recording import compute, value_of
from opwright.graph.core.context import get_current_graph
from opwright.graph.core.graphs import Tensor
from opwright.graph.core.tensors import constant
from opwright.graph.errors import mistake
from opwright.graph.ops.shapes import init
from opwright.ir.dtypes import DTYPES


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
    rows = compute("rows", lambda x: x.detach().movedim(axis, -1), t)
    chosen = init((*rows.shape[:-1], k), dtypes.int32)
    if k:
        state = chosen, init(rows.shape, dtypes.bool), init((), dtypes.int32), rows
        one_round = get_current_graph().ir.create_graph(topk_round, *state, bool(largest))
        chosen, *_ = repeat(one_round, k, *state)
    indices = compute("topk_indices", lambda x: x.movedim(-1, axis), chosen)
    return compute("topk", lambda x, where: x.gather(axis, where.long()), t, indices), indices


def topk_round(chosen: Tensor, taken: Tensor, turn: Tensor, rows: Tensor, largest: bool) -> tuple[Tensor, ...]:
    limits = DTYPES[rows.dtype.name].limits

    def take(chosen: Any, taken: Any, turn: Any, x: Any, worst: Any) -> tuple[torch.Tensor, ...]:
        left = torch.where(taken | x.isnan(), worst, x)
        best = left.amax(-1, True) if largest else left.amin(-1, True)
        merit = torch.where(x.isnan(), 3 if largest else 1, torch.where(x == best, 2, 0))
        place = torch.where(taken, 0, merit).int().argmax(-1, True)
        chosen = torch.where(torch.arange(chosen.shape[-1]) == turn, place.int(), chosen)
        return chosen, taken | (torch.arange(x.shape[-1]) == place), turn + 1

    return compute("take", take, chosen, taken, turn, rows, constant(limits[not largest], rows.dtype))
