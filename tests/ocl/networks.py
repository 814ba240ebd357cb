"""Small versions of well-known architectures, and their comparison with the CPU in float64."""

import copy

import torch
import torch.nn.functional as F
from torch import nn


class Residual(nn.Module):
    def __init__(self, *layers, shortcut=None):
        super().__init__()
        self.layers, self.shortcut = nn.Sequential(*layers), shortcut or nn.Identity()

    def forward(self, x):
        y = self.layers(x)
        y += self.shortcut(x)
        return y


def normalised(inputs, outputs, size, stride=1, groups=1):
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False), nn.BatchNorm2d(outputs)


def resnet():
    return nn.Sequential(
        *normalised(3, 8, 7, 2),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(3, 2, 1),
        Residual(*normalised(8, 8, 3), nn.ReLU(inplace=True), *normalised(8, 8, 3)),
        Residual(*normalised(8, 16, 3, 2), shortcut=nn.Sequential(*normalised(8, 16, 1, 2))),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(16, 10),
    )


class Excitation(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(width, width, 1), nn.Hardsigmoid())

    def forward(self, x):
        return x * self.gate(x)


def mobilenet():
    expansion = *normalised(8, 16, 1), nn.ReLU6(inplace=True), *normalised(16, 16, 3, groups=16), nn.Hardswish()
    return nn.Sequential(
        *normalised(3, 8, 3, 2),
        nn.Hardswish(),
        Residual(*expansion, Excitation(16), *normalised(16, 8, 1)),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(8, 10),
    )


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.SiLU())
        self.second, self.third = nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(8, 8, 3, padding=1)
        self.up, self.last = nn.ConvTranspose2d(8, 8, 2, 2), nn.Conv2d(16, 2, 1)

    def forward(self, x):
        first = self.first(x)
        second = self.second(F.max_pool2d(first, 2))
        third = F.interpolate(self.third(F.avg_pool2d(second, 2)), scale_factor=2, mode="bilinear")
        return self.last(torch.cat([first, self.up(second + third)], 1))


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.embedding, self.head = nn.Embedding(20, 16), nn.Linear(32, 20)
        self.cells = kind(16, 16, num_layers=2, bidirectional=True, batch_first=True)

    def forward(self, tokens):
        return self.head(self.cells(self.embedding(tokens))[0])


class Decoder(nn.Module):
    """Two GPT blocks, with the head tied to the embedding."""

    def __init__(self, width=32):
        super().__init__()
        self.tokens, self.places, self.head = nn.Embedding(50, width), nn.Embedding(16, width), nn.Linear(width, 50)
        self.head.weight = self.tokens.weight
        self.mixers = nn.ModuleList(nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width)) for _ in range(2))
        self.mlps = nn.ModuleList(
            Residual(nn.LayerNorm(width), nn.Linear(width, 64), nn.GELU("tanh"), nn.Linear(64, width)) for _ in range(2)
        )

    def forward(self, tokens):
        x = self.tokens(tokens) + self.places(torch.arange(tokens.shape[1], device=tokens.device))
        for mixer, mlp in zip(self.mixers, self.mlps, strict=True):
            q, k, v = (part.unflatten(-1, (2, -1)).transpose(1, 2) for part in mixer(x).chunk(3, -1))
            x = mlp(x + F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return self.head(x)


def vision_transformer():
    class Transposed(nn.Module):
        def forward(self, x):
            return x.flatten(2).transpose(1, 2)

    block = nn.TransformerEncoderLayer(32, 2, 64, dropout=0.0, activation="gelu", batch_first=True, norm_first=True)
    return nn.Sequential(nn.Conv2d(3, 32, 8, 8), Transposed(), block, nn.Linear(32, 10))


def assert_near(actual, expected, tolerance, scale=None):
    """To within a share of the largest value, since sums cancel."""
    scale = expected.abs().max().item() if scale is None else scale
    torch.testing.assert_close(actual.cpu().to(expected.dtype), expected, rtol=0, atol=tolerance * scale)


def compare_training(model, inputs, output_of=lambda result: result, gradient_tolerance=1e-3):
    """Outputs, gradients and buffers against float64, and an AdamW step against the CPU's from the same gradients."""
    reference, moved = copy.deepcopy(model).double(), copy.deepcopy(model).to("ocl")
    expected = output_of(reference(*(x.double() if x.is_floating_point() else x for x in inputs)))
    actual = output_of(moved(*(x.to("ocl") for x in inputs)))
    assert_near(actual.detach(), expected.detach(), 1e-4)

    weights = torch.randn(expected.shape)
    expected.backward(weights.double())
    actual.backward(weights.to("ocl"))
    pairs = [pair for pair in zip(moved.parameters(), reference.parameters(), strict=True) if pair[1].grad is not None]
    largest = max(theirs.grad.abs().max().item() for _, theirs in pairs)
    for ours, theirs in pairs:
        assert_near(ours.grad, theirs.grad, gradient_tolerance, max(theirs.grad.abs().max().item(), largest / 100))
        theirs.grad = ours.grad.cpu().double()
    for ours, theirs in zip(moved.buffers(), reference.buffers(), strict=True):
        assert_near(ours, theirs, 1e-4)

    for trained in (moved, reference):
        torch.optim.AdamW(trained.parameters(), lr=1e-2).step()
    for ours, theirs in pairs:
        assert_near(ours.detach(), theirs.detach(), 1e-5)
