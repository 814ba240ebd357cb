"""A pure function of tensors, compiled below autograd, for the device, `torch.compile` and graphs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from opwright.backends.interface import Allocator
from opwright.compiler.launcher import Launcher, launcher_for
from opwright.compiler.lock import COMPILING, rare_collections
from opwright.ir.definitions import STORE_ANYTHING
from opwright.ops.calls.arguments import Arguments
from opwright.ops.calls.trace_cache import Match, TraceCache
from opwright.ops.tensor_kinds import device_of, draw_seed
from opwright.runtime.bounded_cache import BoundedCache
from opwright.trace.body import Body
from opwright.trace.state import State
from opwright.trace.tracer import Settings, trace
from opwright.trace.trees import Structure, flatten, unflatten
from opwright.trace.value import to_torch

_MOST_ENTRIES = 512


@dataclass(frozen=True)
class Prepared:
    """`launch(floats, *tensors)` checks nothing, and gives the flat outputs, whose tree is `result`."""

    launch: Launcher
    result: Structure
    holds_for: Callable[[Sequence[float]], bool] | None  # given if the function branched on its floats


class Fused:
    """It is traced as an op's body is, but what it reads besides its arguments is taken never to change.

    `into[k] = j` writes the flat output `k` over the flat tensor argument `j`, which no other argument may overlap.
    `stores_anything` lifts the planner's allowance, so that no reduction is computed twice.
    """

    def __init__(self, function: Callable[..., Any], stores_anything: bool = False) -> None:
        self._body = Body(function)
        self._stores_anything = stores_anything
        self._traces = TraceCache()
        self._prepared: BoundedCache[Any, Prepared] = BoundedCache(_MOST_ENTRIES)

    def __call__(self, *args: Any, device: torch.device | None = None, into: Sequence[int | None] = ()) -> Any:
        tensors: list[torch.Tensor] = []
        floats: list[float] = []
        structure = flatten(args, tensors, floats)
        layouts = [(t.dtype, t.device, t.shape, t.stride()) for t in tensors]
        key = (structure, device, tuple(into), torch.get_default_dtype(), *layouts)
        prepared = self._prepared.get(key)
        if prepared is None or (prepared.holds_for and not prepared.holds_for(floats)):
            prepared = self.prepare(args, device or device_of([t for t in tensors if not t.is_meta]), into)
            self._prepared.remember(key, prepared)
        return unflatten(prepared.result, iter(prepared.launch(floats, *tensors)), iter(()))

    def prepare(
        self,
        args: Sequence[Any],
        device: torch.device,
        into: Sequence[int | None] = (),
        allocator: Allocator | None = None,
    ) -> Prepared:
        """For arguments with exactly these shapes, strides and dtypes."""
        with COMPILING, rare_collections():
            found, tensors, values = self._trace(args, device)
            program = found.program
            if self._stores_anything:
                program = program.with_memory(STORE_ANYTHING)
            seed = torch.empty((), dtype=torch.int64, device=device if device.type == "cuda" else "cpu")
            inputs = [seed if tensor is None else tensor for tensor in tensors]
            launch = launcher_for(program, values, inputs, device, tuple(into), allocator)
        if found.extras:
            launch = _seeded(launch, device)
        holds_for = (lambda floats: found.holds_for(values, floats)) if found.float_guards else None
        return Prepared(launch, found.result, holds_for)

    def describe(self, args: Sequence[Any], device: torch.device) -> list[tuple[tuple[int, ...], torch.dtype]]:
        """The shape and the dtype of each flat output. This traces, and compiles nothing."""
        with COMPILING:
            found, _, values = self._trace(args, device)
        return [(tuple(n.evaluate(values) for n in out.shape), to_torch(out.dtype)) for out in found.program.outputs]

    def _trace(self, args: Sequence[Any], device: torch.device) -> Match:
        tensors: list[torch.Tensor] = []
        floats: list[float] = []
        arguments = Arguments(flatten((tuple(args), {}), tensors, floats), tensors, tuple(floats))
        settings = Settings(device, torch.get_default_dtype(), None)
        if match := self._traces.find(arguments, settings):
            return match
        with torch.autocast(device.type, enabled=False):
            found = trace(self._body, arguments.structure, tensors, floats, State(), (), settings)
        self._traces.add(arguments, settings, found)
        return Match.of(found, arguments, ())


def _seeded(launch: Launcher, device: torch.device) -> Launcher:
    return lambda floats, *tensors: launch(floats, *tensors, draw_seed(device))
