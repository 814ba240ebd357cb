"""Whole models, moved to the device unchanged."""

import gc

import pytest
import torch
import torch.nn.functional as F
from ocl import networks
from torch import nn

import opwright as ow


def images():
    return torch.randn(4, 3, 32, 32)


def tokens():
    return torch.randint(20, (4, 7))


@pytest.mark.parametrize(
    ("build", "data"),
    [
        pytest.param(networks.resnet, images, id="resnet"),
        pytest.param(networks.mobilenet, images, id="mobilenet"),
        pytest.param(networks.UNet, images, id="unet"),
        pytest.param(networks.vision_transformer, images, id="vit"),
        pytest.param(networks.Decoder, tokens, id="gpt"),
        pytest.param(lambda: networks.Recurrent(nn.LSTM), tokens, id="lstm"),
        pytest.param(lambda: networks.Recurrent(nn.GRU), tokens, id="gru", marks=pytest.mark.slow),
        pytest.param(
            lambda: networks.resnet().to(memory_format=torch.channels_last),
            lambda: images().contiguous(memory_format=torch.channels_last),
            id="channels_last",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_model_matches_the_cpu_and_takes_a_step(build, data):
    networks.compare_training(build(), [data()])


@pytest.mark.slow
@pytest.mark.parametrize("build", [networks.resnet, networks.vision_transformer])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_model_is_evaluated(build, mode):
    model, x = build().eval(), images()
    with mode():
        networks.assert_near(model(x), model.to("ocl")(x.to("ocl")).cpu(), 1e-4)


@pytest.mark.slow
def test_an_lstm_takes_packed_sequences():
    model, x, lengths = nn.LSTM(16, 16), torch.randn(7, 4, 16), torch.tensor([3, 7, 2, 5])

    def run(model, x):
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False)
        return nn.utils.rnn.pad_packed_sequence(model(packed)[0])[0].detach()

    networks.assert_near(run(model, x), run(model.to("ocl"), x.to("ocl")).cpu(), 1e-5)


def test_a_thousand_steps_hold_memory_flat_and_compile_nothing():
    model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 10)).to("ocl")
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 1020)
    x, labels = torch.randn(28, 32), torch.randint(10, (28,))

    def train(steps):
        for _ in range(steps):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x.to("ocl")), labels.to("ocl"))
            loss.backward()
            optimizer.step()
            schedule.step()
        gc.collect()
        return loss.item(), torch.ocl.memory_stats(), ow.cache_info().compiles, len(gc.get_objects())

    first_loss, memory, compiles, objects = train(20)
    last_loss, later_memory, later_compiles, later_objects = train(1000)
    assert (later_memory, later_compiles) == (memory, compiles)
    assert later_objects < objects + 500
    assert last_loss < first_loss
