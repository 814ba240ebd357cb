"""Running a program on tensors of one exact shape."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial

import torch

from opwright.backends.interface import Allocator, BackEnd, Launcher
from opwright.backends.selection import back_end_for
from opwright.compiler.launch_code import generate_launcher
from opwright.compiler.lock import COMPILING, rare_collections
from opwright.compiler.plans import Request
from opwright.compiler.tuning.policy import Policy
from opwright.compiler.tuning.requests import current_search
from opwright.ir.definitions import Program
from opwright.ir.kernel.steps import Repeat
from opwright.ir.sizes import SizeValues
from opwright.runtime.launch_plan import LaunchPlan
from opwright.target import Target


def launcher_for(
    program: Program,
    values: SizeValues,
    tensors: Sequence[torch.Tensor],
    device: torch.device,
    into: tuple[int | None, ...] = (),
    allocator: Allocator | None = None,
) -> Launcher:
    """It takes the layouts from `tensors`, and reads only the addresses of those that it is called with."""
    back_end = back_end_for(device)
    request, values = Request.of(program, values, tensors, back_end.target, into)

    def launcher(policy: Policy) -> Launcher:
        return _launcher(replace(request, policy=policy), values, back_end, allocator)

    if allocator or (search := current_search()) is None:
        return launcher(request.policy)
    from opwright.compiler.tuned_launcher import tuned_at_first_call

    layouts = {slot: (tensors[slot].shape, tensors[slot].stride()) for slot in into if slot is not None}
    return tuned_at_first_call(request, values, launcher, layouts, device, search)


def trip_launchers(request: Request, values: SizeValues, back_end: BackEnd, loop: Repeat) -> list[Launcher]:
    return [_launcher(*trip, back_end, None) for trip in request.of_trips(loop, values)]


def fitted_plan(request: Request, values: SizeValues, back_end: BackEnd) -> LaunchPlan:
    """Planned again for a lesser target, if the driver would not launch the kernels of the request's own."""

    def plan_for(target: Target) -> LaunchPlan:
        return replace(request, target=target).launch_plan(values)

    return plan_for(back_end.fitted(request.target, lambda target: plan_for(target).kernels))


def _launcher(request: Request, values: SizeValues, back_end: BackEnd, allocator: Allocator | None) -> Launcher:
    trips_of = partial(trip_launchers, request, values, back_end)

    @cache
    def for_target(target: Target) -> Launcher:
        with COMPILING, rare_collections():
            plan = fitted_plan(replace(request, target=target), values, back_end)
            detours = back_end.detours(plan, target, for_target)
            own = allocator if target == back_end.target else None  # a detour's plan has other temporaries
            return generate_launcher(plan, values, back_end, detours, own, trips_of)

    return for_target(back_end.target)
