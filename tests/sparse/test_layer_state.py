import pytest
import torch
from torch import nn
from torch.testing import assert_close

from opwright.sparse import StaticSparseLinear


def pruned(inputs=16, outputs=12, block_size=4):
    return StaticSparseLinear.from_linear(nn.Linear(inputs, outputs), block_size, 0.5)


def dense_result(layer, x):
    return x.double() @ layer.weight.to_dense().double().T + layer.bias.double()


@pytest.mark.parametrize(("sizes", "batch"), [((896, 1184, 32), 2), ((25, 15, (3, 5)), 3), ((64, 64, 1), 40)])
def test_an_expanded_input_gives_the_dense_product(sizes, batch):
    layer, row = pruned(*sizes), torch.randn(1, sizes[0], requires_grad=True)
    found, expected = layer(row.expand(batch, -1)), dense_result(layer, row.expand(batch, -1))
    gradients = [torch.autograd.grad(result.sum(), row)[0] for result in (found, expected)]
    assert_close((found, gradients[0]), (expected, gradients[1]), rtol=1e-4, atol=1e-4, check_dtype=False)


def test_a_functional_call_uses_the_pattern_of_the_state_that_it_is_given():
    layer, other, x = pruned(), pruned(), torch.randn(5, 16)
    assert not torch.equal(layer.indices, other.indices)
    assert_close(torch.func.functional_call(layer, dict(other.state_dict()), x), dense_result(other, x).float())
    assert_close(layer(x), dense_result(layer, x).float())


def test_a_layer_loaded_in_inference_mode_still_trains():
    layer, other, x = pruned(), pruned(block_size=2), torch.randn(5, 16)
    with torch.inference_mode():
        layer.load_state_dict(other.state_dict())
    for module in (layer, other):
        module(x).sum().backward()
    assert_close(layer.values.grad, other.values.grad)
