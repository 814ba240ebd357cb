"""Functions compiled below autograd, and outputs that are written over inputs."""

import pytest
import torch
from oracle import formula

import opwright as ow
from opwright.ops.fused import Fused


@pytest.mark.parametrize(
    ("text", "kernels"),
    [
        ("x * 2 + y, y - x", 1),
        ("y, x", None),
        ("x, y + 1", 1),
        ("x.flip(0) + y, y * 3", None),
        ("x.t(), y.roll(1, 1)", None),
        ("x @ y, y + 1", None),
        ("x - x[:3].sum(0), y + x[:, :2].sum(1, keepdim=True)", None),
        ("x.softmax(1), y - y.mean(0)", None),
        ("x.index_add(0, torch.arange(37, device=x.device) // 2, y), x + y", None),
    ],
)
def test_outputs_written_over_inputs_see_the_old_values(device, text, kernels):
    body, whole = formula(text), torch.randn(2, 40, 74)
    expected = whole.double()
    for view, result in zip(_views(expected), body(*_views(whole.double())), strict=True):
        view.copy_(result)
    whole = whole.to(device)
    x, y = _views(whole)
    before = ow.cache_info().launches
    results = Fused(body)(x, y, into=(0, 1))
    assert kernels in (None, ow.cache_info().launches - before)
    assert results[0] is x and results[1] is y
    torch.testing.assert_close(whole.cpu().double(), expected, rtol=1e-5, atol=1e-5)


def _views(whole):
    return whole[0, 1:38, 3:40], whole[1, :37, ::2]


def test_a_branch_on_a_float_is_taken_again_when_it_changes(device):
    fused, x = Fused(lambda x, s: x * s if s > 0 else x - s), torch.ones(3, device=device)
    assert [fused(x, s).tolist() for s in (2.0, -4.0, 3.0)] == [[2.0] * 3, [5.0] * 3, [3.0] * 3]


def test_sizes_and_scalars_may_come_from_the_host(device):
    fused = Fused(lambda x, n, s: x.sum() * n.shape[0] + s)
    x = torch.ones(3, device=device)
    assert [fused(x, torch.empty(n, device="meta"), torch.tensor(0.5)).item() for n in (5, 7)] == [15.5, 21.5]


def test_random_functions_draw_anew(device):
    fused, x = Fused(torch.rand_like), torch.ones(64, device=device)
    assert not torch.equal(fused(x), fused(x))
