"""Saving and loading a sparse layer. Users' checkpoints are in the format of the fixture, so never edit it."""

import copy
import json
from pathlib import Path

import pytest
import torch
from sparse.matrices import assert_same_with_gradients, weight_of
from torch import nn

from opwright.sparse import StaticSparseLinear, sparsify


def format_1():
    entries = json.loads((Path(__file__).parent / "fixtures" / "format_1.json").read_text())
    return {key: torch.tensor(value) for key, value in entries.items()}


def small_layer():
    return StaticSparseLinear.from_linear(nn.Linear(4, 2), 1, 0.5)


def nested(density, block=2):
    model = nn.Sequential(nn.Sequential(nn.Linear(8, 8)), nn.Linear(8, 4, bias=False))
    sparsify(model, block, density)
    return model


def test_format_1_is_read_and_written():
    layer = small_layer()
    layer.load_state_dict(format_1())
    assert layer(torch.tensor([1.0, 10, 100, 1000])).tolist() == [2100.5, 42.5]
    torch.testing.assert_close(dict(layer.state_dict()), format_1(), rtol=0, atol=0)


def test_the_state_is_plain_tensors_that_share_no_memory(tmp_path):
    torch.save(nested(0.5).state_dict(), tmp_path / "model.pt")
    tensors = torch.load(tmp_path / "model.pt", weights_only=True).values()
    assert all(t.layout is torch.strided and t.is_contiguous() for t in tensors)
    assert len({t.untyped_storage().data_ptr() for t in tensors}) == len(tensors)


@pytest.mark.parametrize(("density", "block"), [(0.5, 2), (0.25, 2), (0, 2), (0.5, 4)])
def test_loading_adopts_the_pattern_and_keeps_the_parameter(density, block):
    model, saved, x = nested(0.5), nested(density, block), torch.randn(3, 8)
    layer, values = model[1], model[1].values
    old_loss = model(x).sum()  # its graph stays alive
    old_loss.backward()
    model.load_state_dict(saved.state_dict())
    assert layer.values is values and values.grad is None and torch.equal(model(x), saved(x))
    assert values.data_ptr() != saved[1].values.data_ptr() or density == 0
    assert_same_with_gradients(layer(x), x.double() @ weight_of(layer).T, [values])


def test_loading_keeps_the_dtype_of_the_layer():
    layer = small_layer().double()
    layer.load_state_dict(format_1())
    assert layer.values.dtype is torch.float64


@pytest.mark.parametrize("assign", [True, False])
def test_a_model_made_on_meta_loads(assign):
    saved, x = nested(0.25), torch.randn(3, 8)
    with torch.device("meta"):
        model = nested(0.5)
    (model if assign else model.to_empty(device="cpu")).load_state_dict(saved.state_dict(), assign=assign)
    assert torch.equal(model(x), saved(x))
    assert (model[1].values.data_ptr() == saved[1].values.data_ptr()) == assign


def test_absent_layers_and_extra_keys_are_reported_as_usual():
    model = nested(0.5)
    state = {key: value for key, value in model.state_dict().items() if key[0] == "0"} | {"1.weight": torch.ones(4, 8)}
    missing, unexpected = model.load_state_dict(state, strict=False)
    assert sorted(missing) == ["1.format_version", "1.indices", "1.shape", "1.values"] and unexpected == ["1.weight"]
    with pytest.raises(RuntimeError, match="Missing key"):
        model.load_state_dict(state)


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("format_version", 2, "format 2.*format 1"),
        ("shape", [4, 4], r"\(4, 4\).*\(2, 4\)"),
        ("indices", None, '"indices" is missing'),
        ("indices", [[0, 1], [2, 0]], r"\(0, 2\).*2 x 2"),
        ("indices", [[0, 0], [1, 1]], "distinct"),
        ("indices", [[0], [1]], r"\(2, 2\).*\(2, 1\)"),
        ("indices", [[0.0, 1], [1, 0]], "int64.*float32"),
        ("values", [[[1.0] * 3]] * 2, "1 x 3.*2 x 4"),
        ("bias", [1.0], "1 elements.*2 outputs"),
    ],
)
def test_a_damaged_state_is_explained_and_changes_nothing(key, value, message, strict):
    layer, state = small_layer(), format_1()
    before = copy.deepcopy(layer)
    del state[key]
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(state if value is None else state | {key: torch.tensor(value)}, strict=strict)
    torch.testing.assert_close(layer.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert torch.equal(layer(torch.eye(4)), before(torch.eye(4)))
