"""Replica groupings, and variables that are grouped or sharded, between real processes."""

import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch.distributed as dist
import torch.nn.functional as F
from distributed.ranks import on_ranks
from graph.programs import assert_all_close, evaluate, in_pytorch, normal, weights_like, with_gradients

import opwright.graph as popxl
from opwright.graph import NamedTensors, ops, rts
from opwright.graph.ops import collectives


def test_groupings_and_their_transposes():
    ir = popxl.Ir(8)
    pairs, spaced = ir.replica_grouping(group_size=2), ir.replica_grouping(2, 2)
    assert (pairs.assignment, pairs.num_groups) == ([0, 0, 1, 1, 2, 2, 3, 3], 4)
    assert pairs.transpose() == ir.replica_grouping(stride=2) and pairs.transpose().stride == 2
    assert spaced.assignment == [0, 1, 0, 1, 2, 3, 2, 3] and spaced.is_const
    assert spaced.transpose() == ir.replica_grouping_from_assignments([0, 0, 1, 1, 0, 0, 1, 1])
    assert not spaced.transpose().is_const
    with ir.main_graph:
        mistakes = {
            "do not partition 8": lambda: ir.replica_grouping(3),
            "as many replicas": lambda: ir.replica_grouping_from_assignments([0] * 7 + [1]),
            "a grouping of 8": lambda: popxl.variable(1, replica_grouping=popxl.Ir(2).replica_grouping()),
            "first axis of 4": lambda: popxl.variable([1, 2], replica_grouping=pairs),
            "must divide": lambda: popxl.replica_sharded_variable([1, 2], shard_over=3),
        }
        for message, action in mistakes.items():
            with pytest.raises(popxl.GraphError, match=message):
                action()


@contextmanager
def shared_folder():
    with tempfile.TemporaryDirectory() as own:
        dist.broadcast_object_list(names := [own])
        yield Path(names[0])
        dist.barrier()


@on_ranks(4)
def test_groups_exchange_and_keep_their_own_values(size):
    each, rank = np.arange(12, dtype=np.float32).reshape(4, 3), dist.get_rank()
    with (ir := popxl.Ir()).main_graph:
        pairs, stream = ir.replica_grouping(stride=2), popxl.h2d_stream((3,), popxl.float32)
        x, grouped = ops.host_load(stream), popxl.variable(each[:2], replica_grouping=pairs)
        sharded, shard = popxl.replica_sharded_variable(each[2:], replica_grouping=pairs)  # 3 is padded to 4
        everyone = popxl.variable(np.zeros(3), retrieval_mode="all_replicas")
        grouped += collectives.replicated_all_reduce(x, group=pairs)
        shard += collectives.replicated_reduce_scatter(x, "max", pairs, True)
        everyone += x
        results = collectives.replicated_all_gather(shard * 2, group=pairs), popxl.seed_variable(0, pairs)[1]
        whole, seed = map(popxl.host_store, results)
    session = popxl.Session(ir)
    outputs, state = session.run({stream: each}), NamedTensors(a=grouped, b=sharded, c=everyone)
    expected = [2 * each[:2] + each[2:], 2 * each[2:], each]
    assert_all_close([*session.get_tensors_data(state).values(), outputs[whole]], [*expected, 4 * each[[2, 3, 2, 3]]])
    assert (outputs[seed][:2] == outputs[seed][2:]).all() and (outputs[seed][0] != outputs[seed][1]).all()
    with shared_folder() as folder:
        popxl.save_checkpoint(folder / "all", session, state)
        assert session.run({stream: each[rank]})[whole].shape == (3,)
        popxl.load_checkpoint(folder / "all", session, state)
        assert_all_close(list(session.get_tensors_data(state).values()), expected)
        with pytest.raises(OSError if rank == 0 else popxl.GraphError):
            popxl.save_checkpoint(folder / "all" / "below a file", session, state)


@on_ranks(2)
def test_replicas_update_a_mapped_variable_once_whether_or_not_it_is_sharded(size):
    with shared_folder() as folder, (ir := popxl.Ir()).main_graph:
        factories = popxl.NamedVariableFactories.from_dict({k: popxl.VariableFactory(lambda: normal(4)) for k in "ab"})
        buffers = popxl.named_variable_buffers(factories, shard_over_dict={"a": 1, "b": 2})
        for turn in reversed(range(size)):  # so the first replica finds files that are new
            if turn == dist.get_rank():
                variables = factories.init_remote(buffers, memmap_dir=folder, read_only_if_exists=True)
            dist.barrier()
        loaded = popxl.load_remote(buffers)
        assert (loaded.a.shape, loaded.b.shape, loaded.b.meta_shape) == ((4,), (2,), (4,))
        popxl.store_remote(buffers, loaded.map(lambda t: t + 1))
        session = popxl.Session(ir)
        expected = [array + 1 for array in session.get_tensors_data(variables).values()]
        for turn in range(size):  # the second replica starts after the first has stored
            if turn == dist.get_rank():
                session.run()
            dist.barrier()
        assert_all_close(list(session.get_tensors_data(variables).values()), expected)
        assert_all_close([np.fromfile(folder / f"{name}.npy", np.float32) for name in "ab"], expected)


@on_ranks(2)
def test_a_split_classifier_has_the_whole_ones_loss_and_gradients(size):
    x, weight, labels, rank = normal(4, 3), normal(3, 6), np.int32([0, 5, 2, 3]), dist.get_rank()

    def split(x, weight, labels):
        logits = ops.replicated_all_reduce_identical_inputs(x) @ weight
        loss = ops.cross_entropy_sharded_loss(logits, labels, popxl.constant(2 - 3 * rank))
        return loss, ops.replicated_all_reduce_identical_grad_inputs(ops.sum(logits))

    def whole(x, weight, labels):
        return F.cross_entropy(x @ weight, labels.long(), ignore_index=2), (x @ weight).sum()

    *expected, of_weight = in_pytorch(whole, x, weight, labels)
    own = slice(3 * rank, 3 * rank + 3)
    results = evaluate(with_gradients(split, recompute=True), x, weight[:, own], labels - 3 * rank)
    assert_all_close(results, [*expected, of_weight[:, own]])
    with pytest.raises(IndexError):
        evaluate(split, x, weight[:, own], labels + 1 - 3 * rank)


@on_ranks(2)
def test_sharding_graphs_reduce_gather_and_differentiate(size):
    def function(even, odd):
        given = NamedTensors(even=even, odd=odd)
        reduce, names = rts.reduce_replica_sharded_graph(given, "mean")
        parts = NamedTensors.pack(names, reduce.bind(given).call())
        assert [t.spec for t in parts.tensors] == [rts.replica_sharded_spec(t) for t in given.tensors]
        gather, _ = rts.all_gather_replica_sharded_graph(parts)
        return *parts.tensors, *gather.bind(parts).call(), *with_gradients(collectives.replica_sharded_slice)(even)

    even, odd, rank = normal(2, 2, 2), normal(2, 3), dist.get_rank()
    means = [even.mean(0), odd.mean(0)]
    expected = [means[0][rank], means[1], *means, even[rank, rank], np.stack([weights_like((2,))] * 2)]
    assert_all_close(evaluate(function, even[rank], odd[rank]), expected)


@on_ranks(2)
def test_a_split_layer_norm_is_the_whole_one(size):
    def split(x):
        factories, graph = popxl.layers.LayerNormDistributed().create_graph(x)
        weights = factories.init()
        assert weights.weight.shape_on_host == (2, 3)
        return with_gradients(lambda x, w, b: graph.bind({"weight": w, "bias": b}).call(x))(
            x, weights.weight, weights.bias
        )

    x, own = normal(2, 6), slice(3 * dist.get_rank(), 3 * dist.get_rank() + 3)
    *halves, gradient = in_pytorch(lambda x: F.layer_norm(x, (6,)).split(3, -1), x)
    assert_all_close(evaluate(split, x[:, own])[:2], [halves[dist.get_rank()], gradient[:, own]])
