"""Which processes take part in a call, and this one's place among them."""

from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from opwright.collectives.torch_internals import group_named


@dataclass(frozen=True)
class Replicas:
    """A process group (None for the default one), its size, and this process's rank within it."""

    group: dist.ProcessGroup | None
    size: int
    rank: int

    @property
    def name(self) -> str:
        """Stands for the group in a compiled graph, which can hold a string but not a process group."""
        return "" if self.group is None else self.group.group_name

    def peer(self, distance: int) -> int:
        """The rank `distance` places further round the ring."""
        return (self.rank + distance) % self.size

    def __deepcopy__(self, memo: dict[int, Any]) -> "Replicas":
        # A process group cannot be copied, and a copy of a layer should talk to the same processes.
        return self


def replicas_of(group: dist.ProcessGroup | None) -> Replicas:
    """The members of `group`, or of the default group, or this process alone if there is no such thing."""
    if group is None and not dist.is_initialized():
        return Replicas(None, 1, 0)
    if group is not None and not isinstance(group, dist.ProcessGroup):
        if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
            raise ValueError("This process is not a member of `group`. Make the call only on the group's own ranks.")
        raise TypeError(
            f"`group` must be a ProcessGroup or None, not {type(group).__name__}. "
            "Make one with torch.distributed.new_group or DeviceMesh.get_group."
        )
    return Replicas(group, dist.get_world_size(group), dist.get_rank(group))


def replicas_named(name: str) -> Replicas:
    """The inverse of `Replicas.name`."""
    return replicas_of(group_named(name) if name else None)


def expect_replicas(replication_factor: int, group: dist.ProcessGroup | None) -> Replicas:
    """The members of `group`, of whom there must be `replication_factor`."""
    if not isinstance(replication_factor, int) or isinstance(replication_factor, bool):
        raise TypeError(
            f"replication_factor must be an int, the size of the group, not {type(replication_factor).__name__}."
        )
    replicas = replicas_of(group)
    if replication_factor == replicas.size:
        return replicas
    if not dist.is_initialized():
        raise ValueError(
            f"replication_factor is {replication_factor}, but there is no process group, so there is one replica. "
            "Pass 1, or launch with torchrun and call torch.distributed.init_process_group first."
        )
    raise ValueError(
        f"replication_factor is {replication_factor}, but the group's size is {replicas.size}. "
        "Pass torch.distributed.get_world_size(group), or pass the group that you meant as `group`."
    )
