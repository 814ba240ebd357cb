"""Ops, the library and sparse layers on a device's own tensors."""

import warnings

import pytest
import torch
from torch.testing import assert_close

import opwright as ow
from opwright import sparse


def _results(function, tensors):
    tensors = [t.detach().requires_grad_(t.is_floating_point()) for t in tensors]
    result = function(*tensors)
    gradients = torch.autograd.grad(result, [t for t in tensors if t.requires_grad], result.detach())
    return [tensor.detach().cpu().double() for tensor in (result, *gradients)]


@pytest.mark.parametrize(
    ("function", "make"),
    [
        (ow.rms_norm, lambda: [torch.randn(33, 70), torch.randn(70)]),
        (ow.cross_entropy, lambda: [torch.randn(33, 70), torch.randint(70, (33,))]),
        (lambda a, b: ow.distance_matrix(a, b, 1), lambda: [torch.randn(33, 20), torch.randn(47, 20)]),
    ],
    ids=["rms_norm", "cross_entropy", "distance_matrix"],
)
def test_the_library_runs_its_own_kernels(device, function, make):
    tensors, before = make(), ow.cache_info().launches
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        found = _results(function, [tensor.to(device) for tensor in tensors])
    assert ow.cache_info().launches > before
    exact = _results(function, [t.double() if t.is_floating_point() else t for t in tensors])
    assert_close(found, exact, rtol=1e-4, atol=1e-4)


def test_a_sparse_product_and_its_gradients(device):
    dense = torch.randn(48, 64) * (torch.rand(3, 4) < 0.6).repeat_interleave(16, 0).repeat_interleave(16, 1)
    matrix, x = sparse.StaticSparseMatrix(dense.to_sparse_bsr((16, 16))).to(device), torch.randn(64, 40)
    found = _results(lambda x: matrix @ x, [x.to(device)])
    assert_close(found, _results(lambda x: dense.double() @ x, [x.double()]), rtol=1e-4, atol=1e-3)


def test_views_with_offsets_and_python_floats(device):
    x = torch.randn(9, 40)
    f = ow.op(lambda x, p: x * (p / (1 + p)) ** 2 + p)
    for p in (0.25, 3.0):
        assert_close(f(x.to(device)[2:, 1:33], p).cpu(), f.reference(x[2:, 1:33], p))
