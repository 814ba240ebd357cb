"""A launcher that tunes itself at its first call. Only then is there data, with indices that are in range."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch

from opwright.backends.interface import Launcher
from opwright.compiler.lock import COMPILING
from opwright.compiler.plans import Request
from opwright.compiler.tuning.policy import Decisions, Policy
from opwright.compiler.tuning.requests import Search, keep, searching
from opwright.compiler.tuning.search import Trial, tune
from opwright.ir.sizes import Sizes, SizeValues

INDEX_DTYPES = (torch.int32, torch.int64)  # a position that a program advances must not run away while it is timed


def tuned_at_first_call(
    request: Request,
    values: SizeValues,
    launcher: Callable[[Policy], Launcher],
    overwritten: Mapping[int, tuple[Sequence[int], Sequence[int]]],
    device: torch.device,
    search: Search,
) -> Launcher:
    """Candidates write over copies of the `overwritten` inputs, whose shapes and strides are given by slot."""

    def decisions(policy: Policy) -> list[Decisions]:
        with COMPILING:
            return [kernel.decisions for kernel in replace(request, policy=policy).compile(Sizes(values)).kernels]

    untuned, own = launcher(request.policy), decisions(request.policy)
    is_tuned = all(kernel.sizes in request.policy.winners.get(kernel.kernel, {}) for kernel in own)
    if not own or (is_tuned and not search.again):
        return untuned
    tuned: list[Launcher] = []

    def first(floats: Sequence[float], *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        def candidate(policy: Policy) -> Trial:
            given = list(tensors)
            for slot, (shape, strides) in overwritten.items():
                copy = torch.empty_strided(shape, strides, dtype=given[slot].dtype, device=device)
                given[slot] = copy.copy_(given[slot].detach().as_strided(shape, strides))
            launch = launcher(policy)
            positions = [(given[n], given[n].clone()) for n in overwritten if given[n].dtype in INDEX_DTYPES]

            def run() -> Sequence[torch.Tensor]:
                for position, start in positions:
                    position.copy_(start)
                return launch(floats, *given)

            return Trial(decisions(policy), run)

        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return untuned(floats, *tensors)
        wait = partial(torch.get_device_module(device).synchronize, device)
        with searching(None):  # the copies and comparisons may be kernels too
            tuned.append(launcher(keep(tune(candidate, request.policy, wait, search))))
        return tuned[0](floats, *tensors)

    return lambda floats, *tensors: (tuned[0] if tuned else first)(floats, *tensors)
