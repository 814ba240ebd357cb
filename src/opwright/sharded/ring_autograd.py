"""Gradients of a sum taken round the ring, to any order.

A step maps this rank's tensors and one owner's shards to terms for this rank and terms for that owner. The
vector-Jacobian product of a step is a step too: the gradients of this rank's sums stay here, and those of the owner's
sums travel with its shards. So every derivative is one more trip, which computes the step again and keeps no graph.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opwright.collectives.agreement import check_if_asked
from opwright.collectives.buffers import accumulator_dtype
from opwright.sharded.ring import Ring, circulate

Tensors = Sequence[Tensor]
Step = Callable[[int, Tensors, Tensors], tuple[Tensors, Tensors]]


@dataclass(frozen=True)
class Trip:
    """A sum of `step(owner, local, shards)` over the ring. Its inputs and its results list the local tensors first."""

    ring: Ring
    step: Step
    num_local: int
    returning: Sequence[int]  # For each of the step's terms for the owner, the shard that it is shaped like.
    replay: Callable[[], AbstractContextManager[None]]  # Makes a trip draw the random numbers that the first one drew.


def gradients(trip: Trip, inputs: Tensors, grads: Tensors, needed: Sequence[bool]) -> list[Tensor | None]:
    """Given the gradients of the trip's results, those of its `needed` inputs."""
    num_local, num_inputs = trip.num_local, len(inputs)
    num_local_grads = len(grads) - len(trip.returning)
    wanted = [index for index in range(num_inputs) if needed[index]]
    returning = [index - num_local for index in wanted if index >= num_local]

    def pullback(owner: int, local: Tensors, shards: Tensors) -> tuple[Tensors, Tensors]:
        arguments = [*local[:num_local], *shards[: num_inputs - num_local]]
        cotangents = [*local[num_local:], *shards[num_inputs - num_local :]]
        being_differentiated = torch.is_grad_enabled()
        with torch.enable_grad():
            for index in wanted:
                if not arguments[index].requires_grad:
                    arguments[index] = arguments[index].detach().requires_grad_()
            ours, theirs = trip.step(owner, arguments[:num_local], arguments[num_local:])
            terms = [*ours, *theirs]
            live = [index for index, term in enumerate(terms) if term.requires_grad]
            found = torch.autograd.grad(
                [terms[index] for index in live],
                [arguments[index] for index in wanted],
                [cotangents[index] for index in live],
                create_graph=being_differentiated,
                materialize_grads=True,
            )
        split = len(wanted) - len(returning)
        return found[:split], found[split:]

    back = Trip(trip.ring.with_copies_of(trip.returning), pullback, num_local + num_local_grads, returning, trip.replay)
    results = iter(
        _RingSum.apply(
            back, *inputs[:num_local], *grads[:num_local_grads], *inputs[num_local:], *grads[num_local_grads:]
        )
    )
    return [next(results).to(x.dtype) if is_needed else None for x, is_needed in zip(inputs, needed, strict=True)]


class _RingSum(torch.autograd.Function):
    @staticmethod
    def forward(trip: Trip, *inputs: Tensor) -> tuple[Tensor, ...]:
        detached = [x.detach() for x in inputs]
        local, shards = detached[: trip.num_local], detached[trip.num_local :]
        check_if_asked(f"ring_reduce's gradient for sharded{trip.returning}", shards[0].device, trip.ring.replicas)
        totals: list[Tensor] = []

        def visit(owner: int, held: Tensors) -> Tensors:
            ours, theirs = trip.step(owner, local, held)
            if not totals:
                totals.extend(term.to(accumulator_dtype(term.dtype), copy=True) for term in ours)
            else:
                for total, term in zip(totals, ours, strict=True):
                    total += term
            return theirs

        with trip.replay():
            returned = circulate(trip.ring, shards, visit, trip.returning)
        return (*totals, *returned)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.trip = inputs[0]
        ctx.save_for_backward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, *gradients(ctx.trip, ctx.saved_tensors, grads, ctx.needs_input_grad[1:])
