"""Following a dimension of a recurrence's states through the definitions that are computed from them.

A label is one such dimension, wherever it turns up: time, or one along which the lanes of the states never meet. Each
element then reads others only at its own position along the label, so any range of it can be computed alone.
"""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from opwright.ir.definitions import Define, Definition, Scan, Scatter, domain_of
from opwright.ir.index import ONE, ZERO, Axis, Index, Shape, axes_of
from opwright.ir.node import postorder
from opwright.ir.recurrences import RecurrenceResult
from opwright.ir.reductions import Reduce

Place = tuple[Definition, int | Axis]  # a dimension of a result, or an axis of a domain


@dataclass(eq=False)
class Label:
    """A definition that has an axis and no dimension reduces over it. One that has neither is the same all along it."""

    extent: Index
    dims: dict[Definition, int] = field(default_factory=dict)
    axes: dict[Definition, Axis] = field(default_factory=dict)

    @property
    def tensors(self) -> list[Definition]:
        return list(dict.fromkeys([*self.dims, *self.axes]))

    def is_reduced_by(self, tensor: Definition) -> bool:
        return tensor in self.axes and tensor not in self.dims

    def among(self, tensors: Container[Definition]) -> "Label":
        dims = {tensor: dim for tensor, dim in self.dims.items() if tensor in tensors}
        return Label(self.extent, dims, {tensor: axis for tensor, axis in self.axes.items() if tensor in tensors})


def follow(tensor: Definition, label: Label) -> bool:
    """Adds the tensor to the label if it reads those that have it along one axis."""
    found = {
        exact_axis(indices[label.dims[source]], label.extent)
        for source, indices in _reads(tensor)
        if source in label.dims
    }
    axis = found.pop()
    if found or axis is None:
        return False
    if (dim := _written_dim(tensor, axis)) is not None:
        label.dims[tensor] = dim
    elif not _can_accumulate(tensor):
        return False
    label.axes[tensor] = axis
    return True


def lane_labels(
    time: Label, seeds: Iterable[Definition], nexts: Mapping[Definition, Definition], *taken: Label
) -> list[Label]:
    """The `seeds`' other labels, among the definitions that have `time`. `nexts` has each history's next state."""
    tensors = time.tensors
    links: dict[Place, list[Place]] = defaultdict(list)
    broken: set[Place] = set()
    for label in (time, *taken):
        broken.update(label.dims.items(), label.axes.items())
    read = {source for tensor in tensors for source in tensor.sources} | set(nexts.values())

    def link(a: Place, b: Place) -> None:
        links[a].append(b)
        links[b].append(a)

    for tensor in tensors:
        for twin in _twins(tensor, nexts):
            for dim in range(len(tensor.shape)) if twin in time.dims else ():
                link((tensor, dim), (twin, dim))
        if isinstance(tensor, RecurrenceResult):
            broken.add((tensor, tensor.recurrence.along))
            read.update(tensor.recurrence.nexts)
    for tensor in (tensor for tensor in tensors if isinstance(tensor, Define | Scatter | Scan)):
        written = {axis: _written_dim(tensor, axis) for axis in domain_of(tensor)}
        broken.update((tensor, dim) for dim in range(len(tensor.shape)) if dim not in written.values())
        for axis, own in written.items():
            if own is not None:
                link((tensor, axis), (tensor, own))
            elif tensor in read or not _can_accumulate(tensor):
                broken.add((tensor, axis))
        for source, indices in _reads(tensor):
            for dim, position in enumerate(indices) if source in time.dims else ():
                if (exact := exact_axis(position, source.shape[dim])) is None:
                    broken.add((source, dim))
                else:
                    link((source, dim), (tensor, exact))

    labels, seen = [], set[Place]()
    for seed in (
        (tensor, dim) for tensor in seeds for dim, extent in enumerate(tensor.shape) if extent not in (ZERO, ONE)
    ):
        if seed not in seen:
            seen.update(places := postorder([seed], links.__getitem__))
            dims = {tensor: place for tensor, place in places if isinstance(place, int)}
            axes = {tensor: place for tensor, place in places if isinstance(place, Axis)}
            if broken.isdisjoint(places) and len(dims) + len(axes) == len(places):
                labels.append(Label(seed[0].shape[seed[1]], dims, axes))
    return labels


def _twins(tensor: Definition, nexts: Mapping[Definition, Definition]) -> list[Definition]:
    """Those that hold the same state at other steps."""
    if tensor in nexts:
        return [nexts[tensor]]
    if not isinstance(tensor, RecurrenceResult):
        return []
    inner = tensor.recurrence
    return [side[tensor.position] for side in (inner.states, inner.nexts, inner.starts)]


def _reads(tensor: Definition) -> Iterator[tuple[Definition, Shape]]:
    yield from ((load.source, load.indices) for load in tensor.loads)
    if isinstance(tensor, Scatter):
        yield tensor.initial, tensor.indices


def exact_axis(position: Index, extent: Index) -> Axis | None:
    return position.atom if isinstance(position.atom, Axis) and position.atom.extent is extent else None


def _written_dim(tensor: Definition, axis: Axis) -> int | None:
    if isinstance(tensor, Scatter):
        dims = [dim for dim, i in enumerate(tensor.indices) if exact_axis(i, tensor.shape[dim]) is axis]
        return dims[0] if len(dims) == 1 else None
    own = axes_of(tensor.shape)
    is_scanned = isinstance(tensor, Scan) and own[tensor.along] is axis
    return own.index(axis) if axis in own and not is_scanned else None


def _can_accumulate(tensor: Definition) -> bool:
    return isinstance(tensor, Define) and isinstance(tensor.body, Reduce) and not tensor.body.reducer.finds_position
