"""Updates of inputs whose memory is shared, or seen through a lazy flag."""

import itertools
import random

import pytest
import torch
from dynamo.comparison import assert_near, compiled, watched
from oracle import formula, table

from opwright.ops.overlap import may_overlap, overlapping_pairs

SHIFTS = [(8, 0), (1, 0), (0, 2), (0, 0), (0, 8)]


def test_an_update_after_a_call_on_separate_tensors(device):
    fast = compiled(lambda x, y: x.copy_(x + y))
    fast(torch.ones(63).to(device), torch.ones(63).to(device))
    b = torch.ones(64).to(device)
    fast(b[1:], b[:-1])
    assert b.tolist() == [1] + [2] * 63


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("first", [0, 1])
def test_each_call_may_overlap_differently(device, first, dynamic):
    body = formula("x.copy_(x + y); z = x * y; y.mul_(2); z + x")
    fast = compiled(body, dynamic=dynamic)
    for i, j in SHIFTS[first:]:
        ours, theirs = torch.arange(16.0).to(device), torch.arange(16.0)
        with watched() as work:
            got = fast(ours[i : i + 8], ours[j : j + 8])
        assert_near((got, ours), (body(theirs[i : i + 8], theirs[j : j + 8]), theirs))
        assert abs(i - j) < 8 or (work.launches and not work.left)


def test_the_log_says_once_that_pytorch_ran_the_graph():
    fast, b = compiled(lambda x, y: x.copy_(x + y)), torch.ones(9)
    with watched() as work:
        fast(b[1:], b[:-1])
        fast(b[1:], b[:-1])
    assert work.left == ["a whole graph"] and work.launches == 0


def test_tensors_on_one_array_overlap_without_sharing_a_storage():
    body = formula("x.add_(1); x * y")
    ours, theirs = torch.arange(8.0).numpy(), torch.arange(8.0)
    assert_near(compiled(body)(torch.from_numpy(ours[1:]), torch.from_numpy(ours[:-1])), body(theirs[1:], theirs[:-1]))


def test_inputs_that_only_interleave_are_updated_by_kernels(device):
    body = formula("x.mul_(y); y.add_(x); None")
    ours, theirs = torch.arange(24.0).view(4, 6).to(device), torch.arange(24.0).view(4, 6)
    with watched() as work:
        compiled(body)(*ours.chunk(2, 1))
    body(*theirs.chunk(2, 1))
    assert_near(ours, theirs)
    assert work.launches and not work.left


@pytest.mark.parametrize("text", table("x.add_(y); x * 2 ~ y.add_(x); x[0] * y ~ x[1:].copy_(y[1:]); x"))
def test_a_lazily_negated_input(device, text):
    body = formula(text)
    fast = compiled(body)
    for view in (lambda t: t, torch._neg_view):
        ours, theirs = torch.arange(8.0).view(2, 4).to(device), torch.arange(8.0).view(2, 4)
        assert_near((fast(view(ours[0]), ours[1]), ours), (body(view(theirs[0]), theirs[1]), theirs))


@pytest.mark.parametrize("view", [torch.conj, lambda z: z.conj().imag])
def test_a_lazily_conjugated_input(view):
    body, ours = formula("x.add_(y); x * 2"), torch.randn(4, dtype=torch.complex64)
    theirs, y = ours.clone(), torch.randn_like(view(ours))
    torch.testing.assert_close((compiled(body)(view(ours), y), ours), (body(view(theirs), y), theirs))


def test_an_expanded_input_is_refused_as_in_eager_pytorch():
    with pytest.raises(RuntimeError, match="more than one element"):
        compiled(lambda x, y: x.add_(y))(torch.ones(1).expand(4), torch.ones(4))


@pytest.mark.parametrize("start", [2, 4])
def test_gradients_through_two_views_of_which_one_is_updated(start):
    def gradient(function):
        leaf = torch.arange(8.0, requires_grad=True)
        whole = leaf.clone()
        return torch.autograd.grad(function(whole[:4], whole[start : start + 4]).sum() + whole.sum(), leaf)

    body = formula("x[1:].mul_(2); y * y")
    assert_near(gradient(compiled(body)), gradient(body))


def test_overlap_is_exactly_a_byte_in_common():
    chance, memory = random.Random(0), torch.zeros(256, dtype=torch.uint8)

    def some_view():
        shape = [chance.randrange(4) for _ in range(chance.randrange(3))]
        typed = memory.view(chance.choice([torch.uint8, torch.int16, torch.int32]))
        return typed.as_strided(shape, [chance.randrange(7) for _ in shape], chance.randrange(12))

    def bytes_of(view):
        memory.zero_()
        view.fill_(255 if view.dtype is torch.uint8 else -1)
        return memory.bool()

    for _ in range(100):
        views = [some_view() for _ in range(5)]
        pairs = {
            p for p in itertools.combinations(range(5), 2) if (bytes_of(views[p[0]]) & bytes_of(views[p[1]])).any()
        }
        assert may_overlap(*views[:2]) == ((0, 1) in pairs)
        assert {tuple(sorted(pair)) for pair in overlapping_pairs(views, {1, 3})} == {p for p in pairs if {1, 3} & {*p}}
