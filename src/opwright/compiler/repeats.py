"""Generating code once for kernels that differ only in their arguments, as those for a list of tensors do."""

import itertools
from collections.abc import Hashable, Mapping
from dataclasses import fields, is_dataclass, replace
from typing import Any, NamedTuple, Protocol

from opwright.ir.expressions import Scalar
from opwright.ir.index import Index, Size, index
from opwright.ir.kernel.nodes import Buffer, Kernel
from opwright.ir.node import Node, postorder, rewrite
from opwright.runtime.launch_plan import CKernel, KernelLaunch
from opwright.schedule.record import Schedule


class Scheduled(Protocol):
    kernel: Kernel
    schedule: Schedule
    on_host: frozenset[int]
    split_counts: Mapping[Size, Index]

    @property
    def launch(self) -> KernelLaunch: ...


class _Arguments(NamedTuple):
    """In the order of their first use."""

    slots: list[int]
    symbols: list[Size | Scalar]


class SharedLaunches:
    """For the kernels of one program."""

    def __init__(self) -> None:
        self._outlines: dict[Hashable, Scheduled | None] = {}  # the first kernel of each, until there is a second
        self._known: dict[Hashable, tuple[Scheduled, _Arguments]] = {}

    def of(self, scheduled: Scheduled) -> KernelLaunch:
        outline = scheduled.schedule.strategy, len(scheduled.kernel.nodes), len(scheduled.kernel.writes)
        if (first := self._outlines.setdefault(outline, scheduled)) is scheduled:
            return scheduled.launch
        if first is not None:
            self._outlines[outline] = None
            self._shared(first)
        return self._shared(scheduled)

    def _shared(self, scheduled: Scheduled) -> KernelLaunch:
        parts = replace(scheduled.kernel, split_count=None), scheduled.schedule
        nodes = postorder(_nodes_in(parts))
        slots = list(dict.fromkeys(node.slot for node in nodes if isinstance(node, Buffer)))
        own = _Arguments(slots, [node for node in nodes if isinstance(node, Size | Scalar)])
        if not scheduled.split_counts.keys().isdisjoint(own.symbols):  # its buffers' spans hold other kernels' sizes
            return scheduled.launch
        names = [Size(f"s{n}") if isinstance(symbol, Size) else Scalar(n) for n, symbol in enumerate(own.symbols)]
        key = _renamed(parts, own, _Arguments(list(range(len(slots))), names)), *(n in scheduled.on_host for n in slots)
        model, theirs = self._known.setdefault(key, (scheduled, own))
        return scheduled.launch if model is scheduled else _moved(model.launch, theirs, own)


def _moved(launch: KernelLaunch, old: _Arguments, new: _Arguments) -> KernelLaunch:
    slots, code = dict(zip(old.slots, new.slots, strict=True)), launch.code
    if isinstance(code, CKernel):
        buffers, by_value, packed = (
            tuple(map(slots.__getitem__, s)) for s in (code.buffers, code.by_value, code.packed)
        )
        code = replace(code, buffers=buffers, by_value=by_value, packed=packed)
    known = _rewritten(_nodes_in(launch), old, new)
    return replace(
        launch,
        code=code,
        buffers={slots[slot]: replace(use, span=known[use.span]) for slot, use in launch.buffers.items()},
        scalars=tuple(known[scalar] for scalar in launch.scalars),
        integers=tuple(known[integer] for integer in launch.integers),
        tasks=known[launch.tasks],
        work=known[launch.work],
        scratch_bytes=launch.scratch_bytes and known[launch.scratch_bytes],
    )


def _rewritten(nodes: list[Node], old: _Arguments, new: _Arguments) -> dict[Any, Any]:
    slots = dict(zip(old.slots, new.slots, strict=True))
    given = {a: index(b) if isinstance(b, Size) else b for a, b in zip(old.symbols, new.symbols, strict=True)}
    return rewrite(nodes, lambda _, n: type(n)(slots[n.slot], *n.fields[1:]) if isinstance(n, Buffer) else n, given)


def _renamed(record: Any, old: _Arguments, new: _Arguments) -> Hashable:
    known = _rewritten(_nodes_in(record), old, new)

    def frozen(item: Any) -> Hashable:
        if isinstance(item, Node):
            return known[item]
        if (items := _items(item)) is None:
            return item
        return (frozenset if isinstance(item, frozenset | Mapping) else tuple)(map(frozen, items))

    return frozen(record)


def _nodes_in(item: Any) -> list[Node]:
    if isinstance(item, Node):
        return [item]
    return list(itertools.chain.from_iterable(map(_nodes_in, _items(item) or ())))


def _items(item: Any) -> list[Any] | None:
    if is_dataclass(item):
        return [getattr(item, field.name) for field in fields(item)]
    return (
        list(item.items() if isinstance(item, Mapping) else item)
        if isinstance(item, tuple | frozenset | Mapping)
        else None
    )
