"""The public collectives. In each, R is `replication_factor`, which must equal the size of `group`."""

from torch import Tensor
from torch.distributed import ProcessGroup

from opwright.collectives.arguments import require_dense, require_divisible_rows, require_summable
from opwright.collectives.autograd import apply_map
from opwright.collectives.replicas import expect_replicas


def all_gather_cross_replica(x: Tensor, replication_factor: int, group: ProcessGroup | None = None) -> Tensor:
    """Stacks every rank's `x` to (R, *x.shape).

    Backward is a reduce-scatter, so the loss is the sum of the ranks' losses.
    """
    require_dense("x", x)
    return apply_map(x, "gather", expect_replicas(replication_factor, group))


def all_gather_cross_replica_identical_grads_in(
    x: Tensor, replication_factor: int, group: ProcessGroup | None = None
) -> Tensor:
    """Stacks every rank's `x` to (R, *x.shape), for when all ranks go on to compute the same loss.

    Backward takes this rank's slice of the gradient, without communication, so that loss counts once.
    """
    require_dense("x", x)
    return apply_map(x, "gather_replicated", expect_replicas(replication_factor, group))


def all_reduce_cross_replica_sum(
    x: Tensor, replication_factor: int, insert_in_grad_graph: bool = False, group: ProcessGroup | None = None
) -> Tensor:
    """Sums `x` over the ranks. Backward is the identity, so a loss that every rank computes from it counts once.

    With `insert_in_grad_graph` the two change places: the result is a copy of `x`, and backward sums the gradient over
    the ranks. That is for a replicated tensor on its way into work that is split between them.
    """
    require_summable("x", x)
    if isinstance(insert_in_grad_graph, ProcessGroup):
        raise TypeError("The third argument is insert_in_grad_graph. Pass the process group as `group=`.")
    return apply_map(x, "copy" if insert_in_grad_graph else "sum", expect_replicas(replication_factor, group))


def all_to_all_single_cross_replica(x: Tensor, replication_factor: int, group: ProcessGroup | None = None) -> Tensor:
    """Splits axis 0 into R parts, sends part i to rank i, and joins the parts received in rank order.

    The result has the shape of `x`. Backward is the same exchange.
    """
    require_dense("x", x)
    replicas = expect_replicas(replication_factor, group)
    require_divisible_rows(x, replicas)
    return apply_map(x, "all_to_all", replicas)


def reduce_scatter_cross_replica(x: Tensor, replication_factor: int, group: ProcessGroup | None = None) -> Tensor:
    """Sums `x` over the ranks and returns this rank's part of axis 0: (R * n, ...) -> (n, ...).

    Backward is an all-gather.
    """
    require_summable("x", x)
    replicas = expect_replicas(replication_factor, group)
    require_divisible_rows(x, replicas)
    return apply_map(x.unflatten(0, (replicas.size, x.shape[0] // replicas.size)), "scatter_sum", replicas)
