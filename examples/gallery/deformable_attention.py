"""Deformable attention: each query mixes a few points that it samples between the pixels of a feature map."""

import torch

import opwright as ow


@ow.op
def deformable_attention(value, places, logits):
    """value: (batch, height, width, heads, channels); logits: (batch, queries, heads, points).

    places: (batch, queries, heads, points, 2), each an x and a y between 0 and 1. Outside the map, values are zero.
    """
    batch, height, width, heads, _ = value.shape
    x, y = places[..., 0] * width - 0.5, places[..., 1] * height - 0.5
    item, head = torch.arange(batch)[:, None, None, None], torch.arange(heads)[:, None]
    sampled = 0
    for row in (y.floor(), y.floor() + 1):
        for column in (x.floor(), x.floor() + 1):
            is_inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
            share = (1 - (y - row).abs()) * (1 - (x - column).abs()) * is_inside
            corner = value[item, row.long().clamp(0, height - 1), column.long().clamp(0, width - 1), head]
            sampled = sampled + share[..., None] * corner
    return (sampled * logits.softmax(-1)[..., None]).sum(3)


def example(batch=2, side=32, queries=900, heads=8, points=4, channels=32):
    value, logits = torch.randn(batch, side, side, heads, channels), torch.randn(batch, queries, heads, points)
    places = torch.rand(batch, queries, heads, points, 2) * 1.2 - 0.1
    return tuple(tensor.requires_grad_() for tensor in (value, places, logits))


if __name__ == "__main__":
    ow.check(deformable_attention, *example())
    print(deformable_attention.explain(*example()))
