"""Layers of `torch.nn` run inside a body, and their parameters get gradients."""

import pytest
import torch
from torch import nn

import opwright as ow

LAYERS = {
    "mlp": lambda: nn.Sequential(nn.Linear(6, 8), nn.ReLU(inplace=True), nn.LayerNorm(8), nn.GELU(), nn.Dropout()),
    "convolution": lambda: nn.Sequential(nn.Conv1d(4, 2, 3, padding=1), nn.BatchNorm1d(2), nn.PReLU(), nn.MaxPool1d(2)),
    "shapes": lambda: nn.Sequential(
        nn.Upsample(scale_factor=2), nn.Flatten(), nn.Unflatten(1, (2, -1)), nn.RMSNorm(24)
    ),
    "transformer": lambda: nn.TransformerEncoderLayer(6, 2, 8),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_matches_eager(name):
    layer, x = LAYERS[name]().double().eval(), torch.randn(3, 4, 6, dtype=torch.float64, requires_grad=True)
    results = [function(x) for function in (ow.op(lambda x: layer(x)), layer)]
    cotangent = torch.randn_like(results[1])
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(y, [x, *layer.parameters()], cotangent) for y in results))
