"""Running as one of several processes, through `opwright.collectives`."""

import atexit
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.distributed as dist

from opwright import collectives
from opwright.graph.core.groupings import ReplicaGrouping
from opwright.graph.core.nodes import Collective, Exchange
from opwright.graph.core.replicas import launched_replicas
from opwright.graph.errors import mistake

# The subgroups of each default group. Making one takes every process, and it is never freed, so each is made once.
_SUBGROUPS: WeakKeyDictionary[Any, dict[ReplicaGrouping, Any]] = WeakKeyDictionary()


def _leave() -> None:
    """A thread of gloo's that is still at work when the interpreter ends aborts the process."""
    if dist.is_initialized():
        dist.destroy_process_group()


def join(count: int) -> None:
    """Starts torchrun's process group, unless the user has."""
    if count != launched_replicas():
        raise mistake(
            f"the program is for {count} replicas, but {launched_replicas()} processes run it. "
            f"Launch it with `torchrun --nproc-per-node {count}`, or leave replication_factor as it is."
        )
    if not dist.is_initialized():
        dist.init_process_group("gloo")
        atexit.register(_leave)


def process_group(grouping: ReplicaGrouping) -> Any:
    """This replica's. Every replica must first ask for each grouping in the same order."""
    if grouping.num_groups == 1:
        return None
    made = _SUBGROUPS.setdefault(dist.group.WORLD, {})
    if grouping not in made:
        made[grouping], _ = dist.new_subgroups_by_enumeration(list(map(list, grouping.groups)))
    return made[grouping]


def exchange(node: Collective, target: torch.Tensor, source: torch.Tensor) -> None:
    count, group = node.grouping.group_size, process_group(node.grouping)
    match node.exchange:
        case Exchange.ALL_REDUCE | Exchange.SUM_OF_PARTS:
            source = collectives.all_reduce_cross_replica_sum(source.cpu(), count, group=group)
        case Exchange.ALL_GATHER | Exchange.GATHER_OF_PARTS:
            source = collectives.all_gather_cross_replica(source.cpu(), count, group)
        case Exchange.REDUCE_SCATTER:
            source = collectives.reduce_scatter_cross_replica(source.cpu(), count, group)[0]
        case Exchange.OWN_SLICE:
            source = source[node.grouping.locate(dist.get_rank())[1]]
    target.copy_(source)


def from_first_replica(array: np.ndarray) -> np.ndarray:
    shared = np.array(array, order="C")
    dist.broadcast(torch.from_numpy(shared.reshape(-1).view(np.uint8)), 0)
    return shared


def from_every_replica(array: np.ndarray) -> np.ndarray:
    """Stacked on a new first axis."""
    own = torch.from_numpy(np.array(array, order="C"))
    return collectives.all_gather_cross_replica(own, dist.get_world_size()).numpy()


def wait_for_all() -> None:
    dist.barrier()


def on_first_replica(action: Callable[[], None], what: str) -> None:
    """The others wait for it, and fail if it does."""
    is_done = False
    try:
        if dist.get_rank() == 0:
            action()
            is_done = True
    finally:
        is_done = bool(from_first_replica(np.array(is_done)))
    if not is_done:
        raise mistake(f"the first replica failed to {what}. Its own error says why.")
