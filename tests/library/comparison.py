"""Comparing a library op with an independent function that PyTorch runs in float64."""

import torch
from hypothesis import settings

import opwright as ow

quick = settings(max_examples=8, deadline=None, derandomize=True, database=None)
TOLERANCES = {torch.float64: 1e-11, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


def assert_matches(ours, oracle, *tensors):
    """The value, and the gradient of every floating-point tensor. The first tensor's dtype sets the tolerance."""
    dtype, results = tensors[0].dtype, []
    for function, own in (ours, dtype), (oracle, torch.float64):
        args = [t.detach().to(own).requires_grad_() if t.is_floating_point() else t for t in tensors]
        value = function(*args)
        assert value.dtype is own
        upstream = torch.randn(value.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(own)
        results.append([value, *torch.autograd.grad(value, [t for t in args if t.requires_grad], upstream)])
    for found, expected in zip(*results, strict=True):
        scale = expected.detach().nan_to_num(0, 0, 0).abs().max().item() if expected.numel() else 0
        tolerance = TOLERANCES[dtype]
        torch.testing.assert_close(found.double(), expected, rtol=tolerance, atol=tolerance * scale, equal_nan=True)


def launches(function):
    """The number of kernels that a call runs, and its result."""
    before = ow.cache_info().launches
    result = function()
    return ow.cache_info().launches - before, result


def saved_elements(function):
    """The size of the largest tensor that a call saves for backward."""
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
        function()
    return max(sizes)
