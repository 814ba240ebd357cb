"""In-place updates of local values are seen through views, as in PyTorch."""

import pytest
import torch
from oracle import assert_all_conform, assert_conforms, batches, formula, table

import opwright as ow

UPDATES = table("""
    z = x.clone(); z += y; z *= 2; z.relu_(); z ~ z = x * 2; z.clamp_(min=0).add_(y, alpha=3); z
    z = x * 2; v = z[0]; z.mul_(3); v ~ z = x * 2; v = z.T[1:]; w = z[1]; v += 1; (z, w)
    z = x * 2; z[0] = y[-1]; z[:, 1:] += y[:, :-1]; z ~ z = x * 2; z.view(-1)[1::3] = 0.5; z
    z = x * 2; z.diagonal().zero_(); z ~ z = x * 2; z.fill_diagonal_(3); z ~ z = x * 2; z[z > 0] = 0; z
    z = x * 2; z[[0, 1], [1, 0]] = y[0, :2]; z ~ z = x * 2; z.masked_fill_(y > 0, 1).tril_(); z
    z = torch.empty_like(x); z[:, 0::2] = x[:, 0::2].sin(); z[:, 1::2] = y[:, 1::2]; z
    z = x * 2; F.relu(z, inplace=True); z ~ z = x > 0; z &= y > 0; z ^= True; z ~ z = x.long(); z <<= 2; z //= 3; z
    z = x * 2; w = z.clone(); w += 1; z ~ z = x * 2; w = z.flip(0); w += 1; z ~ z = x * 2; w = z[[0]]; w += 1; z
    z = x * 2; w = z[True]; w += 1; z ~ z = x * 2; w = +z; w += 1; z ~ z = x * 2; w = torch.as_tensor(z); w += 1; z
    z = x * 2; w = z.to(z.dtype); w += 1; z ~ z = (x * 2).reshape(-1); z += 1; z
    z = x * 2; v = z[0]; z.t_().unsqueeze_(0); v += z.ndim; z ~ z = x * 2; z.detach_(); z * y
    z = x.new_empty(0); torch.add(x.detach(), 1, out=z); z ~ z = x * 2; z[1:].copy_(y[0]); z
    z = x * 2; z.detach().mul_(3); z * y ~ z = x * 2; w = z.detach(); w += y; z[0] = 1; (z, w)
    z = x * 2; z.data[0] = 1; z
""")


@pytest.mark.parametrize("formulas", batches(UPDATES, 9), ids=lambda formulas: formulas[0])
def test_updates_match_eager(formulas):
    assert_all_conform(formulas, *torch.randn(2, 3, 4))


def test_an_update_without_grad_keeps_the_old_gradient():
    def clipped(x):
        z = x * 2
        with torch.no_grad():
            z.clamp_(-1, 1)
        return z * x

    assert_conforms(clipped, torch.randn(9))


@pytest.mark.parametrize(
    "alias", ["z.reshape(-1)", "z.contiguous()", "torch.atleast_2d(z)", "torch.einsum('ij->ji', z)"]
)
def test_an_update_through_an_uncertain_alias_is_refused(alias):
    with pytest.raises(ow.TraceError, match=r"\.clone\(\)"):
        ow.op(formula(f"z = x * 2; w = {alias}; w += 1; z", "x"))(torch.ones(2, 2))
