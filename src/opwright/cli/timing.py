"""Timing several ways to make one call."""

import contextlib
import functools
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from opwright.cli.peak_memory import peak_bytes
from opwright.trace.trees import tensors_of

_SECONDS_A_TURN = 0.01  # long enough that the clock's own cost does not show


@dataclass(frozen=True)
class Contender:
    name: str
    call: Callable[[], Any]
    context: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    wait: Callable[[], Any] = lambda: None  # until the device has done what was queued
    prepare: Callable[[], Any] = lambda: None  # untimed

    def seconds(self, calls: int) -> float:
        self.prepare()
        self.wait()
        with self.context():
            start = time.perf_counter()
            for _ in range(calls):
                self.call()
            self.wait()
            return (time.perf_counter() - start) / calls

    def peak_bytes(self, device: torch.device) -> int:
        with self.context():
            return peak_bytes(self.call, device)


def with_backward(contenders: Sequence[Contender], leaves: Sequence[torch.Tensor]) -> list[Contender]:
    """Empty if the op has no gradient."""
    upstream = [torch.randn_like(out) if out.requires_grad else None for out in tensors_of(contenders[0].call())]

    def step(forward: Callable[[], Any]) -> Sequence[torch.Tensor | None]:
        pairs = zip(tensors_of(forward()), upstream, strict=True)
        live = {out: grad for out, grad in pairs if out.requires_grad and grad is not None}
        return torch.autograd.grad(list(live), leaves, list(live.values()), allow_unused=True)

    if all(grad is None for grad in upstream):
        return []
    try:
        if all(grad is None for grad in step(contenders[0].call)):
            return []
    except NotImplementedError:
        return []
    return [replace(contender, call=functools.partial(step, contender.call)) for contender in contenders]


def median_seconds(contenders: Sequence[Contender], rounds: int) -> list[float]:
    """The contenders take turns, so a change in the machine's load or clock falls on all alike."""
    for contender in contenders:
        contender.seconds(1)  # settles the allocator
    turns = [(contender, max(1, int(_SECONDS_A_TURN / contender.seconds(2)))) for contender in contenders]
    times = [[contender.seconds(calls) for contender, calls in turns] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*times, strict=True)]
