"""Sorts, top-k, ranks and sampling. The oracle is PyTorch's stable sort."""

import math
import random

import pytest
import torch
from oracle import assert_all_conform, formula, table
from small_programs import small

import opwright as ow
from opwright.ir.primitives import ORDER_KEY

THOROUGH = pytest.mark.thorough
FORMULAS = table("""
    x.sort(0, True) ~ (x * y).topk(3) ~ x.kthvalue(4, keepdim=True) ~ (x + y).median(0) ~ x.median()
    x.gather(1, y.argsort(descending=True)) ~ torch.msort(x) ~ x.T.topk(1, 0, False).values.sin()
""")
OPS = {name: ow.op(formula(f"x.{name}(*args, **kwargs)", "x, *args, **kwargs")) for name in ("sort", "topk")}


def awkward(*shape):
    """With many ties, zeros of both signs, infinities and NaNs of both signs."""
    choices = torch.cat([torch.tensor([0.0, -0.0, math.inf, -math.inf, math.nan, -math.nan]), torch.randn(40)])
    return choices[torch.randint(len(choices), shape)]


def assert_same(got, expected):
    torch.testing.assert_close(tuple(got), tuple(expected), rtol=0, atol=0, equal_nan=True)


def assert_is_start_of_sort(x, k, dim=-1, largest=True):
    expected = x.sort(dim=dim, descending=largest, stable=True)
    assert_same(OPS["topk"](x, k, dim, largest), [part.narrow(dim, 0, k) for part in expected])


@pytest.mark.parametrize("shape", [(5, 19), pytest.param((3, 150), marks=THOROUGH)])
def test_values_and_two_derivatives(shape):
    assert_all_conform(FORMULAS, torch.randn(shape), torch.randn(shape), order=2)


@pytest.mark.parametrize("length", [1, 33, 65, 200, *(pytest.param(n, marks=THOROUGH) for n in (2, 64, 2049, 70_001))])
def test_a_sort_is_stable(length):
    x = awkward(3, length)
    values, indices = OPS["sort"](x, descending=length % 2 == 1)
    expected = x.sort(descending=length % 2 == 1, stable=True)
    assert_same((values, indices, values.signbit() & (values == 0)), (*expected, expected[0].signbit() & (values == 0)))


@pytest.mark.parametrize(("k", "length"), [(1, 70), (2, 8), (5, 9), (3, 1003), (20, 100), (20, 1003), (70, 601)])
def test_topk_is_the_start_of_a_sort(k, length):
    ramp = torch.arange(length) // 3 * 1.0
    rows = [*awkward(3, length), torch.randn(length), ramp, -ramp, ramp * math.nan, ramp * 0 - math.inf]
    assert_is_start_of_sort(torch.stack(rows), k, largest=k != 2)


@pytest.mark.parametrize(
    "dtype",
    [
        torch.int64,
        *(pytest.param(t, marks=THOROUGH) for t in (torch.float64, torch.bfloat16, torch.int32, torch.uint8)),
    ],
    ids=str,
)
def test_other_dtypes_up_to_their_limits(dtype):
    info = (torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype)
    x = (awkward(300, 4) if dtype.is_floating_point else torch.randint(info.min, info.max, (300, 4))).to(dtype)
    x[:, 0], x[:, 1], x[::7, 2] = info.max, info.min, 0
    for k, largest in (3, True), (3, False), (300, False):
        assert_is_start_of_sort(x, k, 0, largest)


@THOROUGH
@pytest.mark.parametrize("seed", range(24))
def test_random_lengths_and_counts(seed):
    draw = random.Random(seed)
    length = int(2 ** draw.uniform(1, 14))
    x = torch.randint(draw.choice([2, 50, 10**6]), (draw.choice([1, 2, 19]), length), dtype=torch.int32)
    assert_is_start_of_sort(x, int((length + 1) ** draw.random()), largest=draw.random() < 0.5)


@pytest.mark.parametrize("length", [12, 131])
def test_ranks_are_places_in_the_sorted_row(length):
    x = torch.cat([awkward(4, length), awkward(4, length).nan_to_num(), torch.full((1, length), math.nan)])
    ranked = ow.op(lambda x: (x.median(1), x.nanmedian(1), x.kthvalue(length // 3), x[4:8].mode()))
    median, skipping, third, mode = ranked(x)
    assert_same(median, x.median(1))
    assert_same(third, [part[:, length // 3 - 1] for part in x.sort(stable=True)])
    for (values, indices), rows, expected in (skipping, x, x.nanmedian(1)), (mode, x[4:8], x[4:8].mode()):
        assert_same([values, rows[torch.arange(len(rows)), indices]], [expected.values] * 2)


def test_scalars_booleans_and_empty_tensors():
    formulas = table("""
        x[0, 0].sort() ~ x[0, 0].topk(1) ~ x[0, 0].median(0) ~ x[0, 0].kthvalue(1) ~ x.topk(0) ~ x[:0].sort()
        x[:, :0].sort() ~ x[:0].median(1) ~ x[:0].detach().median() ~ (x > 0).sort(stable=True) ~ x[:, :1].topk(1)
    """)
    assert_all_conform(formulas, torch.randn(3, 5), parameters="x")


def test_results_are_laid_out_as_pytorchs():
    assert all(part.is_contiguous() for part in OPS["topk"](torch.randn(9, 5, 4), 2, 1))


@THOROUGH
def test_under_vmap_and_jvp():
    f, x = ow.op(lambda x: x.sort().values[:2] * x.topk(2).values), torch.randn(3, 100)
    torch.testing.assert_close(*(torch.func.vmap(torch.func.jacfwd(g))(x) for g in (f, f.reference)))


def test_backward_does_not_sort_again():
    x = torch.randn(3, 500, requires_grad=True)
    total = sum(part.sum() for part in ow.op(lambda x: (x.sort().values, x.topk(4).values))(x))
    before = ow.cache_info().launches
    total.backward()
    assert ow.cache_info().launches - before <= 3


@pytest.mark.parametrize(("coordinates", "k", "most"), [(3, 8, 9), (64, 8, 500), (3, 50, 2000)])
def test_nearest_neighbours_store_nothing_like_the_matrix(coordinates, k, most):
    points = (50_000, coordinates)
    case = small(lambda a, b: (a[:, None] - b).square().sum(-1).topk(k, largest=False), points, points)
    assert max(map(math.prod, case.temporaries())) <= 50_000 * most


def test_a_row_past_the_limit_is_refused():
    with pytest.raises(ow.TraceError, match="rows of up to 67,108,864"):
        OPS["sort"](torch.zeros(1).expand(2**26 + 1))


@pytest.mark.parametrize(("count", "replacement", "categories"), [(1, False, 5), (1, True, 700), (3, True, 40)])
def test_draws_follow_their_weights(count, replacement, categories):
    weights, places = torch.zeros(categories), torch.tensor([0, 1, categories // 2, categories - 1])
    weights[places] = torch.tensor([1.0, 4, 2, 3]) * 8e37
    drawn = ow.op(lambda w: w.multinomial(count, replacement))(weights.expand(20_000, -1))
    shares = drawn.flatten().bincount(minlength=categories) / drawn.numel()
    assert drawn.shape == (20_000, count) and shares.count_nonzero() == 4
    torch.testing.assert_close(shares[places], torch.tensor([0.1, 0.4, 0.2, 0.3]), rtol=0, atol=0.015)


def test_draws_without_replacement_take_each_from_what_is_left():
    weights = torch.tensor([0.1, 0.0, 0.6, 0.3])
    first, second = ow.op(lambda w: w.multinomial(2))(weights.expand(20_000, -1)).T
    expected = (weights[:, None] * weights / (1 - weights[:, None])).fill_diagonal_(0)
    shares = (first * 4 + second).bincount(minlength=16).view(4, 4) / 20_000
    torch.testing.assert_close(shares, expected, rtol=0, atol=0.015)


def test_draws_follow_the_seed():
    draw, weights, results = ow.op(lambda w: w.multinomial(9, True)), torch.rand(30).bfloat16(), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        results.append(draw(weights).tolist())
    assert results[0] == results[1] != results[2]


def test_the_interpreters_keys_are_in_order():
    x = awkward(200).sort().values
    keys = torch.from_numpy(ORDER_KEY.reference(x.numpy()))
    assert torch.equal(keys.long().diff().sign().int(), ((x[1:] > x[:-1]) | (x[1:].isnan() & ~x[:-1].isnan())).int())


def test_check_takes_ties_as_an_op_does():
    ow.check(ow.op(lambda x: (x.topk(3), x.kthvalue(4, 0))), torch.randn(9, 30).round().requires_grad_())
