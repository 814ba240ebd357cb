import copy

import pytest
import torch
import torch.distributed as dist
from distributed.oracle import assert_matches, check, per_rank
from distributed.ranks import on_ranks
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from opwright.sharded import (
    ColumnParallelLinear,
    RowParallelLinear,
    colrowrep_sharded_matmul,
    repcolcol_sharded_matmul,
    rowcolrow_sharded_matmul,
)


def check_all(size, leading, k, n, dtype=torch.float64, chunks=(1, 2), group=None, wrap=lambda f: f, **options):
    def run(function, unsharded, xs, *arguments):
        sharded = wrap(lambda x, y: function(x, y, size, *arguments, group=group))
        check(sharded, unsharded, xs, ys, group=group, **options)

    xs, ys = per_rank(size, *leading, k, dtype=dtype), per_rank(size, k, n, dtype=dtype)
    for num_chunks in chunks:
        run(rowcolrow_sharded_matmul, lambda xs, ys: [x @ torch.cat(ys, 1) for x in xs], xs, num_chunks)
    run(repcolcol_sharded_matmul, lambda x, ys: list((x @ torch.cat(ys, 1)).tensor_split(size, -1)), xs[0])
    run(colrowrep_sharded_matmul, lambda xs, ys: torch.cat(xs, -1) @ torch.cat(ys), xs)


@on_ranks(2, 3, 4)
def test_values_and_gradients_match_the_unsharded_product(size):
    check_all(size, (5,), 6, 7, chunks=(1, 2, 3, 6))
    check_all(size, (5,), 6, 7, layout=torch.clone)
    for leading, k, n in ((), 4, 3), ((2, 1, 3), 4, 1), ((0,), 4, 3), ((3,), 0, 3), ((3,), 4, 0):
        check_all(size, leading, k, n)
    for dtype in torch.float32, torch.bfloat16, torch.float16, torch.complex128:
        check_all(size, (9,), 16, 5, dtype, chunks=(1, 4))


@on_ranks(2, 3)
def test_higher_derivatives_match_the_unsharded_product(size):
    check_all(size, (3,), 4, 2, order=3)
    check_all(size, (3,), 4, 2, torch.complex128, order=2)


def test_without_a_process_group_each_is_a_plain_product():
    check_all(1, (2, 3), 4, 5)


@on_ranks(4)
def test_products_stay_within_their_subgroup(size):
    group = dist.new_group([0, 2, 3])
    if dist.get_rank() != 1:
        check_all(3, (3,), 4, 2, group=group)


@on_ranks(3)
def test_ranks_may_hold_different_numbers_of_rows(size):
    xs = [torch.randn(rows, 4, dtype=torch.float64) for rows in (2, 0, 5)]
    check(
        lambda x, y: rowcolrow_sharded_matmul(x, y, size, 2),
        lambda xs, ys: [x @ torch.cat(ys, 1) for x in xs],
        xs,
        per_rank(size, 4, 3),
    )


@on_ranks(2)
def test_many_bfloat16_chunks_do_not_stall_the_sum(size):
    x, y = torch.ones(1, 300, dtype=torch.bfloat16), torch.ones(300, 1, dtype=torch.bfloat16)
    assert rowcolrow_sharded_matmul(x, y, size, 300).tolist() == [[300, 300]]  # In bfloat16, 256 + 1 is 256.


@on_ranks(2)
def test_autocast_narrows_the_product_but_not_the_gradients(size):
    rank = dist.get_rank()
    xs, ys = per_rank(size, 3, 8), per_rank(size, 8, 2)
    x, y = xs[rank].bfloat16(), ys[rank].float().requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        z = rowcolrow_sharded_matmul(x, y, size, 2)
        assert RowParallelLinear(8 * size, 2, size)(x).dtype == torch.bfloat16
    z.sum().backward()
    assert_matches(z, xs[rank] @ torch.cat(ys, 1), torch.bfloat16)
    assert y.grad.dtype == torch.float32
    assert_matches(y.grad.bfloat16(), torch.cat(xs).sum(0)[:, None].expand(8, 2), torch.bfloat16)


@on_ranks(2)
def test_torch_func_transforms_see_through_a_product(size):
    rank = dist.get_rank()
    xs, ys, tangents = per_rank(size, 5, 3, 4), per_rank(size, 4, 2), per_rank(size, 4, 2)
    x, y, whole = xs[rank], ys[rank], torch.cat(ys, 1)

    def product(x, y):
        return rowcolrow_sharded_matmul(x, y, size, 2)

    torch.testing.assert_close(torch.vmap(product, (1, None), 1)(x, y), x @ whole)
    _, tangent = torch.func.jvp(lambda y: product(x, y), (y,), (tangents[rank],))
    torch.testing.assert_close(tangent, x @ torch.cat(tangents, 1))
    torch.testing.assert_close(torch.func.grad(lambda x: product(x, y).sum())(x), whole.sum(1).expand_as(x))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@on_ranks(2)
def test_products_and_layers_compile_into_one_graph(size, backend):
    def compiled(function):
        torch.compiler.reset()
        return torch.compile(function, backend=backend, fullgraph=True)

    check_all(size, (2, 3), 4, 5, chunks=(2,), wrap=compiled)
    whole, split = mlps(size, dist.new_group([0, 1]))
    model = compiled(split)
    for batch in 3, 5:  # The second size compiles a graph with symbolic shapes.
        x = torch.randn(batch, 5, dtype=torch.float64, requires_grad=True)
        results = model(x), whole(x)
        torch.testing.assert_close(*results)
        torch.testing.assert_close(*(torch.autograd.grad(result.square().sum(), x) for result in results))


def mlps(size, group=None, bias=True):
    whole = nn.Sequential(nn.Linear(5, 12, bias), nn.Tanh(), nn.Linear(12, 3, bias)).double()
    first = ColumnParallelLinear.from_linear(whole[0], size, group)
    return whole, nn.Sequential(first, nn.Tanh(), RowParallelLinear.from_linear(whole[2], size, group))


def train(model, x):
    for _ in range(3):
        model.zero_grad()
        model(x).square().mean().backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= 0.5 * parameter.grad


def assert_same_weights(split, whole):
    for index in 0, 2:
        torch.testing.assert_close(split[index].full_state_dict(), dict(whole[index].state_dict()))


@pytest.mark.parametrize("bias", [True, False])
@on_ranks(1, 2, 3, 4)
def test_parallel_layers_train_as_the_whole_layers_do(size, bias):
    whole, split = mlps(size, bias=bias)
    x = torch.randn(2, 4, 5, dtype=torch.float64)
    train(split, x)
    train(whole, x)
    assert_same_weights(split, whole)


@on_ranks(4)
def test_parallel_layers_train_inside_distributed_data_parallel(size):
    row, column = divmod(dist.get_rank(), 2)
    tensor_group = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])][row]
    data_group = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])][column]
    whole, split = mlps(2, tensor_group)
    x = torch.randn(8, 5, dtype=torch.float64)
    train(DistributedDataParallel(split, process_group=data_group), x.chunk(2)[row])
    train(whole, x)
    assert_same_weights(split, whole)


@on_ranks(3)
def test_a_product_shares_its_group_with_distributed_data_parallel(size):
    whole, _ = mlps(size)
    model = DistributedDataParallel(copy.deepcopy(whole), bucket_cap_mb=1e-5)
    xs = per_rank(size, 2, 5)
    embedding = model(xs[dist.get_rank()])
    rowcolrow_sharded_matmul(embedding, embedding.T, size).square().sum().backward()
    embeddings = whole(torch.cat(xs))
    ((embeddings @ embeddings.T).square().sum() / size).backward()
    torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in whole.parameters()])


@on_ranks(2)
def test_new_layers_have_distinct_slices_and_one_bias_however_the_ranks_are_seeded(size):
    for seed in 0, dist.get_rank():
        torch.manual_seed(seed)
        layer = RowParallelLinear(400, 30, size)
        state = layer.full_state_dict()
        assert not torch.equal(*state["weight"].chunk(2, 1))
        assert state["weight"].abs().max().item() == pytest.approx(400**-0.5, rel=0.01)
        biases = [torch.empty(30) for _ in range(size)]
        dist.all_gather(biases, state["bias"])
        assert torch.equal(*biases)


@on_ranks(2)
def test_from_linear_keeps_frozen_parameters_frozen_and_the_layer_can_be_copied(size):
    linear = nn.Linear(4, 6).eval()
    linear.weight.requires_grad_(False)
    layer = copy.deepcopy(ColumnParallelLinear.from_linear(linear, size, dist.new_group([0, 1])))
    assert (layer.weight.requires_grad, layer.bias.requires_grad, layer.training) == (False, True, False)
    x = torch.randn(3, 4)
    torch.testing.assert_close(layer(x), linear(x).chunk(2, 1)[dist.get_rank()])
