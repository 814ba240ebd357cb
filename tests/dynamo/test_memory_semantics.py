"""Updates in place, aliases and strides."""

import pytest
import torch
from dynamo.comparison import assert_matches, assert_near, compiled, randn, watched
from oracle import formula, table

UPDATES = table("""
x.add_(y); x * 2 ~ x.mul_(2); y.sub_(x); x + y ~ x[1:].mul_(3); x.add_(1).sum(0)
t = x.clone(); x.copy_(y); y.copy_(t); None ~ x.copy_(x.T.clone()); y + x ~ x.copy_(x.roll(1, 0)); None
old = x @ y; x.zero_(); old ~ x.sub_(x.mean(0)); x @ y ~ x.copy_(x @ y); None ~ x.T.add_(y); x[0]
x.index_add_(0, torch.tensor([1, 1, 4]), y[:3]); None ~ x.copy_(y[0]); None ~ z = x.exp(); x.copy_(z); z
a = x.flip(0) @ y; x.add_(1); b = x @ a; y.copy_(b); a ~ x.copy_(y.T); y.mul_(2); None
""")


@pytest.mark.parametrize("text", UPDATES)
def test_inputs_are_updated_by_kernels(text):
    assert_matches(formula(text), randn(6, 6, grad=False), randn(6, 6, grad=False))


READ_BEFORE_AN_UPDATE = table("""
v = x.T.reshape(-1).abs(); x.mul_(1.5); v ~ v = (x * 2).sin(); x.add_(y); v ~ v = (x[1:].T + 1).cos(); x.zero_(); v
v = y * (c * 2); c.add_(1); v ~ v = (y + c.T).sin(); c.T[1:].neg_(); v
v = (y * c.clone()).sin(); c.copy_(v.detach()); v
""")


@pytest.mark.parametrize("text", READ_BEFORE_AN_UPDATE)
def test_backward_computes_nothing_again_from_an_input_that_was_updated(text):
    function = formula(text, "x, y, c")
    fast = compiled(function)
    inputs = randn(4, 4), randn(4, 4), randn(4, 4, grad=False)
    assert_matches(lambda x, y, c: function(x * 1, y, c), *inputs, fast=lambda x, y, c: fast(x * 1, y, c))


def test_an_update_is_one_kernel_and_keeps_to_its_view(device):
    whole = torch.arange(40.0).view(5, 8).to(device)
    work = assert_matches(lambda x, y: x.mul_(y).add_(1), whole[1:4, ::2], torch.full((4,), 2.0).to(device))
    wanted = torch.arange(40.0).view(5, 8)
    wanted[1:4, ::2] = wanted[1:4, ::2] * 2 + 1
    assert_near(whole, wanted)
    assert work.launches == 1


CACHES = table("""
x.index_copy_(0, torch.tensor([2]), y[:1] * 2); (x * y).sum(0) ~ x[2:3] = y[0].sin(); x @ y ~ x[1] = x[0]; x + 1
x[1:] = x[:-1].clone(); x.sum() ~ old = x.sum(0); x[torch.tensor([0, 3])] = x[4:] + y[:2]; x * old
x.copy_(x.index_copy(0, torch.tensor([1]), x[:1])); x * 2 ~ x[torch.tensor([1])] = y[0]; x.T @ x
x[2] = 0; x.clone() ~ x[:, 1] = y[0]; y[3] = x[1]; x + y ~ old = x.clone(); x[0] = y[1]; old @ x
""")


@pytest.mark.parametrize("text", CACHES)
def test_part_of_an_input_is_updated_and_then_read(text):
    work = assert_matches(formula(text), randn(6, 6, grad=False), randn(6, 6, grad=False), left=None)
    assert set(work.left) <= {"aten.copy_.default", "aten.index_copy_.default", "aten.index_put_.default"}


@pytest.mark.parametrize("update", ["x.index_copy_(0, y, torch.ones(1, 64))", "x[3:4] = 1"])
def test_updating_a_cache_never_copies_it(update):
    fast = compiled(formula(f"{update}; x.sum(0)"))
    cache, place = torch.zeros(1000, 64), torch.tensor([3])
    with watched() as work:
        fast(cache, place)
    assert ["sum"] in work.regions and not any("copy_" in region for region in work.regions)
    with torch.profiler.profile(profile_memory=True) as profile:
        assert fast(cache, place).tolist() == [1] * 64
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < cache.nbytes / 4


def test_an_update_is_seen_by_autograd():
    x, weight = randn(4, grad=False), randn(4)
    product = (x * weight).sum()
    compiled(lambda x: x.add_(1))(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


def test_a_gradient_flows_through_an_updated_input():
    def outer(inner):
        return lambda x: (lambda y: inner(y) * y)(x * 2)

    assert_matches(outer(lambda y: y.sigmoid_()), randn(5), fast=outer(compiled(lambda y: y.sigmoid_())))


def test_inputs_that_overlap():
    def shifted(a, b):
        a.add_(1)
        return a * b

    ours, theirs = torch.arange(8.0), torch.arange(8.0)
    assert_near((compiled(shifted)(ours[1:], ours[:-1]), ours), (shifted(theirs[1:], theirs[:-1]), theirs))


LAYOUTS = table("""
x.T * 2 ~ (x + y).T ~ x.T.contiguous() ~ x.T + y.T.contiguous() ~ (x * 2)[1:, ::2] ~ x.exp().expand(2, 4, 6)
x.view(1, 2, 3, 4).contiguous(memory_format=torch.channels_last).relu() ~ (x + 1).as_strided((2, 2), (1, 7), 3) * 2
x.sum(0, keepdim=True).T ~ x[:0] + 1 ~ (x * 2).view(torch.int32) & 1 ~ torch.empty_strided((4, 6), (1, 8)).copy_(x)
""")


def test_results_have_the_strides_of_eager_pytorch():
    bodies = list(map(formula, LAYOUTS))

    def every(x, y):
        return [body(x, y) for body in bodies]

    x, y = torch.randn(4, 6), torch.randn(4, 6)
    for text, got, wanted in zip(LAYOUTS, compiled(every)(x, y), every(x, y), strict=True):
        torch.testing.assert_close(got, wanted, check_stride=True, msg=text)


def test_results_share_memory_exactly_where_they_do_in_pytorch():
    def several(x):
        y = x + 1
        return x[1], x.clone(), y, y[0], y.clone(), x.sin(), x.sin()

    def sharing(tensors):
        return [[a.untyped_storage() is b.untyped_storage() for a in tensors] for b in tensors]

    x = torch.randn(3, 4)
    assert sharing([x, *compiled(several)(x)]) == sharing([x, *several(x)])


def test_inputs_may_start_anywhere_in_their_storage(device):
    fast, memory = compiled(lambda x: x[2:].T * x[:2].T), torch.randn(80).to(device)
    for start in (0, 3, 16):
        x = memory[start : start + 64].view(4, 16)
        assert_near(fast(x), x.cpu()[2:].T * x.cpu()[:2].T)


def test_saved_tensors_may_come_back_in_another_layout():
    x, w = randn(2, 6, 4), randn(4, 5)
    fast = compiled(lambda x, w: (x @ w).sin())
    for unpack in (lambda t: t, lambda t: t.transpose(0, -1).contiguous().transpose(0, -1), lambda t: (-t)._neg_view()):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t, unpack):
            assert_matches(lambda x, w: (x @ w).sin(), x, w, fast=fast)
