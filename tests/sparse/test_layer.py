"""StaticSparseLinear as a PyTorch module."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from sparse.matrices import TOLERANCE, assert_close, assert_same_with_gradients, coo, dense_of, random_sparse, weight_of
from torch import nn

from opwright.sparse import StaticSparseLinear, StaticSparseMatrix, magnitude_prune


def random_layer(count=5, dtype=torch.float32):
    return StaticSparseLinear(random_sparse(count=count), torch.randn(6)).to(dtype)


def assert_like_dense(run, layer, x):
    expected = F.linear(x.requires_grad_().double(), weight_of(layer), layer.bias.double())
    assert_same_with_gradients(run(x), expected, [x, layer.values, layer.bias])


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("leading", [(), (5,), (2, 3)])
def test_values_and_gradients_match_a_dense_layer(leading, dtype):
    layer = random_layer(dtype=dtype)
    assert layer.indices.dtype is torch.int64
    assert_like_dense(layer, layer, torch.randn(*leading, 12).to(dtype))


def test_a_layer_of_no_blocks_is_its_bias():
    layer = random_layer(count=0)
    assert_like_dense(layer, layer, torch.randn(5, 12))


def test_the_weight_can_be_used_directly():
    layer = random_layer()
    assert_like_dense(lambda x: F.linear(x, layer.weight, bias=layer.bias), layer, torch.randn(5, 12))
    assert_like_dense(lambda x: x @ layer.weight.T + layer.bias, layer, torch.randn(5, 12))
    assert torch.equal(weight_of(StaticSparseLinear(layer.weight.T)), weight_of(layer).T)


def test_training_follows_a_masked_dense_layer_and_leaves_the_original_alone():
    dense, x = nn.Linear(12, 6, dtype=torch.float64), torch.randn(5, 12, dtype=torch.float64)
    layer = StaticSparseLinear.from_linear(dense, (2, 3), 0.5)
    dense.weight.data = dense_of(magnitude_prune(dense.weight, (2, 3), 0.5))
    mask = dense.weight != 0
    dense.weight.register_hook(lambda gradient: gradient * mask)
    for model in layer, dense:
        optimiser = torch.optim.AdamW(model.parameters(), lr=0.1)
        for _ in range(3):
            optimiser.zero_grad()
            model(x).square().sum().backward()
            optimiser.step()
    assert_close(layer(x), dense(x))


def test_a_frozen_layer_stays_frozen():
    layer = StaticSparseLinear.from_linear(nn.Linear(4, 4).requires_grad_(False).eval(), 2, 0.5)
    assert not (layer.training or layer.values.requires_grad or layer.bias.requires_grad)


def test_a_weight_too_large_to_form_still_trains():
    layer = StaticSparseLinear(coo(torch.tensor([[0], [1]]), torch.ones(1, 16, 16), (1 << 12, 1 << 14)))
    x = torch.ones(1, 1 << 18, requires_grad=True)
    layer(x).sum().backward()
    assert x.grad.sum() == layer.values.grad.sum() == 256


def test_autocast_lowers_the_product_but_not_the_parameters():
    layer = random_layer()
    with torch.autocast("cpu", torch.bfloat16):
        result = layer(torch.ones(5, 12))
        assert (StaticSparseMatrix(random_sparse()) @ torch.ones(12).double()).dtype is torch.float64
    result.sum().backward()
    assert result.dtype is torch.bfloat16 and layer.values.grad.dtype is torch.float32
    assert_close(result, (weight_of(layer).sum(1) + layer.bias).expand(5, 6))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_a_copy_is_independent(duplicate):
    layer, x = random_layer(), torch.randn(5, 12)
    other, expected = duplicate(layer), layer(x)
    layer.load_state_dict(random_layer().state_dict())
    assert torch.equal(other(x), expected)


def test_a_meta_layer_gives_shapes():
    result = random_layer().to("meta")(torch.empty(2, 5, 12, device="meta"))
    assert result.is_meta and result.shape == (2, 5, 6)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_torch_compile_makes_one_graph_and_follows_a_new_pattern(backend):
    torch.compiler.reset()
    layer = random_layer()
    compiled = torch.compile(layer, fullgraph=True, backend=backend)
    for count in 5, 5, 8:
        layer.load_state_dict(random_layer(count).state_dict())
        assert_like_dense(compiled, layer, torch.randn(2, 5, 12))


@pytest.mark.parametrize(
    ("product", "fullgraph"),
    [(lambda w, x: w @ x, False), (lambda w, x: x @ w, False), (lambda w, x: F.linear(F.linear(x, w), w.T), True)],
    ids=["left", "right", "linear"],
)
def test_torch_compile_keeps_the_order_of_a_product_with_a_matrix(product, fullgraph):
    torch.compiler.reset()
    matrix, x = StaticSparseMatrix(random_sparse(grid=(3, 2))), torch.randn(6, 6, dtype=torch.float64)
    compiled = torch.compile(product, fullgraph=fullgraph, backend="aot_eager")
    assert_close(compiled(matrix, x), product(matrix.to_dense(), x))


def test_wrong_sizes_give_the_numbers():
    with pytest.raises(RuntimeError, match=r"be 12.*\(3, 8\)"):
        random_layer()(torch.ones(3, 8))
    with pytest.raises(ValueError, match=r"\(6,\), not \(12,\)"):
        StaticSparseLinear(random_sparse(), torch.ones(12))
