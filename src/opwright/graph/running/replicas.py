"""Running as one of several processes, through `opwright.collectives`."""

from collections.abc import Callable

import torch
import torch.distributed as dist

from opwright import collectives
from opwright.graph.core.replicas import launched_replicas
from opwright.graph.errors import mistake

# Each takes a CPU tensor and the number of replicas.
EXCHANGES: dict[str, Callable[[torch.Tensor, int], torch.Tensor]] = {
    "all_reduce": collectives.all_reduce_cross_replica_sum,
    "all_gather": collectives.all_gather_cross_replica,
    "reduce_scatter": lambda x, count: collectives.reduce_scatter_cross_replica(x, count)[0],
}


def join(count: int) -> None:
    """Starts torchrun's process group, unless the user has."""
    if count != launched_replicas():
        raise mistake(
            f"the program is for {count} replicas, but {launched_replicas()} processes run it. "
            f"Launch it with `torchrun --nproc-per-node {count}`, or leave replication_factor as it is."
        )
    if not dist.is_initialized():
        dist.init_process_group("gloo")


def from_first_replica(tensor: torch.Tensor) -> torch.Tensor:
    shared = tensor.clone()
    dist.broadcast(shared.reshape(-1).view(torch.uint8), 0)
    return shared
