"""Copy elision for remote buffers on the CPU, whose memory is the host's: a loaded tensor becomes the entry itself.

    x = load(buffer, n); ... read x ...                           x is the entry
    x = load(buffer, n); ... update x ...; store(buffer, n, x)    x is the entry, and the store is dropped

No program can tell, provided that nothing else touches the buffer until the last use of x.
"""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace

from opwright.graph.core.tensors import Constant, Stored
from opwright.graph.running.linking import Step
from opwright.graph.running.memory import PlannedTensor
from opwright.graph.running.remote_memory import Loan, RemoteMemory


def without_remote_copies(
    steps: Sequence[Step], stored: Mapping[Stored, PlannedTensor], remote: RemoteMemory
) -> list[Step]:
    numbers = {buffer: t.data.item() for t, buffer in stored.items() if isinstance(t, Constant) and t.nelms == 1}
    return _elided(steps, Counter(buffer for step in _flattened(steps) for buffer in step.buffers), numbers, remote)


def _elided(
    steps: Sequence[Step], uses: Counter[PlannedTensor], numbers: Mapping[PlannedTensor, Hashable], remote: RemoteMemory
) -> list[Step]:
    """`uses` counts over the whole program, and `numbers` has the constants that may be entries."""
    timeline, dropped = _Timeline(steps), set()
    result = [replace(s, bodies=[_elided(body, uses, numbers, remote) for body in s.bodies]) for s in steps]
    for start, load in enumerate(steps):
        if load.access is None or not load.writes:
            continue
        entry, value = load.buffers
        used = timeline.uses[value]
        if used[0] != start or len(used) != uses[value]:  # it lives beyond this body
            continue
        others = _between(timeline.accesses[load.access.buffer], start, used[-1])
        updates = _between(timeline.writes[value], start, used[-1])
        if others:
            store = steps[end := others[0]]
            if len(others) > 1 or store.access is None or store.writes or store.buffers[1] is not value:
                continue
            is_same_entry = numbers.get(entry, entry) == numbers.get(store.buffers[0], store.buffers[0])
            if not is_same_entry or _between(timeline.writes[entry], start, end) or max(updates, default=0) > end:
                continue
            dropped.add(end)
        elif updates:
            continue
        result[start] = replace(load, function=Loan(remote[load.access.buffer], is_updated=bool(others)))
    return [step for position, step in enumerate(result) if position not in dropped]


class _Timeline:
    """The positions of the steps that touch each buffer. A loop or a branch stands for all that is in it."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self.uses: dict[PlannedTensor, list[int]] = defaultdict(list)
        self.writes: dict[PlannedTensor, list[int]] = defaultdict(list)
        self.accesses: dict[Hashable, list[int]] = defaultdict(list)
        for position, outer in enumerate(steps):
            for step in _flattened([outer]):
                for buffer in step.buffers:
                    self.uses[buffer].append(position)
                for buffer in step.writes:
                    self.writes[buffer].append(position)
                if step.access:
                    self.accesses[step.access.buffer].append(position)


def _between(positions: list[int], after: int, last: int) -> list[int]:
    return positions[bisect_right(positions, after) : bisect_right(positions, last)]


def _flattened(steps: Sequence[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        for body in step.bodies:
            yield from _flattened(body)
