"""How many kernels an op takes, what it stores, and when it compiles again."""

import pytest
import torch
import torch.nn.functional as F
from torch.profiler import ProfilerActivity, profile
from torch.testing import assert_close

import opwright as ow


def leaves(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def launches(run):
    before = ow.cache_info().launches
    result = run()
    return result, ow.cache_info().launches - before


def squared(a, b):
    return ((a[..., :, None, :] - b[..., None, :, :]) ** 2).sum(-1)


def without_diagonal(distances):
    index = torch.arange(distances.shape[-2])
    distances[..., index, index] = 1e9
    return distances


def rotary(x, cos, sin):
    low, high = x.chunk(2, -1)
    return x * cos + torch.cat([-high, low], -1) * sin


# The body, its arguments' shapes, and the kernels of forward and of backward.
FUSED = {
    "pointwise": (lambda x, y: torch.sin(x * y).tanh() + x.exp(), [(500, 300)] * 2, 1, 1),
    "broadcast": (lambda x, a: x + torch.sin(a * x) ** 2 / a, [(40, 30, 200), (30, 1)], 1, 1),
    "halves": (lambda x: F.silu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1], [(500, 300)], 1, 1),
    "softmax": (lambda x: x.softmax(-1), [(500, 300)], 1, 1),
    "softmax of columns": (lambda x: x.softmax(1), [(20, 50, 300)], 1, 1),
    "layer norm": (lambda x, w, b: F.layer_norm(x, w.shape, w, b), [(5, 100, 300), (300,), (300,)], 1, 2),
    "group norm": (lambda x: F.group_norm(x, 4), [(5, 24, 10, 11)], 1, 1),
    "total": (lambda x: (x * x).mean(), [(500, 300)], 2, 1),
    "column sum": (lambda x: x.exp().sum(0), [(500, 300)], 2, 1),
    "rotary": (lambda x: rotary(x, x[0].detach().cos(), x[0].detach().sin()), [(8, 50, 64)], 1, 1),
    "matmul": (lambda x, w, b: F.linear(x.relu(), w, b).sigmoid(), [(50, 60), (70, 60), (70,)], 1, 3),
    "distances": (lambda a, b: squared(a, b).sqrt(), [(100, 20), (130, 20)], 1, 2),
    "attention": (lambda q, k, v: (q @ k.mT).softmax(-1) @ v, [(2, 300, 16)] * 3, 1, 3),
}


@pytest.mark.cpu_only
@pytest.mark.parametrize("name", FUSED)
def test_kernel_counts(name):
    body, shapes, forward, backward = FUSED[name]
    f, args = ow.op(body), leaves(*shapes)
    result, count = launches(lambda: f(*args))
    assert count == forward
    assert launches(lambda: torch.autograd.grad(result, args, torch.randn_like(result)))[1] <= backward
    ow.check(f, *args)


PAIRWISE = {
    "nearest": (lambda a, b, v: squared(a, b).min(-1).values + squared(a, b).min(-2).values.sum(), 3),
    "nearest with ties": (lambda a, b, v: squared(a, b).amin(-1).sum() + squared(a, b).amax(-2).sum(), 9),
    "kernel product": (lambda a, b, v: torch.exp(-squared(a, b) / 9) @ v, 9),
    "product": (lambda a, b, v: (1 + (a @ b.mT).tanh() / 999).prod(-1), 5),
    "log-sum-exp": (lambda a, b, v: (-squared(a, b)).logsumexp(-1), 2),
    "total": (lambda a, b, v: torch.cdist(a, b, 1.5).mean(), 6),
    "variance": (lambda a, b, v: (a @ b.mT).var(-2), 7),
    "masked diagonal": (lambda a, b, v: without_diagonal(squared(a, b)).amin(-1), 8),
    "histogram": (lambda a, b, v: a.new_zeros(9).scatter_add(0, (n := (a @ b.mT).flatten()).ge(99).long(), n), 8),
    "attention": (lambda a, b, v: (a @ b.mT).softmax(-1) @ v, 8),
    "masked attention": (lambda a, b, v: F.scaled_dot_product_attention(a, b, v, is_causal=True), 8),
}


@pytest.mark.parametrize("name", PAIRWISE)
@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.thorough
def test_nothing_the_size_of_the_pairs_is_allocated(name, batch):
    body, width = PAIRWISE[name]
    f, args = ow.op(body), leaves((*batch, 531, width), (*batch, 600, width), (*batch, 600, width))
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
        result = f(*args)
        found = result, torch.autograd.grad(result, args, weights := torch.randn_like(result), materialize_grads=True)
    assert 0 < max(event.cpu_memory_usage for event in recorded.events()) < 531 * 600
    exact = [arg.detach().double().requires_grad_() for arg in args]
    result = body(*exact)
    expected = result, torch.autograd.grad(result, exact, weights.double(), materialize_grads=True)
    assert_close(found, expected, rtol=2e-3, atol=2e-3, check_dtype=False)


@pytest.mark.parametrize("width", [3, 20, 200, 300])
def test_an_extreme_of_a_pairwise_tensor_is_one_of_its_elements(width):
    def body(a, b):
        distances = squared(a, b)
        return (distances == distances.min(1, keepdim=True).values).sum(1)

    assert ow.op(body)(torch.randn(1500, width), torch.randn(1400, width)).min() >= 1


@pytest.mark.parametrize("shape", [(37, 50, 70), (5, 300, 1), (40, 9, 16)])
def test_a_sum_masked_by_a_count_of_any_size(shape):
    rows, slots, width = shape

    def body(table, indices, counts):
        is_used = torch.arange(indices.shape[1]) < counts[:, None]
        return torch.where(is_used[..., None], table[indices], 0).sum(1)

    table, indices = torch.randn(11, width), torch.randint(11, (rows, slots))
    counts = torch.randint(-1, slots + 3, (rows,))
    expected = body(table, indices, counts)
    assert_close(ow.op(body)(table, indices, counts), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.cpu_only
@pytest.mark.parametrize(("keys", "way"), [(1500, "staged for each thread: float32[256,"), (500_000, "Sweep")])
def test_a_pairwise_softmax_keeps_one_block_of_scores(keys, way):
    q, k, v = leaves((64, 16), (keys, 16), (keys, 16))
    f = ow.op(lambda q, k, v: (q @ k.T).softmax(-1) @ v)
    forward = f.explain(q.repeat(1000, 1), k, v).partition("saved for backward")[0]
    assert way in forward and f"[{keys}" not in forward and "MB of states" not in forward


def test_a_streamed_softmax_handles_infinities_and_late_maxima():
    def body(a, b, bias):
        scores = a @ b.T + bias
        return scores.softmax(-1) @ b, scores.logsumexp(-1)

    a, b = torch.randn(700, 6), torch.randn(900, 6)
    ramp = torch.linspace(-500, 500, 900)
    for bias in (
        ramp,
        -ramp,
        ramp.where(ramp > 200, -torch.inf),
        ramp * 0 - torch.inf,
        ramp.where(ramp < 499, torch.inf),
    ):
        expected = body(a.double(), b.double(), bias.double())
        assert_close(ow.op(body)(a, b, bias), expected, rtol=1e-3, atol=1e-3, equal_nan=True, check_dtype=False)


@pytest.mark.cpu_only
def test_new_sizes_and_floats_compile_only_a_few_buckets():
    f = ow.op(lambda x, w, k: (x * x.shape[-1] ** -0.5 + k).softmax(-1).cosh() * w)
    before = ow.cache_info()
    for step in range(150):
        x, w = leaves((5 + 7 * step % 300, 5 + 13 * step), (5 + 13 * step,))
        result = f(x, w, step / 7)
        assert_close(result, f.reference(x, w, step / 7))
        result.sum().backward()
    after = ow.cache_info()
    assert after.compiles + after.disk_hits - before.compiles - before.disk_hits <= 10


@pytest.mark.cpu_only
def test_pointwise_ops_share_a_kernel_across_ranks():
    f = ow.op(lambda x: x.sin() * 1.2345)
    f(torch.randn(10))
    before = ow.cache_info().compiles
    for shape in ((2,), (3, 4), (5, 1, 7), (2, 3, 4, 5), (1000, 1000)):
        f(torch.randn(shape))
    assert ow.cache_info().compiles == before


@pytest.mark.parametrize(
    "body",
    [
        lambda x, i: x.sum(),
        lambda x, i: x.square().sum(0),
        lambda x, i: x[i].sin(),
        lambda x, i: x.T @ x,
        lambda x, i: torch.zeros_like(x).index_add(0, i, x),
    ],
)
def test_the_thread_count_changes_no_bit(body):
    (x,), indices, threads, results = leaves((5000, 130)), torch.randint(50, (5000,)), torch.get_num_threads(), []
    try:
        for count in (1, 2, 3):
            torch.set_num_threads(count)
            result = ow.op(body)(x, indices)
            results.append((result, torch.autograd.grad(result, x, result.detach())[0]))
    finally:
        torch.set_num_threads(threads)
    assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)


@pytest.mark.thorough
def test_a_long_body_compiles():
    def body(x):
        for step in range(600):
            x = x * 0.999 + step / 1000 if step % 10 else x.sin()
        return x

    ow.check(ow.op(body), torch.randn(50))


@pytest.mark.parametrize(
    "step", [lambda x: (x + x.roll(1, 0) + x.roll(-1, 1)) / 3, lambda x: x + F.layer_norm(x, (40,)).sin() / 9]
)
def test_chains_of_stencils_and_norms_do_not_multiply_out(step):
    def body(x):
        for _ in range(12):
            x = step(x)
        return x

    f, (x,) = ow.op(body), leaves((30, 40))
    assert len(f.source(x).splitlines()) < 100_000
    assert_close(
        torch.autograd.grad(f(x).sin().sum(), x), torch.autograd.grad(body(x).sin().sum(), x), rtol=1e-3, atol=1e-4
    )


def test_gathers_from_one_table_share_the_memory_of_its_gradient():
    def body(table, places):
        return sum(table[(places + n) % 1000].sin() for n in range(4))

    f, (table,), places = ow.op(body), leaves((1000, 32)), torch.randint(1000, (900,))
    assert "is a temporary float32[1000, 32]" not in f.explain(table, places)
    ow.check(f, table, places)


def test_a_scatter_that_is_read_is_not_written_over():
    def body(x, places, values):
        first = x.index_add(0, places, values)
        second = first.index_add(0, places.flip(0), first[:60] * values)
        return first, second.index_add(0, places // 2, values).index_add(0, places // 3, values.sin())

    x, values = leaves((100, 20), (60, 20))
    ow.check(ow.op(body), x, torch.randint(100, (60,)), values)


def test_the_halves_of_boxes_share_their_passes_over_the_pairs():
    def body(a, b):
        sides = a[:, None, 2:].minimum(b[:, 2:]) - a[:, None, :2].maximum(b[:, :2])
        return sides[..., 0] * sides[..., 1]

    f, args = ow.op(body), leaves((600, 4), (500, 4))
    assert "temporary float32[600, 500" not in f.explain(*args)
    ow.check(f, *args)
    with pytest.raises(RuntimeError):
        f(*leaves((600, 5), (500, 5)))
