"""A pure function of tensors, compiled below autograd, for the device, `torch.compile` and graphs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from opwright.backends.interface import Allocator
from opwright.compiler.launcher import Launcher, launcher_for
from opwright.compiler.lock import COMPILING, rare_collections
from opwright.ir.definitions import Program
from opwright.ir.index import index
from opwright.ir.sizes import SizeValues
from opwright.ops.tensor_kinds import device_of, draw_seed
from opwright.trace.body import Body
from opwright.trace.state import State
from opwright.trace.tracer import Settings, Trace, kind_of, trace
from opwright.trace.trees import Structure, flatten, unflatten
from opwright.trace.value import to_torch

_MOST_TRACES = 64
_MOST_ENTRIES = 512
_NO_BUDGET = index(1 << 56)


@dataclass(frozen=True)
class Prepared:
    """`launch(floats, *tensors)` checks nothing, and gives the flat outputs, whose tree is `result`."""

    launch: Launcher
    result: Structure
    holds_for: Callable[[Sequence[float]], bool] | None  # given if the function branched on its floats


class Fused:
    """It is traced as an op's body is, but what it reads besides its arguments is taken never to change.

    `into[k] = j` writes the flat output `k` over the flat tensor argument `j`, which no other argument may overlap.
    `stores_anything` lifts the planner's budget, so that no reduction is computed twice.
    """

    def __init__(self, function: Callable[..., Any], stores_anything: bool = False) -> None:
        self._body = Body(function)
        self._stores_anything = stores_anything
        self._traces: dict[Any, list[Trace]] = {}
        self._prepared: dict[Any, Prepared] = {}

    def __call__(self, *args: Any, device: torch.device | None = None, into: Sequence[int | None] = ()) -> Any:
        tensors: list[torch.Tensor] = []
        floats: list[float] = []
        structure = flatten(args, tensors, floats)
        layouts = [(t.dtype, t.device, t.shape, t.stride()) for t in tensors]
        key = (structure, device, tuple(into), torch.get_default_dtype(), *layouts)
        prepared = self._prepared.get(key)
        if prepared is None or (prepared.holds_for and not prepared.holds_for(floats)):
            prepared = self.prepare(args, device or device_of([t for t in tensors if not t.is_meta]), into)
            _remember(self._prepared, key, prepared)
        return unflatten(prepared.result, iter(prepared.launch(floats, *tensors)), iter(()))

    def prepare(
        self,
        args: Sequence[Any],
        device: torch.device,
        into: Sequence[int | None] = (),
        allocator: Allocator | None = None,
    ) -> Prepared:
        """For arguments with exactly these shapes, strides and dtypes."""
        tensors: list[torch.Tensor] = []
        floats: list[float] = []
        structure = flatten((tuple(args), {}), tensors, floats)
        with COMPILING, rare_collections():
            found, values = self._trace(structure, tensors, floats, device)
            program = found.program
            if self._stores_anything:
                program = Program(program.inputs, program.outputs, _NO_BUDGET, program.layouts)
            seeds = [torch.empty((), dtype=torch.int64, device=device if device.type == "cuda" else "cpu")]
            inputs = [*tensors, *seeds[: len(found.extras)]]
            launch = launcher_for(program, values, inputs, device, tuple(into), allocator)
        if found.extras:
            launch = _seeded(launch, device)
        holds_for = (lambda floats: found.holds_for(values, floats)) if found.float_guards else None
        return Prepared(launch, found.result, holds_for)

    def describe(self, args: Sequence[Any], device: torch.device) -> list[tuple[tuple[int, ...], torch.dtype]]:
        """The shape and the dtype of each flat output. This traces, and compiles nothing."""
        tensors: list[torch.Tensor] = []
        floats: list[float] = []
        structure = flatten((tuple(args), {}), tensors, floats)
        with COMPILING:
            found, values = self._trace(structure, tensors, floats, device)
        return [(tuple(n.evaluate(values) for n in out.shape), to_torch(out.dtype)) for out in found.program.outputs]

    def _trace(
        self, structure: Structure, tensors: list[torch.Tensor], floats: list[float], device: torch.device
    ) -> tuple[Trace, SizeValues]:
        settings = Settings(device, torch.get_default_dtype(), None)
        key = (structure, settings, *map(kind_of, tensors))
        known = self._traces.get(key, [])
        for found in known:
            if (values := found.sizes_for(found.inputs(tensors, ()), floats)) is not None:
                return found, values
        with torch.autocast(device.type, enabled=False):
            found = trace(self._body, structure, tensors, floats, State(), (), settings)
        _remember(self._traces, key, [found, *known[: _MOST_TRACES - 1]])
        values = found.sizes_for(found.inputs(tensors, ()), floats)
        assert values is not None, "a trace does not hold for the call that made it"
        return found, values


def _seeded(launch: Launcher, device: torch.device) -> Launcher:
    return lambda floats, *tensors: launch(floats, *tensors, draw_seed(device))


def _remember(entries: dict[Any, Any], key: Any, value: Any) -> None:
    if len(entries) >= _MOST_ENTRIES:
        entries.clear()
    entries[key] = value
