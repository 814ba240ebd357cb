"""Compares one rank's results and derivatives with a single process that holds every rank's tensors in float64."""

import torch
import torch.distributed as dist

TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}  # Relative to the largest element.


def widened(x):
    return x.detach().to(torch.complex128 if x.is_complex() else torch.float64, copy=True)


def strided(x):
    """`x`'s values, with gaps between them and the axes stored in reverse order."""
    reverse = tuple(reversed(range(x.ndim)))
    return x.new_empty((*x.shape[::-1], 2))[..., 0].permute(reverse).copy_(x)


def assert_matches(actual, expected, dtype):
    assert actual.dtype == dtype
    scale = expected.detach().abs().nan_to_num(0, 0, 0).max().item() if expected.numel() else 0
    tolerance = TOLERANCE.get(dtype, 1e-11) * max(scale, 1e-3)
    torch.testing.assert_close(widened(actual), expected.detach(), rtol=0, atol=tolerance, equal_nan=True)


def check(sharded, unsharded, *operands, group=None, order=1, layout=strided):
    """Checks `sharded(*this rank's operands)` and its derivatives up to `order`.

    An operand is a list with one tensor for each rank, or a single tensor if it is replicated. `unsharded` takes them
    in that form, and returns its result in that form too.
    """
    rank = dist.get_rank(group) if dist.is_initialized() else 0

    def own(value):
        return value[rank] if isinstance(value, list) else value

    def each(function, value):
        return [function(x) for x in value] if isinstance(value, list) else function(value)

    def flatten(values):
        return [x for value in values for x in (value if isinstance(value, list) else [value])]

    def compare(results, expected):
        for result, value in zip(results, expected, strict=True):
            assert_matches(result, own(value), dtype)

    def derivatives(outputs, inputs, cotangents):
        return torch.autograd.grad(outputs, inputs, cotangents, create_graph=order > 1, materialize_grads=True)

    dtype = own(operands[0]).dtype
    local = [layout(own(operand)).detach().requires_grad_() for operand in operands]
    whole = [each(lambda x: widened(x).requires_grad_(), operand) for operand in operands]
    results, expected = [sharded(*local)], [unsharded(*whole)]
    compare(results, expected)
    for _ in range(order):
        # Each cotangent joins the inputs, so that even a linear function has further derivatives to check.
        cotangents = [each(lambda x: torch.randn(x.shape, dtype=dtype), value) for value in expected]
        local_cotangents = [layout(own(value)).detach().requires_grad_(order > 1) for value in cotangents]
        whole_cotangents = [each(lambda x: widened(x).requires_grad_(), value) for value in cotangents]
        results = derivatives(results, local, local_cotangents)
        found = iter(derivatives(flatten(expected), flatten(whole), flatten(whole_cotangents)))
        expected = [each(lambda _, found=found: next(found), value) for value in whole]
        compare(results, expected)
        local, whole = local + local_cotangents, whole + whole_cotangents


def per_rank(size, *shape, dtype=torch.float64):
    """A different random tensor for each rank, the same list on all of them."""
    return [torch.randn(shape, dtype=dtype) for _ in range(size)]
