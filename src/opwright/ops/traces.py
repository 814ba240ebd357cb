"""Finding, or making, the trace that holds for a call."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from opwright.compiler.lock import COMPILING, rare_collections
from opwright.ops.instance import Instance
from opwright.ops.recompiles import Recompiles
from opwright.trace.body import Body
from opwright.trace.state import State
from opwright.trace.state_search import find_state
from opwright.trace.tracer import Settings, Trace, kind_of, trace
from opwright.trace.trees import Structure, flatten, has_objects

_MOST_STRUCTURES = 256
MOST_OBJECTS = 8
_MOST_STATES = 8
_MOST_TRACES = 256
_MOST_INSTANCES = 512


@dataclass(eq=False)
class Snapshot:
    """One value of the state that a body reads, and the traces made under it."""

    state: State
    traces: dict[Any, list[Trace]] = field(default_factory=dict)


@dataclass(frozen=True)
class Arguments:
    """A call's arguments, with defaults filled in."""

    structure: Structure
    tensors: list[torch.Tensor]
    floats: tuple[float, ...]

    @staticmethod
    def of(body: Body, args: Sequence[Any], kwargs: Mapping[str, Any]) -> "Arguments":
        bound = body.bind(args, kwargs)
        tensors: list[torch.Tensor] = []
        floats: list[float] = []
        return Arguments(flatten((bound.args, bound.kwargs), tensors, floats), tensors, tuple(floats))


class Traces:
    def __init__(self, body: Body, name: str) -> None:
        self._body = body
        self._snapshots: OrderedDict[Structure, list[Snapshot]] = OrderedDict()
        self._instances: OrderedDict[Any, Instance] = OrderedDict()
        self._recompiles = Recompiles(body, name)

    def snapshot(self, structure: Structure) -> tuple[Snapshot, Sequence[torch.Tensor]]:
        """With the tensors that the state holds now."""
        with COMPILING:
            for snapshot in self._snapshots.get(structure, ()):
                if (captured := snapshot.state.current()) is not None:
                    return snapshot, captured
            arguments = self._body.statics(structure)
            objects = {name: value for name, value in arguments.items() if has_objects(flatten(value, [], None))}
            snapshot = Snapshot(find_state(self._body, objects))
            self._snapshots[structure] = [snapshot, *self._snapshots.pop(structure, [])[: _MOST_STATES - 1]]
            _trim(self._snapshots, _MOST_STRUCTURES)
            # An object made for one call, such as a batch, must not be kept for long, with its tensors.
            for stale in [key for key in self._snapshots if has_objects(key)][:-MOST_OBJECTS]:
                del self._snapshots[stale]
            return snapshot, [read.value for read in snapshot.state.tensor_reads]

    def find(
        self, arguments: Arguments, snapshot: Snapshot, captured: Sequence[torch.Tensor], settings: Settings
    ) -> tuple[Trace, Instance]:
        with COMPILING, rare_collections():
            known = snapshot.traces.setdefault((settings, *map(kind_of, arguments.tensors)), [])
            for found in known:
                if (values := found.sizes_for(found.inputs(arguments.tensors, captured), arguments.floats)) is not None:
                    break
            else:
                found = trace(
                    self._body,
                    arguments.structure,
                    arguments.tensors,
                    arguments.floats,
                    snapshot.state,
                    captured,
                    settings,
                )
                values = found.sizes_for(found.inputs(arguments.tensors, captured), arguments.floats)
                assert values is not None, "a trace does not hold for the call that made it"
                if snapshot.state.current() is not None:  # else the body changed what it reads, and must run again
                    known[:] = [found, *known[: _MOST_TRACES - 1]]
                self._recompiles.note(arguments.structure, snapshot.state, found)
            if not all(type(value) is int for value in values.values()):
                return found, Instance(found.program, values)
            instance = self._instances.setdefault((found.program, *values.items()), Instance(found.program, values))
            _trim(self._instances, _MOST_INSTANCES)
            return found, instance


def _trim(entries: OrderedDict[Any, Any], limit: int) -> None:
    if len(entries) > limit:
        entries.popitem(last=False)
