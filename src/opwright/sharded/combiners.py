"""The ways to merge results that were each reduced over one shard."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

State = tuple[Tensor, ...]  # The merged result so far, and then whatever else the gradient needs.


@dataclass(frozen=True)
class Combiner:
    """`share(state, part, owner)`, with the final state held fixed, has the merged result's derivative in `part`."""

    start: Callable[[Tensor, int], State]
    merge: Callable[[State, Tensor, int], State]
    share: Callable[[State, Tensor, int], Tensor]
    share_reads_state: bool = True


def _weight(part: Tensor, total: Tensor) -> Tensor:
    # Where every part is -inf the weight is zero, not exp(-inf + inf).
    return (part - total.masked_fill(total == -math.inf, 0)).exp()


def _merge_logsumexp(state: State, part: Tensor, owner: int) -> State:
    """The state also holds the sum of the weights, which is 1 unless large parts have absorbed the logarithm."""
    before, weights = state
    total = torch.logaddexp(before, part)
    return total, torch.where(total.isfinite(), weights * _weight(before, total) + _weight(part, total), 1)


def _logsumexp_share(state: State, part: Tensor, owner: int) -> Tensor:
    total, weights = state
    return _weight(part, total) / weights.detach()


def _start_extreme(part: Tensor, owner: int) -> State:
    return part, torch.full_like(part, owner, dtype=torch.int32), torch.ones_like(part, dtype=torch.int32)


def _merge_extreme(beats: Callable[[Tensor, Tensor], Tensor], state: State, part: Tensor, owner: int) -> State:
    best, winner, ties = state
    wins = beats(part, best) | part.isnan()
    return torch.where(wins, part, best), winner.masked_fill(wins, owner), (ties + (part == best)).masked_fill(wins, 1)


def _extreme_share(state: State, part: Tensor, owner: int) -> Tensor:
    best, winner, ties = state
    # A sole winner is known by its rank, so it keeps its gradient even if computing it again changes the last bit.
    return torch.where(torch.where(ties > 1, part == best, winner == owner), part / ties, 0)


COMBINERS = {
    "sum": Combiner(
        start=lambda part, owner: (part,),
        merge=lambda state, part, owner: (state[0] + part,),
        share=lambda state, part, owner: part,
        share_reads_state=False,
    ),
    "min": Combiner(_start_extreme, partial(_merge_extreme, torch.lt), _extreme_share),
    "max": Combiner(_start_extreme, partial(_merge_extreme, torch.gt), _extreme_share),
    "logsumexp": Combiner(lambda part, owner: (part, torch.ones_like(part)), _merge_logsumexp, _logsumexp_share),
}
