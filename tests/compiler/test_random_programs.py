import pytest
import torch
from compiler.random_programs import body_of, random_program
from torch.testing import assert_close

import opwright as ow


def values_and_gradients(function, arguments, order):
    arguments = [argument.detach().requires_grad_() for argument in arguments]
    results = found = list(function(*arguments))
    for step in range(order):
        generator = torch.Generator().manual_seed(step)
        weights = [torch.randn(value.shape, generator=generator).to(value.dtype) for value in found]
        pairs = [(value, weight) for value, weight in zip(found, weights, strict=True) if value.requires_grad]
        found = [torch.zeros_like(argument) for argument in arguments]
        if pairs:
            values, weights = zip(*pairs, strict=True)
            found = torch.autograd.grad(
                values, arguments, weights, create_graph=step + 1 < order, materialize_grads=True
            )
        results = [*results, *found]
    return results


def compare(seed):
    source, make_arguments = random_program(seed)
    body = body_of(source)
    f = ow.op(body)
    torch.manual_seed(seed)
    # Ties and thresholds can fall differently in float32, so programs that have them run in float64.
    is_smooth = not any(word in source for word in ("max(", "min(", "where", "gather"))
    dtype = torch.float32 if is_smooth and seed % 2 else torch.float64
    for growth in (0, 1):
        arguments, order = make_arguments(dtype, growth), 2 if seed % 5 == growth == 0 else 1
        try:
            expected = values_and_gradients(body, [argument.double() for argument in arguments], order)
        except (RuntimeError, IndexError):
            with pytest.raises((RuntimeError, IndexError)):
                f(*arguments)
            continue
        usual = values_and_gradients(body, arguments, order)
        for ours, exact, eager in zip(values_and_gradients(f, arguments, order), expected, usual, strict=True):
            tolerance = (exact.abs().max() + 1) * (1e-4 if dtype is torch.float32 else 1e-9) + 20 * (
                eager - exact
            ).abs().max()
            assert ours.dtype is dtype
            assert_close(ours.double(), exact, rtol=0, atol=tolerance.item(), msg=lambda text: f"{text}\n{source}")


@pytest.mark.parametrize("seed", [*range(60), 2100, 2302])
@pytest.mark.thorough
def test_a_random_program_matches_pytorch(seed):
    compare(seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(60, 1000))
def test_many_random_programs_match_pytorch(seed):
    compare(seed)
