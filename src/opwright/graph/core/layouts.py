"""How a variable's array on the host is shared out among the replicas."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opwright.graph.core.groupings import ReplicaGrouping, is_count
from opwright.graph.core.specs import TensorSpec
from opwright.graph.errors import mistake


@dataclass(frozen=True)
class Layout:
    """Each group has one value of `shape`. With `shards`, that is flattened, padded with zeros, and cut into so many.

    A group's replicas take the shards in turn, starting again after the last.
    """

    shape: tuple[int, ...]
    grouping: ReplicaGrouping
    shards: int | None = None
    reads_every_replica: bool = False

    @property
    def host_shape(self) -> tuple[int, ...]:
        return with_first_axis(self.grouping.num_groups, self.shape)

    @property
    def read_shape(self) -> tuple[int, ...]:
        return with_first_axis(self.grouping.num_replicas, self.shape) if self.reads_every_replica else self.host_shape

    @property
    def part_shape(self) -> tuple[int, ...]:
        return (shard_size(self.shape, self.shards),) if self.shards else self.shape

    @property
    def is_split(self) -> bool:
        """Whether reading it takes every replica."""
        return self.read_shape != self.shape or (self.shards or 1) > 1

    def is_first_holder(self, replica: int) -> bool:
        return self.grouping.locate(replica)[1] < (self.shards or 1)

    def part(self, array: np.ndarray, replica: int) -> np.ndarray:
        """The replica's own, from an array of `host_shape` or `read_shape`. It is a view unless it is padded."""
        group, position = self.grouping.locate(replica) if self.is_split else (0, 0)
        if array.shape != self.shape:
            array = array[group if array.shape == self.host_shape else replica, ...]
        if not self.shards:
            return array
        (size,) = self.part_shape
        shard = array.reshape(-1)[position % self.shards * size :][:size]
        return shard if len(shard) == size else np.pad(shard, (0, size - len(shard)))

    def joined(self, parts: np.ndarray) -> np.ndarray:
        """An array of `read_shape`, from every replica's part. Each group's first replicas speak for it."""
        shards = self.shards or 1
        if self.reads_every_replica:
            places = map(self.grouping.locate, range(self.grouping.num_replicas))
            holders = [self.grouping.groups[group][at - at % shards :][:shards] for group, at in places]
        else:
            holders = [group[:shards] for group in self.grouping.groups]
        values = parts[np.array(holders)].reshape(len(holders), shards * parts[0].size)
        return np.ascontiguousarray(values[:, : math.prod(self.shape)]).reshape(self.read_shape)


def with_first_axis(count: int, shape: Sequence[int]) -> tuple[int, ...]:
    return (count, *shape) if count > 1 else tuple(shape)


def shard_size(shape: Sequence[int], shards: int) -> int:
    return -(-math.prod(shape) // shards)


def shard_count(shard_over: Any, grouping: ReplicaGrouping) -> int:
    """None stands for a whole group."""
    count = grouping.group_size if shard_over is None else shard_over
    if not is_count(count) or grouping.group_size % count:
        raise mistake(f"shard_over must divide the size of a group, {grouping.group_size}, but is {count!r}.")
    return int(count)


def shards_of(spec: TensorSpec, grouping: ReplicaGrouping) -> int:
    """How many replicas of a group share the tensor that `spec` is a shard of."""
    for shards in range(1, grouping.group_size + 1):
        if grouping.group_size % shards == 0 and spec.shape == (shard_size(spec.meta_shape, shards),):
            return shards
    raise mistake(
        f"{spec} is no shard of {spec.meta_shape} in groups of {grouping.group_size}. "
        "Pass the replica_grouping that it was sharded in."
    )


def shape_in_group(host_shape: tuple[int, ...], grouping: ReplicaGrouping) -> tuple[int, ...]:
    count = grouping.num_groups
    if count > 1 and host_shape[:1] != (count,):
        raise mistake(f"data for {count} groups of replicas needs a first axis of {count}, but is {host_shape}.")
    return host_shape[1:] if count > 1 else host_shape
