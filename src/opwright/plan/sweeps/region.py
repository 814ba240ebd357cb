"""Choosing what one sweep computes: the body of a recurrence, and those of its readers that need one step at a time.

A sweep may also replay recurrences that are resumed from checkpoints. It then goes in stretches: it first takes the
replayed steps of a stretch and keeps their states, and then its own, in either direction.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from opwright.ir.definitions import Define, Definition, Scan, Scatter
from opwright.ir.node import postorder
from opwright.ir.recurrences import Checkpoints, History, Recurrence, RecurrenceResult, recurrences_in
from opwright.plan.sweeps.footprint import Footprint
from opwright.plan.sweeps.labels import Label, follow


@dataclass
class Region:
    recurrence: Recurrence
    replays: list[Recurrence]  # in order
    time: Label  # of every definition that is computed from the states, one step at a time
    members: set[Definition] = field(default_factory=set)  # of those, the ones that the sweep can store
    earlier: set[Definition] = field(default_factory=set)  # what needs replayed states of other steps, and goes first
    results: list[Definition] = field(default_factory=list)  # what the rest of the program reads

    @property
    def histories(self) -> list[History]:
        return [history for recurrence in (*self.replays, self.recurrence) for history in recurrence.histories]

    def parts(self, tensor: Definition) -> Sequence[Definition]:
        """What the sweep reads to compute it."""
        if tensor not in self.time.axes and tensor not in self.time.dims:
            return ()
        if not isinstance(tensor, RecurrenceResult):
            return tensor.sources
        own = tensor.recurrence
        if own is self.recurrence or own in self.replays:
            return (*own.histories, *own.opened)
        return (*own.starts, *own.nexts, *own.states)


def histories_in_reach(recurrence: Recurrence, footprint: Footprint) -> list[Recurrence]:
    """The earlier recurrences over the same steps whose states meet its own, with nothing stored on the way."""
    stored, later, inside = footprint.stored, set[Definition](), recurrence.opened_inside
    direct: set[Definition] = set(recurrence.histories)
    for tensor in footprint.program.definitions:
        if (isinstance(tensor, RecurrenceResult) and tensor.recurrence is recurrence) or later & set(tensor.sources):
            later.add(tensor)
        if any(s in direct and (s not in stored or s in inside) for s in tensor.sources):
            direct.add(tensor)

    def parts(tensor: Definition) -> Sequence[Definition]:
        if tensor in direct or tensor in inside:
            return () if tensor in recurrence.histories else tensor.sources
        if isinstance(tensor, History) and tensor not in later and _shares_steps(tensor.recurrence, recurrence):
            return tensor.recurrence.opened if _is_replayable(tensor.recurrence, footprint) else ()
        is_stored = tensor in stored and footprint.fits(tensor, recurrence.length)
        return tensor.sources if isinstance(tensor, Define) and not is_stored and tensor not in later else ()

    roots = [*recurrence.opened, *(tensor for tensor in footprint.program.definitions if tensor in direct)]
    reached = {t.recurrence for t in postorder(roots, parts) if isinstance(t, History) and t not in direct and parts(t)}
    return [found for found in recurrences_in(footprint.program.definitions) if found in reached]


def _shares_steps(other: Recurrence, recurrence: Recurrence) -> bool:
    return other.length is recurrence.length and other.along == recurrence.along


def _is_replayable(recurrence: Recurrence, footprint: Footprint) -> bool:
    return recurrence.is_resumed or not footprint.keeps_history(recurrence)


def region_of(recurrence: Recurrence, footprint: Footprint) -> Region:
    own = [t for t in footprint.program.definitions if isinstance(t, Checkpoints) and t.recurrence is recurrence]
    replays = [found for found in histories_in_reach(recurrence, footprint) if found.is_resumed]
    intervals = [t.interval for t in own] + [r.interval for r in (recurrence, *replays) if r.is_resumed]
    replays = [found for found in replays if found.interval is intervals[0]]
    region = _grown(recurrence, replays, footprint) or _grown(recurrence, [], footprint)
    assert region is not None, "the body of a recurrence reads another step"

    def is_result(tensor: Definition) -> bool:
        if isinstance(tensor, RecurrenceResult) and tensor.recurrence is recurrence:
            return not isinstance(tensor, Checkpoints) or tensor.interval is intervals[0]
        return tensor in region.members

    outside = postorder(footprint.program.outputs, lambda tensor: () if is_result(tensor) else tensor.sources)
    region.results = list(filter(is_result, outside))
    needed = dict.fromkeys(postorder([*recurrence.histories, *region.results], region.parts))
    region.replays = [found for found in region.replays if found.histories[0] in needed]
    region.time = region.time.among(needed)
    return region


def _grown(recurrence: Recurrence, replays: list[Recurrence], footprint: Footprint) -> Region | None:
    """None if some step needs a replayed state of another step."""
    region = Region(recurrence, replays, Label(recurrence.length))
    time, stored, length = region.time, footprint.stored, recurrence.length
    time.dims.update(dict.fromkeys(region.histories, recurrence.along))
    bodies = [tensor for own in (*replays, recurrence) for tensor in own.opened]
    before = set(postorder([*bodies, *recurrence.starts], _sources))
    body = {tensor for own in (*replays, recurrence) for tensor in own.opened_inside}
    nested = set(recurrences_in(body)) - {recurrence, *replays}
    heavy = {h for own in (*replays, recurrence) if _is_replayable(own, footprint) for h in own.histories}
    sizes = {history.numel for history in recurrence.histories}
    late: set[Definition] = set()  # what is known only when the sweep is over

    for tensor in postorder([*bodies, *footprint.program.outputs], _sources):
        if tensor in time.dims:
            continue
        is_inner = isinstance(tensor, RecurrenceResult) and tensor.recurrence in nested
        is_own = is_inner or tensor in recurrence.opened_inside
        if isinstance(tensor, RecurrenceResult) and tensor.recurrence is recurrence:
            late.add(tensor)
        if not any(source in time.dims or source in late for source in tensor.sources):
            continue
        is_heavy = not heavy.isdisjoint(tensor.sources)
        is_wanted = tensor in body or is_inner or tensor not in stored or is_heavy
        is_wanted |= isinstance(tensor, Define) and not tensor.is_reduction and tensor.numel in sizes
        is_local = is_wanted and late.isdisjoint(tensor.sources) and _follows_time(tensor, time, is_inner)
        if tensor in before and not is_own:
            if tensor in time.dims:
                heavy.add(tensor)
            elif tensor in stored and tensor not in body:
                region.earlier.add(tensor)
                time.axes.pop(tensor, None)
            else:
                late.add(tensor)
            continue
        if is_local and (tensor in stored or tensor in recurrence.opened or tensor not in time.dims):
            region.members.add(tensor)
        if tensor not in time.dims:
            late.add(tensor)
        elif is_heavy and not (tensor in region.members and footprint.fits(tensor, length)):
            heavy.add(tensor)
    return region if late.isdisjoint(bodies) else None


def _sources(tensor: Definition) -> Sequence[Definition]:
    return tensor.sources


def _follows_time(tensor: Definition, time: Label, is_inner: bool) -> bool:
    if isinstance(tensor, Define | Scatter | Scan):
        return follow(tensor, time)
    if not is_inner:
        return False
    assert isinstance(tensor, RecurrenceResult)
    inner, along = tensor.recurrence, next(time.dims[source] for source in tensor.sources if source in time.dims)
    along = min(along, inner.along - 1)
    time.dims.update(dict.fromkeys([tensor, *inner.states], along))
    others = [part for part in inner.inside if part not in time.dims]
    return all(_follows_time(part, time, True) for part in others)
