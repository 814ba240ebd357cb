import os
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from distributed.ranks import DIED, on_ranks

from opwright import collectives, sharded
from opwright.collectives import CollectiveError

gather = collectives.all_gather_cross_replica
all_reduce = collectives.all_reduce_cross_replica_sum


def checking():
    return mock.patch.dict(os.environ, OPWRIGHT_CHECK_COLLECTIVES="1")


def impatient_group():
    dist.barrier()
    return dist.new_group(timeout=timedelta(seconds=2))


@on_ranks(2)
def test_bad_arguments_raise_before_any_communication(size):
    if dist.get_rank() != 0:
        return  # Rank 0 is on its own, so a call that communicated would not raise these errors.
    x, odd = torch.ones(4, 4), torch.ones(3, 4)
    matmuls = [getattr(sharded, name) for name in sharded.__all__ if name.endswith("matmul")]
    cases = [
        (ValueError, "size 3, which does not divide", collectives.all_to_all_single_cross_replica, odd, 2),
        (ValueError, "size 3, which does not divide", collectives.reduce_scatter_cross_replica, odd, 2),
        (ValueError, "no axis 0", collectives.reduce_scatter_cross_replica, x[0, 0], 2),
        (TypeError, "must be an int", gather, x, 2.0),
        (TypeError, "must be a tensor", gather, [1.0], 2),
        (TypeError, "dense", gather, x.to_sparse(), 2),
        (TypeError, "must be a ProcessGroup", gather, x, 2, [0, 1]),
        (TypeError, "cannot hold a sum", all_reduce, x.bool(), 2),
        (TypeError, "group=", all_reduce, x, 2, dist.group.WORLD),
        (ValueError, "divisor of 4", sharded.rowcolrow_sharded_matmul, x, x, 2, 3),
        (ValueError, "divisor of 4", sharded.rowcolrow_sharded_matmul, x, x, 2, 0),
        (TypeError, "num_chunks must be an int", sharded.rowcolrow_sharded_matmul, x, x, 2, dist.group.WORLD),
        (ValueError, "out_features is 3", sharded.ColumnParallelLinear, 4, 3, 2),
        (ValueError, "in_features is 3", sharded.RowParallelLinear, 3, 4, 2),
        (ValueError, "group's size is 2", sharded.RowParallelLinear, 4, 4, 4),
        (TypeError, "takes a torch.nn.Linear", sharded.RowParallelLinear.from_linear, torch.nn.ReLU(), 2),
        (TypeError, "function first", sharded.ring_reduce, x, x, x),
        (TypeError, "nothing to send", sharded.ring_reduce, torch.sum, x),
        (TypeError, r"sharded\[1\] must be a tensor", sharded.ring_reduce, torch.mm, x, x, 2),
        (ValueError, "one device", sharded.ring_reduce, torch.mm, x, x.to("meta")),
        (ValueError, "Choose one of", lambda: sharded.ring_reduce(torch.mm, x, x, combine="mean")),
    ]
    for name in set(collectives.__all__) - {"CollectiveError"}:
        cases.append((ValueError, "is 4, but the group's size is 2", getattr(collectives, name), x, 4))
    for matmul in matmuls:
        cases.append((ValueError, "is 1, but the group's size is 2", matmul, x, x, 1))
        cases.append((ValueError, r"\(4, 4\).*\(3, 4\)", matmul, x, odd, 2))
        cases.append((TypeError, "one dtype", matmul, x, x.double(), 2))
        cases.append((ValueError, "one device", matmul, x, x.to("meta"), 2))
    for error, message, function, *arguments in cases:
        with pytest.raises(error, match=message):
            function(*arguments)


@on_ranks(3)
def test_the_others_raise_when_a_rank_dies(size):
    group = impatient_group()
    dist.barrier()
    if dist.get_rank() == 2:
        os._exit(DIED)
    with pytest.raises(CollectiveError, match="another rank died"):
        all_reduce(torch.ones(5), size, group=group)


@on_ranks(3)
def test_the_others_raise_when_a_rank_never_calls(size):
    group = impatient_group()
    if dist.get_rank() != 2:
        with pytest.raises(CollectiveError, match="never made this call"):
            sharded.rowcolrow_sharded_matmul(torch.ones(2, 2), torch.ones(2, 2), size, group=group)
    dist.barrier()  # Keeps the absent rank's sockets open, so that only the timeout can end the wait.


@on_ranks(2)
def test_mismatched_shapes_raise_rather_than_fill_part_of_the_result(size):
    group = impatient_group()
    with pytest.raises(CollectiveError, match="OPWRIGHT_CHECK_COLLECTIVES=1"):
        gather(torch.ones(3 + dist.get_rank()), size, group=group)
    dist.barrier()


@on_ranks(3, 4)
def test_checking_names_the_odd_rank_and_leaves_the_group_usable(size):
    rank, x = dist.get_rank(), torch.ones(2, 6)
    with checking():
        with pytest.raises(CollectiveError, match=r"rank 1 called all_gather with shape \(6, 2\).*other.*\(2, 6\)"):
            gather(x.T if rank == 1 else x, size)
        with pytest.raises(CollectiveError, match=r"rank 0 called all_reduce .*float64, but"):
            all_reduce(x.double() if rank == 0 else x, size)
        with pytest.raises(CollectiveError, match=r"rank 2 called all_reduce .*, but .* all_gather"):
            (all_reduce if rank == 2 else gather)(x, size)
        with pytest.raises(CollectiveError, match=r"rank 2 called rowcolrow_sharded_matmul with num_chunks=3"):
            sharded.rowcolrow_sharded_matmul(x, x.T, size, 3 if rank == 2 else 2)
        with pytest.raises(CollectiveError, match=r"rank 1 called all_reduce with shape \(1, 6\)"):
            all_reduce(x[: 1 if rank == 1 else 2].clone().requires_grad_(), size, True).sum().backward()
        torch.testing.assert_close(all_reduce(x, size), size * x)
