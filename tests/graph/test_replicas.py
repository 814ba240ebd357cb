"""Collectives between real processes."""

import numpy as np
import torch.distributed as dist
from distributed.ranks import on_ranks
from graph.programs import assert_all_close, evaluate, weights_like, with_gradients

import opwright.graph as popxl
from opwright.graph.ops import collectives


def exchanges(x):
    return [
        *(collectives.replicated_all_reduce(x, op) for op in ("add", "mean", "square_add", "max", "mul")),
        collectives.replicated_all_gather(x, 1),
        collectives.replicated_all_gather(x, output_shape="concat"),
        collectives.replicated_reduce_scatter(x),
        collectives.replicated_all_reduce_(x * 2),
    ]


def check_exchanges(size, rank):
    each = np.float32([[1, -2, 3], [4, 5, -6]])[:size]
    total, part = each.sum(0), np.array_split(np.pad(each.sum(0), (0, -3 % size)), size)[rank]
    expected = [total, each.mean(0), (each**2).sum(0), each.max(0), each.prod(0), each.T, each.ravel(), part, 2 * total]
    assert_all_close(evaluate(exchanges, each[rank]), expected)

    def losses(x):
        return collectives.replicated_all_reduce(x * x), collectives.replicated_all_gather(x)

    gradient = size * (2 * each[rank] * weights_like((3,)) + weights_like((size, 3))[rank])
    assert_all_close(evaluate(with_gradients(losses), each[rank])[2:], [gradient])


def test_a_process_alone_is_one_replica():
    check_exchanges(1, 0)


@on_ranks(2)
def test_collectives_and_their_gradients(size):
    check_exchanges(size, dist.get_rank())


@on_ranks(2)
def test_initialised_variables_start_as_the_first_replicas(size):
    def function(x):
        factories = popxl.NamedVariableFactories(w=popxl.VariableFactory(lambda: 10.0 + dist.get_rank()))
        return factories.init().w, collectives.replicated_all_reduce(popxl.variable(1.0 + dist.get_rank()))

    assert_all_close(evaluate(function, np.zeros(1)), [10, 3])


@on_ranks(2, 3)
def test_unsigned_integers_are_summed(size):
    def function(*tensors):
        reductions = collectives.replicated_all_reduce, collectives.replicated_reduce_scatter
        return [reduce(t) for t in tensors for reduce in reductions]

    arrays = [np.full(size, np.iinfo(kind).max // 3, kind) for kind in (np.uint16, np.uint32, np.uint64)]
    expected = [part.tolist() for array in arrays for part in (array * size, array[:1] * size)]
    assert [result.tolist() for result in evaluate(function, *arrays)] == expected
