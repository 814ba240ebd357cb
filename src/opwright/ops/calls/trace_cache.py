"""The traces of one body, and which of them holds for a call."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch

from opwright.ir.sizes import SizeValues
from opwright.ops.calls.arguments import Arguments
from opwright.runtime.bounded_cache import BoundedCache
from opwright.trace.tracer import Settings, Trace, kind_of

_MOST_KINDS = 512  # of call: a structure, settings, and each tensor's dtype and rank
_MOST_TRACES = 256  # of one kind, which differ in their guards


class Match(NamedTuple):
    trace: Trace
    inputs: list[Any]  # a random seed that is yet to be drawn is None
    values: SizeValues

    @staticmethod
    def of(new: Trace, arguments: Arguments, captured: Sequence[torch.Tensor]) -> "Match":
        """For the call that made the trace."""
        inputs = new.inputs(arguments.tensors, captured)
        values = new.sizes_for(inputs, arguments.floats)
        assert values is not None, "a trace does not hold for the call that made it"
        return Match(new, inputs, values)


class TraceCache:
    def __init__(self) -> None:
        self._traces: BoundedCache[Hashable, list[Trace]] = BoundedCache(_MOST_KINDS)

    def find(self, arguments: Arguments, settings: Settings, captured: Sequence[torch.Tensor] = ()) -> Match | None:
        for trace in self._traces.get(_key(arguments, settings), ()):
            inputs = trace.inputs(arguments.tensors, captured)
            if (values := trace.sizes_for(inputs, arguments.floats)) is not None:
                return Match(trace, inputs, values)
        return None

    def add(self, arguments: Arguments, settings: Settings, trace: Trace) -> None:
        key = _key(arguments, settings)
        self._traces.remember(key, [trace, *self._traces.get(key, [])[: _MOST_TRACES - 1]])


def _key(arguments: Arguments, settings: Settings) -> Hashable:
    return arguments.structure, arguments.twins, settings, *map(kind_of, arguments.tensors)
