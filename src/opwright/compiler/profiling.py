"""Timing a launch plan step by step. Each step gets a launcher of its own, so ordinary launchers know nothing of it."""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from opwright.backends.selection import back_end_for
from opwright.compiler.launch_code import generate_launcher
from opwright.compiler.launcher import trip_launchers
from opwright.compiler.lock import COMPILING
from opwright.compiler.plans import Request
from opwright.ir.sizes import SizeValues
from opwright.runtime.launch_plan import LaunchPlan

_SECONDS = 0.2  # for the rounds of one plan, once it has had the fewest
_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 50

Buffers = list[Any]  # by slot, with None for one that is not alive


def waiter(device: torch.device) -> Callable[[], None]:
    """It returns once the device has done what was queued."""
    return lambda: torch.get_device_module(device).synchronize(device)


def time_steps(
    plan: LaunchPlan,
    request: Request,
    values: SizeValues,
    device: torch.device,
    floats: Sequence[float],
    tensors: Sequence[torch.Tensor],
    before_step: Callable[[int, Buffers], None],
) -> list[float]:
    """Each step's median seconds, with its allocations. The steps run in order, so caches are as a call finds them.

    `before_step` is called in the first round, which is not timed. Each round finds the inputs as they were given.
    """
    back_end, wait = back_end_for(device), waiter(device)
    count = 1 + max([plan.inputs - 1, *plan.allocations])
    last_use = {slot: number for number, step in enumerate(plan.steps) for slot in step.slots}
    pending, launchers = dict(plan.allocations), []
    trips_of = partial(trip_launchers, request, values, back_end)
    with COMPILING:
        for step in plan.steps:
            fresh = {slot: pending.pop(slot) for slot in step.slots if slot in pending}
            alone = LaunchPlan(count, fresh, (step,), tuple(fresh))
            launch = generate_launcher(alone, values, back_end, (), None, trips_of)
            launchers.append((launch, alone.outputs))

    overwritten = {
        slot: tensors[slot].new_empty_strided(tensors[slot].shape, tensors[slot].stride())
        for slot in plan.outputs
        if slot < plan.inputs
    }

    def one_round(before: Callable[[int, Buffers], None]) -> list[float]:
        buffers: Buffers = [*tensors, *[None] * (count - len(tensors))]
        seconds = []
        for slot, copy in overwritten.items():
            buffers[slot] = copy.copy_(tensors[slot])
        for number, (launch, fresh) in enumerate(launchers):
            before(number, buffers)
            wait()
            start = time.perf_counter()
            made = launch(floats, *buffers)
            wait()
            seconds.append(time.perf_counter() - start)
            for slot, tensor in zip(fresh, made, strict=True):
                buffers[slot] = tensor
            for slot in plan.steps[number].slots:
                if last_use[slot] == number and slot not in plan.outputs:
                    buffers[slot] = None
        return seconds

    one_round(before_step)
    rounds: list[list[float]] = []
    while len(rounds) < _FEWEST_ROUNDS or (len(rounds) < _MOST_ROUNDS and sum(map(sum, rounds)) < _SECONDS):
        rounds.append(one_round(lambda number, buffers: None))
    return [statistics.median(column) for column in zip(*rounds, strict=True)]
