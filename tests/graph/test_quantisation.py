"""Weights of 4 bits, in the addons' packing."""

import numpy as np
import pytest
import torch
from graph.programs import assert_all_close, evaluate, normal
from opwright.graph.layers.linear_gq import LinearGQ, group_quantize_compress_numpy, group_quantize_decompress_numpy
from opwright.graph.testing_utils import TensorInput, run_module

import opwright.graph as popxl
from opwright.graph import ops


def test_levels_are_packed_highest_first_and_a_flat_group_survives(device):
    weights = np.float16([[-1, 6.5, 0, 4], [3, 3, 3, 3]])
    packed, scale, bias = parts = group_quantize_compress_numpy(weights, 4)
    assert [part.ravel().tolist() for part in parts] == [[0x0F2A, 0], [0.5, 0], [-1, 3]]
    (unpacked,) = evaluate(ops.group_quantize_decompress, packed, scale[..., 0], bias, device=device)
    assert unpacked.dtype == np.float16 and (unpacked == weights).all()


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_a_layer_is_within_half_a_level_of_pytorchs(dim):
    theirs, x = torch.nn.Linear(8, 16), normal(3, 8)
    weight = theirs.weight.detach().numpy().T
    parts = group_quantize_compress_numpy(weight, 8, dim)
    rounded = group_quantize_decompress_numpy(*parts, dim)
    assert np.abs(rounded - weight).max() < 0.52 * parts[1].max()
    layer = LinearGQ(16, group_size=8, dim=dim)
    results = run_module(
        layer, TensorInput(x), weights=lambda own: layer.torch_mapping(own, theirs, group_size=8, dim=dim)
    )
    assert_all_close(results, [x @ rounded + theirs.bias.detach().numpy()], 2e-3)


@pytest.mark.parametrize(
    ("value", "size", "dim"), [(np.nan, 4, 1), (1e6, 4, 1), (1, 0, 1), (1, 2, 1), (1, 4, 0), (1, 4, 2)]
)
def test_what_cannot_be_quantised_is_refused(value, size, dim):
    with pytest.raises(popxl.GraphError, match=r"finite values|group_size must be"):
        group_quantize_compress_numpy(np.full((2, 8), value), size, dim)
