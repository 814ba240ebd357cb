import math
from functools import partial

import pytest
import torch
import torch.distributed as dist
from distributed.oracle import assert_matches, check, per_rank
from distributed.ranks import on_ranks

import opwright as ow
from opwright.collectives import CollectiveError, all_reduce_cross_replica_sum
from opwright.sharded import ring_reduce


def squared_distances(x, y):
    return (x[..., :, None, :] - y[..., None, :, :]).square().sum(-1)


def kernel_product(x, y, weights):
    return torch.exp(-squared_distances(x, y) / 4) @ weights


PAIRWISE = {
    "sum": lambda x, y: squared_distances(x, y).add(1).log().sum(-1),
    "min": lambda x, y: squared_distances(x, y).amin(-1),
    "max": lambda x, y: squared_distances(x, y).amax(-1),
    "logsumexp": lambda x, y: (x @ y.mT).logsumexp(-1),
}


def check_ring(f, xs, *sharded, combine="sum", group=None, wrap=lambda f: f, **options):
    def unsharded(xs, *sharded):
        return [f(x, *(torch.cat(shards, -2) for shards in sharded)) for x in xs]

    ring = wrap(lambda *tensors: ring_reduce(f, *tensors, combine=combine, group=group))
    check(ring, unsharded, xs, *sharded, group=group, **options)


def uneven(rows, *shape):
    return [torch.randn(count, *shape, dtype=torch.float64) for count in rows]


@on_ranks(2, 3, 4)
def test_values_and_gradients_match_the_reduction_over_all_shards(size):
    for combine, f in PAIRWISE.items():
        check_ring(f, per_rank(size, 4, 3), per_rank(size, 5, 3), combine=combine)
        xs, ys = per_rank(size, 2, 4, 3, dtype=torch.float32), per_rank(size, 2, 1, 3, dtype=torch.float32)
        check_ring(f, xs, ys, combine=combine, layout=torch.clone)
    check_ring(kernel_product, per_rank(size, 4, 3), per_rank(size, 5, 3), per_rank(size, 5, 2))
    check_ring(lambda x, y: squared_distances(x, y).sum(), per_rank(size, 4, 3), per_rank(size, 5, 3))


@on_ranks(2, 3)
@pytest.mark.thorough
def test_a_compiled_op_runs_round_the_ring(size):
    for combine, f in PAIRWISE.items():
        ring, before = partial(ring_reduce, ow.op(f), combine=combine), ow.cache_info().launches
        check_ring(f, per_rank(size, 40, 6), uneven((50, 33, 1)[:size], 6), wrap=lambda _, ring=ring: ring, order=2)
        assert ow.cache_info().launches - before >= 2 * size


@on_ranks(2, 3, 4)
def test_bfloat16_matches_too(size):
    for combine, f in PAIRWISE.items():
        xs, ys = per_rank(size, 4, 3, dtype=torch.bfloat16), per_rank(size, 5, 3, dtype=torch.bfloat16)
        if combine in ("min", "max"):  # Whole numbers with one clear winner, since rounding decides near-ties.
            xs = [torch.zeros(4, 1, dtype=torch.bfloat16)] * size
            ys = list((torch.randperm(size * 3) + 1).bfloat16()[:, None].chunk(size))
        # Like an op, this rounds only its result, so the error measured is the ring's and not f's own.
        check_ring(lambda x, y, f=f: f(x.double(), y.double()).to(x.dtype), xs, ys, combine=combine)


@on_ranks(2, 3)
def test_higher_derivatives_match(size):
    for combine, f in PAIRWISE.items():
        check_ring(f, per_rank(size, 2, 3), per_rank(size, 4, 3), combine=combine, order=3)
    rows = (3, 1, 2)[:size]
    check_ring(kernel_product, per_rank(size, 2, 3), uneven(rows, 3), uneven(rows, 2), order=2)


@on_ranks(4)
def test_shards_may_differ_in_size_or_be_empty(size):
    for combine, f in PAIRWISE.items():
        check_ring(f, uneven((2, 3, 0, 1), 3), uneven((0, 5, 1, 0), 3), combine=combine, order=2)
    check_ring(PAIRWISE["sum"], per_rank(size, 2, 3), per_rank(size, 0, 3))
    x, ys = torch.randn(2, 3), uneven((0, 5, 1, 0), 3)
    found = ring_reduce(
        lambda x, y, k: PAIRWISE["min"](x, y) * k, x, ys[dist.get_rank()], torch.tensor(2.0), combine="min"
    )
    torch.testing.assert_close(found, 2 * PAIRWISE["min"](x, torch.cat(ys)))


def test_without_a_process_group_it_is_one_call():
    check_ring(kernel_product, per_rank(1, 4, 3), per_rank(1, 5, 3), per_rank(1, 5, 2))


@on_ranks(4)
def test_the_ring_stays_within_its_subgroup(size):
    group = dist.new_group([0, 1, 3])
    if dist.get_rank() != 2:
        check_ring(PAIRWISE["min"], per_rank(3, 4, 3), per_rank(3, 5, 3), combine="min", group=group)


@on_ranks(3)
def test_one_tensor_can_be_both_x_and_the_shard(size):
    f = PAIRWISE["logsumexp"]
    check(
        lambda x: ring_reduce(f, x, x, combine="logsumexp"),
        lambda xs: [f(x, torch.cat(xs)) for x in xs],
        per_rank(size, 4, 3),
        order=2,
    )


@on_ranks(3)
def test_shards_that_tie_share_the_gradient(size):
    y = torch.randn(4, 3, dtype=torch.float64)
    check_ring(PAIRWISE["min"], per_rank(size, 5, 3), [y, y + 100, y.clone()], combine="min")


@on_ranks(3)
def test_nan_in_one_shard_reaches_the_result(size):
    ys = per_rank(size, 2, 3)
    ys[1][0, 0] = math.nan
    for combine, f in PAIRWISE.items():
        assert ring_reduce(f, ys[0], ys[dist.get_rank()], combine=combine).isnan().all()


@on_ranks(3)
def test_large_parts_share_the_gradient_of_a_logsumexp(size):
    x, y = torch.zeros(2, requires_grad=True), torch.full((1,), torch.finfo(torch.float32).min)
    ring_reduce(torch.add, x, y, combine="logsumexp").sum().backward()
    torch.testing.assert_close(x.grad, torch.ones(2))


@on_ranks(3)
def test_masked_shards_add_nothing_to_a_logsumexp(size):
    rank = dist.get_rank()
    positions = torch.arange(2 * size).chunk(size)

    def earlier(x, y, theirs, ours=positions[rank]):  # Position 0 has nothing before it, so its result is -inf.
        return (x @ y.T).masked_fill(theirs >= ours[:, None], -math.inf).logsumexp(-1)

    check(
        lambda x, y: ring_reduce(earlier, x, y, positions[rank], combine="logsumexp"),
        lambda xs, ys: [earlier(x, torch.cat(ys), torch.cat(positions), p) for x, p in zip(xs, positions, strict=True)],
        per_rank(size, 2, 3),
        per_rank(size, 2, 3),
    )


@on_ranks(2)
def test_inputs_that_need_no_gradient_and_integer_results_are_allowed(size):
    rank, f = dist.get_rank(), PAIRWISE["sum"]
    xs, ys = per_rank(size, 4, 3), per_rank(size, 5, 3)
    check(lambda x: ring_reduce(f, x, ys[rank]), lambda xs: [f(x, torch.cat(ys)) for x in xs], xs)
    check(lambda y: ring_reduce(f, xs[rank], y), lambda ys: [f(x, torch.cat(ys)) for x in xs], ys)

    def neighbours(x, y):
        return (squared_distances(x, y) < 4).sum(-1)

    x = xs[rank].clone().requires_grad_()
    torch.testing.assert_close(ring_reduce(neighbours, x, ys[rank]), neighbours(x, torch.cat(ys)))
    with torch.inference_mode():
        torch.testing.assert_close(ring_reduce(f, x, ys[rank]), f(x, torch.cat(ys)))


@on_ranks(3)
def test_a_learned_parameter_is_refused_in_a_closure_and_right_as_an_argument(size):
    def f(x, y, scale):
        return torch.exp(-scale * squared_distances(x, y)).sum(-1)

    xs, ys, scale = per_rank(size, 4, 3), per_rank(size, 5, 3), torch.tensor(0.3, dtype=torch.float64)
    with pytest.raises(ValueError, match="closes over a tensor that requires a gradient"):
        ring_reduce(partial(f, scale=scale.clone().requires_grad_()), xs[0], ys[0])
    check(
        lambda x, y, scale: ring_reduce(f, x, y, all_reduce_cross_replica_sum(scale, size, insert_in_grad_graph=True)),
        lambda xs, ys, scale: [f(x, torch.cat(ys), scale) for x in xs],
        xs,
        ys,
        scale,
    )


@on_ranks(3)
def test_backward_draws_the_random_numbers_that_forward_drew(size):
    x = torch.ones(50, requires_grad=True)
    result = ring_reduce(lambda x, y: torch.dropout(x[:, None] * y, 0.5, True).sum(-1), x, torch.randn(4))
    torch.rand(3)
    state = torch.get_rng_state()
    result.sum().backward()
    torch.testing.assert_close(x.grad, result.detach())  # The result is linear in x, which is 1.
    assert torch.equal(torch.get_rng_state(), state)


@on_ranks(2)
def test_backward_computes_f_under_the_autocast_of_forward(size):
    seen = []

    def f(x, y):
        seen.append((x @ y.T).dtype)
        return (x @ y.T).amax(-1)

    with torch.autocast("cpu", torch.bfloat16):
        result = ring_reduce(f, torch.randn(3, 4, requires_grad=True), torch.randn(2, 4), combine="max")
    result.sum().backward()
    assert seen == [torch.bfloat16] * (2 * size)


@on_ranks(3)
def test_ranks_that_disagree_are_named_without_being_asked(size):
    rank, f, x = dist.get_rank(), PAIRWISE["sum"], torch.ones(2, 3)
    with pytest.raises(CollectiveError, match=r"rank 1 called ring_reduce .*float64"):
        ring_reduce(f, x, x.double() if rank == 1 else x)
    with pytest.raises(CollectiveError, match=r"rank 2 called ring_reduce .*requires_grad \[False, True\]"):
        ring_reduce(f, x, x.clone().requires_grad_(rank == 2))


@on_ranks(3)
def test_a_bad_f_raises_and_leaves_no_rank_waiting(size):
    rank, x = dist.get_rank(), torch.ones(2, 3)
    with pytest.raises(TypeError, match="one tensor"):
        ring_reduce(lambda x, y: squared_distances(x, y).min(-1), x, x, combine="min")
    with pytest.raises(TypeError, match="cannot hold a sum"):
        ring_reduce(lambda x, y: squared_distances(x, y).any(-1), x, x)
    with pytest.raises(ValueError, match="must reduce over the axis"):
        ring_reduce(squared_distances, x, torch.ones(rank + 1, 3))
    if rank == 1:
        with pytest.raises(ZeroDivisionError):
            ring_reduce(lambda x, y: 1 / 0, x, x)
    else:
        torch.testing.assert_close(ring_reduce(torch.mul, x, x), size * x)


@on_ranks(2)
def test_it_runs_inside_a_compiled_function_and_under_torch_func_grad(size):
    f, xs, ys = PAIRWISE["logsumexp"], per_rank(size, 4, 3), per_rank(size, 5, 3)
    check_ring(f, xs, ys, combine="logsumexp", wrap=partial(torch.compile, backend="aot_eager"))
    x, y = xs[dist.get_rank()], ys[dist.get_rank()]
    gradient = torch.func.grad(lambda x: ring_reduce(f, x, y, combine="logsumexp").sum())(x)
    assert_matches(gradient, torch.func.grad(lambda x: f(x, torch.cat(ys)).sum())(x), torch.float64)
