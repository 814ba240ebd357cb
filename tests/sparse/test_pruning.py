"""Pruning one matrix, and a whole model."""

import copy
import math

import pytest
import torch
from sparse.matrices import assert_close, dense_of, weight_of
from torch import nn
from torch.nn.utils import parametrizations, prune

from opwright.sparse import StaticSparseLinear, magnitude_prune, sparsify


@pytest.mark.parametrize("ord", [1, 2, "fro", math.inf])
@pytest.mark.parametrize("block", [(1, 1), (1, 4), (3, 2)])
def test_the_blocks_of_largest_norm_are_kept(block, ord):
    matrix = torch.randn(8, 12, dtype=torch.float64).T
    tiles = [tile for rows in matrix.split(block[0]) for tile in rows.split(block[1], 1)]
    norms = torch.stack([torch.linalg.norm(tile, ord) for tile in tiles])
    kept = (norms > norms.median()).view(12 // block[0], -1)
    expected = matrix * torch.kron(kept.double(), torch.ones(block))
    assert torch.equal(dense_of(magnitude_prune(matrix, block, 0.5, ord)), expected)


@pytest.mark.parametrize(("density", "count"), [(0, 0), (0.29, 29), (0.299, 29), (1, 100)])
def test_the_count_rounds_down_and_ties_keep_the_first(density, count):
    sparse = magnitude_prune(torch.ones(20, 20, dtype=torch.bfloat16), 2, density)
    assert sparse.dtype is torch.bfloat16
    assert (sparse.indices()[0] * 10 + sparse.indices()[1]).tolist() == list(range(count))


def test_pruning_does_not_hide_a_nan():
    matrix = torch.ones(4, 4)
    matrix[3, 3] = torch.nan
    assert magnitude_prune(matrix, 2, 0.25).values().isnan().any()


@pytest.mark.parametrize(
    ("block", "density", "message"),
    [(3, 0.5, "3 x 3.*6 x 8"), (0, 0.5, "got 0"), (2, 1.5, "1.5"), (2, -0.1, "-0.1"), (2, math.nan, "nan")],
)
def test_bad_arguments_give_the_numbers(block, density, message):
    with pytest.raises(ValueError, match=message):
        magnitude_prune(torch.ones(6, 8), block, density)


def test_nested_layers_are_converted_and_those_that_do_not_divide_are_left():
    model = nn.Sequential(nn.Linear(8, 8), nn.Sequential(nn.ReLU(), nn.Linear(8, 4, bias=False)), nn.Linear(4, 3))
    x = torch.randn(5, 8)
    expected = model(x)
    assert sparsify(model, 4, 1.0) == ["0", "1.1"] and type(model[2]) is nn.Linear
    assert_close(model(x), expected)
    assert sparsify(model, 4, 1.0) == []


def test_what_was_shared_stays_shared():
    first, tied = nn.Linear(4, 4), nn.Linear(4, 4)
    tied.weight = first.weight
    model = nn.Sequential(first, first, tied)
    assert sparsify(model, 2, 0.5) == ["0", "1", "2"]
    assert model[0] is model[1] and model[0].values is model[2].values and model[2].bias is tied.bias


def test_layers_that_are_more_than_a_weight_and_a_bias_stay_dense():
    class Subclass(nn.Linear):
        pass

    embedding, head = nn.Embedding(4, 4), nn.Linear(4, 4)
    head.weight = embedding.weight
    computed = prune.identity(nn.Linear(4, 4), "weight"), parametrizations.weight_norm(nn.Linear(4, 4))
    model = nn.ModuleList([embedding, head, Subclass(4, 4), *computed, nn.LazyLinear(4)])
    assert sparsify(model, 2, 0.5) == []


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("training", [True, False])
def test_a_transformer_runs_its_sparse_layers(training):
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True, dtype=torch.float64)
    model = nn.TransformerEncoder(layer, 1).train(training)
    dense, x = copy.deepcopy(model), torch.randn(2, 3, 8, dtype=torch.float64)
    padding = torch.tensor([[False, False, False], [False, False, True]])
    assert sparsify(model, 4, 0.5) == ["layers.0.linear1", "layers.0.linear2"]
    with torch.no_grad():
        for name in "layers.0.linear1", "layers.0.linear2":
            dense.get_submodule(name).weight.copy_(weight_of(model.get_submodule(name)))
        assert_close(model(x), dense(x))
        assert_close(*(encoder(x, src_key_padding_mask=padding)[~padding] for encoder in (model, dense)))


def test_a_failure_leaves_the_model_whole():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4, dtype=torch.complex64))
    with pytest.raises(TypeError, match="complex64"):
        sparsify(model, 2, 0.5)
    assert not any(isinstance(layer, StaticSparseLinear) for layer in model)


def test_a_lone_layer_is_pointed_to_from_linear():
    with pytest.raises(TypeError, match="from_linear"):
        sparsify(nn.Linear(4, 4), 2, 0.5)
