import pytest
import torch
import torch.nn.functional as F
from library.comparison import assert_matches
from torch.testing import assert_close

import opwright as ow


def in_closed_form(u, dt, a, b, c):
    """Each output as a sum over the inputs up to its own."""
    elapsed = dt.cumsum(0)[:, None] - dt.cumsum(0)
    is_past = torch.ones(len(u), len(u)).tril().bool().view(len(u), len(u), *[1] * u.ndim)
    weights = (elapsed[..., None] * a).masked_fill(~is_past, -torch.inf).exp()
    return torch.einsum("ts...dn,s...d,s...n,t...n->t...d", weights, dt * u, b, c)


def by_matrices(q, k, v, decay, rate):
    s, ys = 0 * k[0][..., None] * v[0][..., None, :], []
    for t in range(len(q)):
        key, share = k[t][..., None], rate[t].reshape(*k.shape[1:-1], 1, 1)
        kept = decay[t].reshape(*k.shape[1:-1], -1, 1) * s
        s = (torch.eye(k.shape[-1]) - share * key @ key.mT) @ kept + share * key @ v[t][..., None, :]
        ys.append((q[t][..., None, :] @ s).squeeze(-2))
    return torch.stack(ys)


def mamba_arguments(*leading):
    u, b, c = torch.randn(*leading, 19), torch.randn(*leading, 4), torch.randn(*leading, 4)
    return [u, torch.rand_like(u) / 2, -torch.rand(19, 4), b, c]


def delta_arguments(*leading, gates=((1,), (1,))):
    q, k, v = torch.randn(*leading, 5), F.normalize(torch.randn(*leading, 5), dim=-1), torch.randn(*leading, 9)
    return [q, k, v, *(torch.rand(*leading, *shape) for shape in gates)]


@pytest.mark.parametrize(
    ("leading", "dtype"), [((17, 2), torch.float32), pytest.param((6,), torch.bfloat16, marks=pytest.mark.thorough)]
)
def test_selective_scan_is_its_closed_form(leading, dtype):
    arguments = [x.to(dtype) for x in mamba_arguments(*leading)]
    assert_matches(ow.selective_scan, in_closed_form, *arguments)


@pytest.mark.parametrize("gates", [((1,), (1,)), pytest.param(((5,), ()), marks=pytest.mark.thorough)])
def test_gated_delta_rule_is_a_product_of_reflections(gates):
    assert_matches(ow.gated_delta_rule, by_matrices, *delta_arguments(21, 2, 3, gates=gates))


@pytest.mark.parametrize(("op", "make"), [(ow.selective_scan, mamba_arguments), (ow.gated_delta_rule, delta_arguments)])
def test_a_sequence_can_be_continued_from_its_state(op, make):
    arguments, state, pieces = make(9, 2), None, []
    for part in slice(0, 8), slice(8, 9):
        y, state = op(*(x[part] if x.ndim > 2 else x for x in arguments), state, return_state=True)
        pieces.append(y)
    assert_close((torch.cat(pieces), state), op(*arguments, return_state=True))


@pytest.mark.parametrize(("op", "make"), [(ow.selective_scan, mamba_arguments), (ow.gated_delta_rule, delta_arguments)])
@pytest.mark.parametrize("position", range(5))
def test_an_argument_of_another_shape_is_refused(op, make, position):
    arguments = make(9, 2)
    arguments[position] = arguments[position][1:]
    with pytest.raises(ValueError, match="must have the shape"):
        op(*arguments)
