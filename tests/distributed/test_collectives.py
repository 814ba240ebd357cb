import os
import subprocess
import sys
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from distributed.nccl import gloo_as_nccl
from distributed.oracle import check, per_rank
from distributed.ranks import on_ranks

from opwright import collectives, sharded
from opwright.collectives import torch_internals, transport

gather = collectives.all_gather_cross_replica
gather_identical = collectives.all_gather_cross_replica_identical_grads_in
all_reduce = collectives.all_reduce_cross_replica_sum
all_to_all = collectives.all_to_all_single_cross_replica
reduce_scatter = collectives.reduce_scatter_cross_replica


def check_all(size, shape, dtype=torch.float64, group=None, wrap=lambda f: f, **options):
    def run(function, unsharded, operand):
        sharded = wrap(lambda x: function(x, size, group=group))
        check(sharded, unsharded, operand, group=group, **options)

    def exchanged(xs):
        return [torch.cat([x.tensor_split(size)[rank] for x in xs]) for rank in range(size)]

    xs = per_rank(size, *shape, dtype=dtype)
    run(gather, lambda xs: [torch.stack(xs) for _ in xs], xs)
    run(gather_identical, torch.stack, xs)
    run(all_reduce, sum, xs)
    run(partial(all_reduce, insert_in_grad_graph=True), lambda x: [x.clone() for _ in range(size)], xs[0])
    if shape:
        xs = per_rank(size, size * shape[0], *shape[1:], dtype=dtype)
        run(all_to_all, exchanged, xs)
        run(reduce_scatter, lambda xs: list(sum(xs).tensor_split(size)), xs)


@on_ranks(1, 2, 3, 4)
def test_values_and_gradients_match_one_process(size):
    for shape in (), (1,), (0, 3), (2, 0), (2, 3, 5):
        check_all(size, shape)
    for dtype in torch.float32, torch.bfloat16, torch.float16, torch.complex128:
        check_all(size, (3, 7), dtype)
    check_all(size, (3, 7), layout=torch.clone)


@on_ranks(2, 3)
def test_second_derivatives_match_one_process(size):
    check_all(size, (2, 3), order=2)


def test_without_a_process_group_there_is_one_replica():
    check_all(1, (2, 3), order=2)
    with pytest.raises(ValueError, match=r"no process group.*torchrun"):
        gather(torch.ones(2), 2)


@on_ranks(4)
def test_subgroups_are_independent(size):
    rank = dist.get_rank()
    pairs, trio = [dist.new_group([0, 2]), dist.new_group([1, 3])], dist.new_group([1, 2, 3])
    torch.manual_seed(rank % 2)
    check_all(2, (2, 3), group=pairs[rank % 2])
    torch.manual_seed(0)
    if rank == 0:
        with pytest.raises(ValueError, match="not a member"):
            gather(torch.ones(2), 3, group=trio)
    else:
        check_all(3, (2, 3), group=trio)


@on_ranks(2, 3)
def test_messages_of_many_megabytes_arrive_whole(size):
    x = torch.arange(4_000_001, dtype=torch.int32)  # More than one segment of an all-reduce.
    assert torch.equal(all_reduce(x + dist.get_rank(), size), size * x + sum(range(size)))


@on_ranks(2, 3)
def test_integers_and_bools_keep_their_dtype(size):
    rank = dist.get_rank()
    for dtype in torch.uint8, torch.int16, torch.int64:
        x = torch.full((size,), rank + 1, dtype=dtype)
        total = torch.full_like(x, size * (size + 1) // 2)
        torch.testing.assert_close(all_reduce(x, size), total)
        torch.testing.assert_close(reduce_scatter(x, size), total[:1])
        torch.testing.assert_close(all_to_all(x, size), torch.arange(1, size + 1, dtype=dtype))
    torch.testing.assert_close(gather(torch.tensor(rank == 1), size), torch.arange(size) == 1)


@on_ranks(4)
def test_a_bfloat16_sum_is_rounded_once(size):
    x = torch.full((size,), 256.0 if dist.get_rank() == 0 else 0.75, dtype=torch.bfloat16)  # 256 + 0.75 rounds to 256.
    assert all_reduce(x, size).tolist() == [258.0] * size
    assert reduce_scatter(x, size).tolist() == [258.0]


@on_ranks(2)
def test_lazily_conjugated_and_expanded_inputs_send_their_values(size):
    xs = per_rank(size, 3, dtype=torch.complex128)
    x = xs[dist.get_rank()]
    torch.testing.assert_close(gather(x.conj(), size), torch.stack(xs).conj())
    torch.testing.assert_close(all_reduce(x[:1].conj().imag, size), -sum(xs)[:1].imag)
    torch.testing.assert_close(all_reduce(x.expand(2, 3), size), sum(xs).expand(2, 3))


@on_ranks(1, 2, 3)
def test_a_result_can_be_changed_in_place_without_touching_the_input(size):
    identity = partial(all_reduce, insert_in_grad_graph=True)
    for function in gather, gather_identical, all_reduce, identity, all_to_all, reduce_scatter:
        x = torch.ones(size, 2, requires_grad=True)
        function(x, size).mul_(3).sum().backward()
        assert x.eq(1).all()
        assert x.grad.eq(3 * size if function in (gather, identity) else 3).all()


@on_ranks(3)
def test_torch_func_transforms_see_through_a_collective(size):
    xs, tangents = per_rank(size, 3, 5), per_rank(size, 3, 5)
    rank = dist.get_rank()
    _, tangent = torch.func.jvp(lambda x: gather(x, size), (xs[rank],), (tangents[rank],))
    torch.testing.assert_close(tangent, torch.stack(tangents))
    torch.testing.assert_close(torch.func.grad(lambda x: all_reduce(x, size).square().sum())(xs[rank]), 2 * sum(xs))
    torch.testing.assert_close(torch.vmap(lambda x: gather(x, size))(xs[rank]), torch.stack(xs, 1))
    torch.testing.assert_close(torch.vmap(lambda x: reduce_scatter(x, size), 1)(xs[rank]), sum(xs)[rank, :, None])


@on_ranks(3)
def test_the_calls_made_for_nccl_are_right_when_gloo_serves_them(size):
    with gloo_as_nccl():
        for shape in (), (2, 3):
            check_all(size, shape)
        check_all(size, (2,), torch.complex128)


@on_ranks(3)
def test_dtypes_that_nccl_lacks_are_moved_and_summed(size):
    rank = dist.get_rank()
    wide = torch.arange(size * size * 2).view(size, size, 2) * 1000 + 15000  # the sums overflow 16 bits
    with gloo_as_nccl():
        for dtype in torch.int16, torch.uint16, torch.uint32, torch.uint64:
            xs, total = wide.to(dtype), wide.sum(0).to(dtype)
            assert gather(xs[rank], size).tolist() == xs.tolist()
            assert gather(xs[rank, :1, 0], size).tolist() == xs[:, :1, 0].tolist()
            assert gather(xs[rank, :0], size).shape == (size, 0, 2)
            assert all_to_all(xs[rank], size).tolist() == xs[:, rank].tolist()
            assert all_reduce(xs[rank], size).tolist() == total.tolist()
            assert reduce_scatter(xs[rank], size).tolist() == total[rank, None].tolist()


@on_ranks(3)
def test_nccl_is_sent_direct_messages_in_order_on_the_tensors_device(size):
    rank, xs, ys = dist.get_rank(), per_rank(size, 4, 6), per_rank(size, 6, 2)
    labels = [torch.arange(n + 1, dtype=torch.int16) for n in range(size)]
    x, y = xs[rank].clone().requires_grad_(), ys[rank].clone().requires_grad_()
    with gloo_as_nccl():
        product = sharded.rowcolrow_sharded_matmul(x, y, size, num_chunks=2)
        product.sum().backward()
        total = sharded.ring_reduce(lambda x, y, labels: x * y.sum() + labels.sum(), x, y, labels[rank])
    torch.testing.assert_close(product, x @ torch.cat(ys, 1))
    torch.testing.assert_close(y.grad, sum(xs).sum(0)[:, None].expand(6, 2))
    torch.testing.assert_close(total, x * sum(ys).sum() + torch.cat(labels).sum())


@on_ranks(3)
def test_on_nccl_a_mismatch_is_caught_before_the_tensors_are_sent(size):
    is_odd, x = dist.get_rank() == 1, torch.ones(2, 6)
    with gloo_as_nccl() as carried:
        for call in (
            lambda: gather(x.T if is_odd else x, size),
            lambda: all_reduce(x.int() if is_odd else x, size),
            lambda: sharded.rowcolrow_sharded_matmul(x, x.T[:, : 1 + is_odd], size),
        ):
            with pytest.raises(collectives.CollectiveError, match="The ranks disagree"):
                call()
        assert carried == [(torch.int64, 1)] * 3
        with mock.patch.dict(os.environ, OPWRIGHT_CHECK_COLLECTIVES="0"):
            all_reduce(x, size)
        assert carried[3:] == [(torch.float32, 12)]


@on_ranks(3)
def test_copying_through_host_buffers_gives_the_same_results(size):
    with mock.patch.object(transport, "direct_backend", return_value=None):
        check_all(size, (2, 3))


@pytest.mark.parametrize(
    ("config", "device", "backend"),
    [
        ("cpu:gloo,cuda:gloo", "cpu", "gloo"),
        ("cpu:gloo,cuda:gloo", "cuda", None),
        ("cpu:gloo,cuda:nccl", "cuda", "nccl"),
        ("cpu:gloo,cuda:nccl", "privateuseone", None),
    ],
)
def test_a_device_that_the_back_end_cannot_read_is_staged(config, device, backend):
    with mock.patch.object(dist, "get_backend_config", return_value=config):
        assert transport.direct_backend(torch.device(device), mock.Mock()) == backend


def test_a_group_with_no_way_to_carry_a_tensor_says_how_to_make_one():
    only_nccl = mock.patch.object(dist, "get_backend_config", return_value="cuda:nccl")
    with only_nccl, pytest.raises(ValueError, match="cpu:gloo,cuda:nccl"):
        transport.direct_backend(torch.device("cpu"), mock.Mock())


@on_ranks(2)
def test_collectives_compile_into_one_graph(size):
    def compiled(function):
        torch.compiler.reset()
        return torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)

    check_all(size, (2, 3), wrap=compiled, group=dist.new_group([0, 1]))


@on_ranks(2)
def test_a_compiled_rank_takes_part_even_if_it_drops_the_result(size):
    keep = dist.get_rank() == 0

    @torch.compile(backend="aot_eager", fullgraph=True)
    def total_on_rank_0(x):
        total = all_reduce(x, size)
        return total if keep else x + 5

    assert total_on_rank_0(torch.ones(1)).item() == (2 if keep else 6)


@on_ranks(2)
def test_private_pytorch_name_resolve_process_group_still_exists(size):
    group = dist.new_group([0, 1])
    assert torch_internals.group_named(group.group_name) is group


def test_importing_and_calling_does_not_load_dynamo():
    code = (
        "import sys, torch, opwright.sharded, opwright.collectives as c;"
        "c.all_gather_cross_replica(torch.ones(2, requires_grad=True), 1).sum().backward();"
        "assert 'torch._dynamo' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
