"""Finding, or making, the trace that holds for a call."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from opwright.compiler.lock import COMPILING, rare_collections
from opwright.ir.definitions import program
from opwright.ir.sizes import SizeValues
from opwright.ops.autograd import apply
from opwright.ops.instance import Instance
from opwright.ops.recompiles import Recompiles
from opwright.ops.tensor_kinds import draw_seed, is_ordinary
from opwright.trace.body import Body
from opwright.trace.guards.observer import Observer
from opwright.trace.guards.search import Search
from opwright.trace.state import Read, State
from opwright.trace.symbolic import Symbolic
from opwright.trace.tracer import Settings, Trace, Tracer, kind_of
from opwright.trace.trees import Structure, flatten, has_objects

_MOST_STRUCTURES = 256
MOST_OBJECTS = 8
_MOST_STATES = 8
_MOST_TRACES = 256
_MOST_INSTANCES = 512


@dataclass(eq=False)
class Snapshot:
    """One value of the state that a body reads, and the traces made under it."""

    search: Search  # which each trace may add to
    traces: dict[Any, list[Trace]] = field(default_factory=dict)
    unsteady: list[Read] = field(default_factory=list)
    is_sound: bool = True  # False if a trace stopped in the middle of adding to the search

    @property
    def state(self) -> State:
        return self.search.state


@dataclass(frozen=True)
class Found:
    trace: Trace
    instance: Instance
    inputs: list[Any]  # a random seed that is yet to be drawn is None
    is_reusable: bool  # False if the body must run again at the next call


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
                if snapshot.is_sound and (captured := snapshot.state.current()) is not None:
                    return snapshot, captured
            arguments = self._body.statics(structure)
            objects = {name: value for name, value in arguments.items() if has_objects(flatten(value, [], None))}
            early = self._snapshots[structure][0].unsteady if structure in self._snapshots else []
            snapshot = Snapshot(Search(self._body, objects, early))
            self._snapshots[structure] = [snapshot, *self._snapshots.pop(structure, [])[: _MOST_STATES - 1]]
            _trim(self._snapshots, _MOST_STRUCTURES)
            # An object made for one call, such as a batch, must not be kept for long, with its tensors.
            for stale in [key for key in self._snapshots if has_objects(key)][:-MOST_OBJECTS]:
                del self._snapshots[stale]
            return snapshot, [read.value for read in snapshot.state.tensor_reads]

    def find(
        self, arguments: Arguments, snapshot: Snapshot, captured: Sequence[torch.Tensor], settings: Settings
    ) -> Found:
        with COMPILING, rare_collections():
            known = snapshot.traces.setdefault((settings, *map(kind_of, arguments.tensors)), [])
            captured = _with_newer_tensors(captured, snapshot.state)
            for found in known:
                inputs = found.inputs(arguments.tensors, captured)
                if (values := found.sizes_for(inputs, arguments.floats)) is not None:
                    return Found(found, self._instance(found, values), inputs, True)
            new = self._trace(arguments, snapshot, captured, settings)
            if new.is_reusable:
                known[:] = [new.trace, *known[: _MOST_TRACES - 1]]
            self._recompiles.note(arguments.structure, snapshot.state, new.trace)
            return new

    def _trace(
        self, arguments: Arguments, snapshot: Snapshot, captured: Sequence[torch.Tensor], settings: Settings
    ) -> Found:
        was_sound, snapshot.is_sound = snapshot.is_sound, False
        observer = Observer(snapshot.search)
        before = snapshot.state.tensors()
        captured = _with_newer_tensors(captured, snapshot.state)
        tracer = Tracer(arguments.floats, snapshot.state, captured, settings, observer)
        found = tracer.trace(self._body, arguments.structure, arguments.tensors)
        observer.finish()
        snapshot.is_sound = was_sound
        inputs = found.inputs(arguments.tensors, tracer.captured)
        values = found.sizes_for(inputs, arguments.floats)
        assert values is not None, "a trace does not hold for the call that made it"

        # A body that changes what it reads must run again, and so must one whose next run would hit what it has cached.
        after, before = snapshot.state.current(), _with_newer_tensors(before, snapshot.state)
        snapshot.unsteady = snapshot.search.unsteady()
        is_reusable = (
            after is not None
            and all(after[slot] is before[slot] for slot in found.extras if slot is not None)
            and not (tracer.has_left_anything and observer.has_filled_a_cache)
            and observer.watch.is_complete
        )
        if tracer.kept_tensors and not is_reusable:
            inputs = [draw_seed(settings.device) if tensor is None else tensor for tensor in inputs]
            _fill_in(tracer.kept_tensors, found, values, arguments.floats, inputs)
        return Found(found, self._instance(found, values), inputs, is_reusable)

    def _instance(self, found: Trace, values: SizeValues) -> Instance:
        if not all(type(value) is int for value in values.values()):
            return Instance(found.program, values)
        instance = self._instances.setdefault((found.program, *values.items()), Instance(found.program, values))
        _trim(self._instances, _MOST_INSTANCES)
        return instance


def _with_newer_tensors(captured: Sequence[torch.Tensor], state: State) -> list[torch.Tensor]:
    """Add those that the state has gained since `captured` was read."""
    return [*captured, *(read.value for read in state.tensor_reads[len(captured) :])]


def _fill_in(
    kept: Sequence[Symbolic], found: Trace, values: SizeValues, floats: Sequence[float], inputs: list[torch.Tensor]
) -> None:
    """Compute the tensors that a body has kept, as in a cache that it fills on its first run."""
    outputs = [(tensor, output) for tensor in kept if (output := tensor.final_definition()) is not None]
    if outputs and all(map(is_ordinary, inputs)):
        instance = Instance(program(found.program.inputs, [output for _, output in outputs]), values)
        for (tensor, _), real in zip(outputs, apply(instance, tuple(map(float, floats)), inputs), strict=True):
            tensor.turn_into(real.clone())


def _trim(entries: OrderedDict[Any, Any], limit: int) -> None:
    if len(entries) > limit:
        entries.popitem(last=False)
