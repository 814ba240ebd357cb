"""Finding, or making, the trace that holds for a call."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from opwright.compiler.lock import COMPILING, rare_collections
from opwright.ir.definitions import program
from opwright.ir.sizes import SizeValues
from opwright.ops.calls.arguments import Arguments, settings_for
from opwright.ops.calls.autograd import apply
from opwright.ops.calls.complex_tensors import real_views
from opwright.ops.calls.instance import Instance
from opwright.ops.calls.recompiles import Recompiles
from opwright.ops.calls.sharing import twins_of
from opwright.ops.calls.trace_cache import Match, TraceCache
from opwright.ops.tensor_kinds import device_of, draw_seed, is_ordinary
from opwright.runtime.bounded_cache import BoundedCache
from opwright.torch_internals import hiding_idle_assignments
from opwright.trace.body import Body
from opwright.trace.guards.observer import Observer
from opwright.trace.guards.search import StateSearch
from opwright.trace.state import Read, State
from opwright.trace.symbolic import Symbolic
from opwright.trace.tracer import Settings, Trace, Tracer
from opwright.trace.trees import Structure, flatten, has_objects

_MOST_STRUCTURES = 256
_MOST_OBJECTS = 8
_MOST_STATES = 8
_MOST_INSTANCES = 512


@dataclass(eq=False)
class Snapshot:
    """One value of the state that a body reads, and the traces made under it."""

    search: StateSearch  # which each trace may add to
    traces: TraceCache = field(default_factory=TraceCache)
    unsteady: list[Read] = field(default_factory=list)
    is_sound: bool = True  # False if a trace stopped in the middle of adding to the search

    @property
    def state(self) -> State:
        return self.search.state


@dataclass(frozen=True)
class ResolvedCall:
    """Everything that a call comes to, short of running it."""

    structure: Structure
    floats: tuple[float, ...]
    snapshot: Snapshot
    settings: Settings
    trace: Trace
    instance: Instance
    inputs: list[Any]  # a random seed that is yet to be drawn is None
    is_reusable: bool  # False if the body must run again at the next call

    def seeded_inputs(self) -> list[torch.Tensor]:
        return [draw_seed(self.settings.device) if tensor is None else tensor for tensor in self.inputs]


class Traces:
    def __init__(self, body: Body, name: str) -> None:
        self._body = body
        self._snapshots: BoundedCache[Structure, list[Snapshot]] = BoundedCache(_MOST_STRUCTURES)
        self._instances: BoundedCache[Any, Instance] = BoundedCache(_MOST_INSTANCES)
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
            snapshot = Snapshot(StateSearch(self._body, objects, early))
            self._snapshots.remember(structure, [snapshot, *self._snapshots.get(structure, [])[: _MOST_STATES - 1]])
            forget_stale_objects(self._snapshots, lambda structure: structure)
            return snapshot, [read.value for read in snapshot.state.tensor_reads]

    def resolve(self, arguments: Arguments, state: tuple[Snapshot, Sequence[Any]] | None = None) -> ResolvedCall:
        """`state` stands for the present snapshot and its tensors."""
        snapshot, captured = state or self.snapshot(arguments.structure)
        settings = settings_for(arguments.tensors or captured[:1])
        with COMPILING, rare_collections():
            captured = _with_newer_tensors(captured, snapshot.state)
            match, is_reusable = snapshot.traces.find(arguments, settings, captured), True
            if match is None:
                match, is_reusable = self._trace(arguments, snapshot, captured, settings)
                if is_reusable:
                    snapshot.traces.add(arguments, settings, match.trace)
                self._recompiles.note(arguments.structure, snapshot.state, match.trace)
            instance = self._instance(match.trace, match.values)
        device_of([tensor for tensor in match.inputs if tensor is not None])
        if match.trace.updates and (twins := _twins(match, arguments)) != arguments.twins:
            return self.resolve(replace(arguments, twins=twins), (snapshot, captured))
        return ResolvedCall(
            arguments.structure, arguments.floats, snapshot, settings, match.trace, instance, match.inputs, is_reusable
        )

    def _trace(
        self, arguments: Arguments, snapshot: Snapshot, captured: Sequence[torch.Tensor], settings: Settings
    ) -> tuple[Match, bool]:
        """With whether later calls may use it."""
        was_sound, snapshot.is_sound = snapshot.is_sound, False
        observer = Observer(snapshot.search)
        before = snapshot.state.tensors()
        captured = _with_newer_tensors(captured, snapshot.state)
        tracer = Tracer(arguments.floats, snapshot.state, captured, settings, observer, dict(arguments.twins))
        with hiding_idle_assignments(), observer:
            found = tracer.trace(self._body, arguments.structure, arguments.tensors)
        observer.finish()
        snapshot.is_sound = was_sound
        _, inputs, values = Match.of(found, arguments, tracer.captured)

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
        return Match(found, inputs, values), is_reusable

    def _instance(self, found: Trace, values: SizeValues) -> Instance:
        if not all(type(value) is int for value in values.values()):
            return Instance(found.program, values)
        key = found.program, *values.items()
        return self._instances.get(key) or self._instances.remember(key, Instance(found.program, values))


def _twins(match: Match, arguments: Arguments) -> tuple[tuple[int, int], ...]:
    """Those that the trace was made for, and any more that it shows to matter."""
    assert match.trace.updates is not None
    count = len(arguments.tensors)
    positions = [*range(count), *(count + (slot or 0) for slot in match.trace.extras)]
    found = twins_of(match.inputs, match.trace.updates.slots)
    twins = dict(arguments.twins)
    twins |= {positions[slot]: twins.get(positions[first], positions[first]) for slot, first in found.items()}
    return tuple(sorted(twins.items()))


def forget_stale_objects(cache: dict[Any, Any], structure_of: Callable[[Any], Structure]) -> None:
    """An object made for one call, such as a batch, must not be kept for long, with its tensors."""
    keys = [key for key in list(cache) if has_objects(structure_of(key))]
    newest = list(dict.fromkeys(map(structure_of, reversed(keys))))[:_MOST_OBJECTS]
    for key in keys:
        if structure_of(key) not in newest:
            cache.pop(key, None)


def _with_newer_tensors(captured: Sequence[torch.Tensor], state: State) -> list[torch.Tensor]:
    """Add those that the state has gained since `captured` was read."""
    return [*captured, *(read.value for read in state.tensor_reads[len(captured) :])]


def _fill_in(
    kept: Sequence[Symbolic], found: Trace, values: SizeValues, floats: Sequence[float], inputs: list[torch.Tensor]
) -> None:
    """Compute the tensors that a body has kept, as in a cache that it fills on its first run."""
    outputs = [(tensor, output) for tensor in kept if (output := tensor.final_definition()) is not None]
    if outputs and all(map(is_ordinary, inputs)):
        context = outputs[0][0].cell.last_value.context
        declared = map(context.resolved(context.inputs).__getitem__, context.inputs)
        instance = Instance(program(declared, [output for _, output in outputs]), values)
        views = real_views(inputs)
        for (tensor, _), real in zip(outputs, apply(instance, tuple(map(float, floats)), views), strict=True):
            tensor.turn_into(tensor.copied_from(real))
