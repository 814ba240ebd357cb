"""`ring_reduce`: a pairwise reduction over data that is split between ranks."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from opwright.collectives.arguments import require_dense
from opwright.collectives.buffers import accumulator_dtype
from opwright.collectives.replicas import replicas_of
from opwright.sharded.combiners import COMBINERS, Combiner, State
from opwright.sharded.replay import random_replay, with_current_autocast
from opwright.sharded.ring import Ring, circulate, form_ring
from opwright.sharded.ring_autograd import Tensors, Trip, gradients


def ring_reduce(
    f: Callable[..., Tensor],
    x: Tensor,
    *sharded: Tensor,
    combine: Literal["sum", "min", "max", "logsumexp"] = "sum",
    group: ProcessGroup | None = None,
) -> Tensor:
    """Merges `f(x, *shards)` over every rank's shards, for this rank's own `x`.

    `f` returns one tensor, already reduced over the shard it was given, and `combine` names that reduction. Shards may
    differ in size between ranks. They travel round the ring, and do so again in backward, where `f` is computed again,
    so a rank's memory does not grow with the number of ranks. For gradients, the loss is the sum of the ranks' losses.
    Shards that tie for a "min" or "max" share its gradient equally.

    Every tensor that needs a gradient must be `x` or one of `sharded`, not something that `f` closes over.
    """
    if torch.compiler.is_compiling():
        # The shapes of the other ranks' shards are data, so this runs between graphs, not in one.
        return torch.compiler.disable(ring_reduce)(f, x, *sharded, combine=combine, group=group)
    _check_arguments(f, x, sharded, combine)
    replicas = replicas_of(group)
    if replicas.size == 1:
        return _checked_result(f(x, *sharded), None, combine)

    training = torch.is_grad_enabled()
    kinds = ", ".join(f"{shard.ndim}-d {shard.dtype}" for shard in sharded)
    needs = [training and tensor.requires_grad for tensor in (x, *sharded)]
    ring = form_ring(
        f"ring_reduce with combine={combine!r}, shards [{kinds}], requires_grad {needs}", sharded, replicas
    )
    reduction = _Reduction(with_current_autocast(f, x.device), combine, ring, random_replay(x.device), training)
    dtype, total, *_ = _Reduce.apply(reduction, x, *sharded)
    return total.to(dtype)


@dataclass(frozen=True)
class _Reduction:
    f: Callable[..., Tensor]
    combine: str
    ring: Ring
    replay: Callable[[], AbstractContextManager[None]]
    training: bool

    @property
    def combiner(self) -> Combiner:
        return COMBINERS[self.combine]


class _Reduce(torch.autograd.Function):
    """Returns the dtype of f's results, and the combiner's final state, which is float32 for 16-bit results."""

    @staticmethod
    def forward(reduction: _Reduction, x: Tensor, *sharded: Tensor) -> tuple[Any, ...]:
        combiner = reduction.combiner
        state: State = ()
        previous: Tensor | None = None
        failure: Exception | None = None

        def merge(owner: int, shards: Tensors) -> None:
            nonlocal state, previous
            # The arguments are detached, so a result that needs a gradient has it from a tensor that f closes over.
            with torch.set_grad_enabled(reduction.training):
                result = _checked_result(reduction.f(x.detach(), *shards), previous, reduction.combine)
            if reduction.training and result.requires_grad:
                raise ValueError(
                    "ring_reduce: f closes over a tensor that requires a gradient, and that gradient would be lost. "
                    "Pass the tensor as one more sharded argument, as in "
                    "ring_reduce(f, x, y, all_reduce_cross_replica_sum(scale, R, insert_in_grad_graph=True)), "
                    "or detach it."
                )
            previous, part = result, result.to(accumulator_dtype(result.dtype))
            state = combiner.merge(state, part, owner) if state else combiner.start(part, owner)

        def visit(owner: int, shards: Tensors) -> Tensors:
            nonlocal failure
            # After an error in f this rank still passes the shards on, or the others would wait for them in vain.
            if failure is None:
                try:
                    merge(owner, shards)
                except Exception as error:
                    failure = error
            return ()

        circulate(reduction.ring, [shard.detach() for shard in sharded], visit)
        if failure is not None:
            raise failure
        assert previous is not None
        return previous.dtype, *state

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        ctx.reduction, x, *sharded = inputs
        state = output[1:] if ctx.reduction.combiner.share_reads_state else ()
        ctx.state_length = len(state)
        ctx.save_for_backward(*state, x, *sharded)

    @staticmethod
    def backward(ctx: Any, _dtype: None, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        reduction, state_length, dtype = ctx.reduction, ctx.state_length, grad.dtype

        def share(owner: int, local: Tensors, shards: Tensors) -> tuple[Tensors, Tensors]:
            *state, x = local
            return [reduction.combiner.share(tuple(state), reduction.f(x, *shards).to(dtype), owner)], []

        trip = Trip(reduction.ring, share, state_length + 1, [], reduction.replay)
        needed = [False] * state_length + list(ctx.needs_input_grad[1:])
        return None, *gradients(trip, ctx.saved_tensors, [grad], needed)[state_length:]


def _check_arguments(f: Callable[..., Tensor], x: Tensor, sharded: Tensors, combine: str) -> None:
    if not callable(f):
        raise TypeError(f"ring_reduce takes the function first, as in ring_reduce(f, x, y), not {type(f).__name__}.")
    if not isinstance(combine, str) or combine not in COMBINERS:
        raise ValueError(f"combine is {combine!r}. Choose one of {', '.join(map(repr, COMBINERS))}.")
    if not sharded:
        raise TypeError("ring_reduce has nothing to send round the ring. Pass this rank's shards after x.")
    require_dense("x", x)
    for index, shard in enumerate(sharded):
        require_dense(f"sharded[{index}]", shard)
        if shard.device != x.device:
            raise ValueError(f"x is on {x.device} and sharded[{index}] on {shard.device}. Move them to one device.")


def _checked_result(result: Tensor, previous: Tensor | None, combine: str) -> Tensor:
    if not isinstance(result, Tensor):
        raise TypeError(
            f"ring_reduce: f must return one tensor, not {type(result).__name__}. "
            "For a minimum or maximum, use amin or amax, or take `.values`."
        )
    if combine == "sum" and result.dtype == torch.bool:
        raise TypeError("ring_reduce: f returned torch.bool, which cannot hold a sum. Convert it, or use 'max'.")
    if previous is not None and (result.shape, result.dtype) != (previous.shape, previous.dtype):
        raise ValueError(
            f"ring_reduce: f returned {tuple(previous.shape)} {previous.dtype} for one shard and {tuple(result.shape)} "
            f"{result.dtype} for another. It must reduce over the axis along which the shards are split."
        )
    return result
