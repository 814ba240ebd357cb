"""Partitions of the replicas into groups of one size."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from opwright.graph.errors import mistake


@dataclass(frozen=True, repr=False)
class ReplicaGrouping:
    """Make one with `ir.replica_grouping`. `groups` lists the replicas of each group, in ascending order."""

    groups: tuple[tuple[int, ...], ...]
    _stride: int | None = field(default=None, compare=False)

    @property
    def num_groups(self) -> int:
        return len(self.groups)

    @property
    def group_size(self) -> int:
        return len(self.groups[0])

    @property
    def num_replicas(self) -> int:
        return self.num_groups * self.group_size

    @property
    def assignment(self) -> list[int]:
        """The group of each replica."""
        return [self.locate(replica)[0] for replica in range(self.num_replicas)]

    @property
    def stride(self) -> int:
        """The distance between the first two replicas of a group."""
        return self._stride or (self.groups[0][1] - self.groups[0][0] if self.group_size > 1 else 1)

    @property
    def is_const(self) -> bool:
        """Whether the stride and the size of a group describe it."""
        fits = self.num_groups % self.stride == 0
        return fits and self == strided(self.num_replicas, self.stride, self.group_size)

    @property
    def const_rg(self) -> "ReplicaGrouping":
        """Itself, because every op takes every grouping."""
        return self

    def transpose(self) -> "ReplicaGrouping":
        """Groups the replicas that have the same position in their groups."""
        return assigned([self.locate(replica)[1] for replica in range(self.num_replicas)])

    def locate(self, replica: int) -> tuple[int, int]:
        """The replica's group, and its position there."""
        return next((number, group.index(replica)) for number, group in enumerate(self.groups) if replica in group)

    def __repr__(self) -> str:
        return f"ReplicaGrouping({list(map(list, self.groups))})"


def strided(replicas: int, stride: Any, group_size: Any) -> ReplicaGrouping:
    if is_count(stride) and group_size is None:
        group_size = replicas // stride
    if not (is_count(stride) and is_count(group_size)) or replicas % (stride * group_size):
        raise mistake(
            f"groups of {group_size!r} with a stride of {stride!r} do not partition {replicas} replicas. "
            "Use ints whose product divides the replication factor, and set that first."
        )
    span = stride * group_size
    starts = [block + offset for block in range(0, replicas, span) for offset in range(stride)]
    return ReplicaGrouping(tuple(tuple(range(start, start + span, stride)) for start in starts), int(stride))


def assigned(assignment: Sequence[int]) -> ReplicaGrouping:
    sizes = Counter(assignment)
    if set(sizes) != set(range(len(sizes))) or len(set(sizes.values())) != 1:
        raise mistake(f"{list(assignment)} must number the groups from 0, and give each as many replicas.")
    return ReplicaGrouping(
        tuple(tuple(replica for replica, own in enumerate(assignment) if own == group) for group in range(len(sizes)))
    )


def is_count(value: Any) -> bool:
    return isinstance(value, int | np.integer) and bool(value > 0)
