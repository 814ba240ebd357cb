"""Neighbourhood attention: each pixel attends to a window around it, which stops at the image's edges."""

import torch

import opwright as ow


@ow.op
def neighbourhood_attention(query, key, value, window=7):
    """All have shape (batch, heads, height, width, channels)."""

    def neighbours(extent):
        return (torch.arange(extent) - window // 2).clamp(0, extent - window)[:, None] + torch.arange(window)

    rows, columns = neighbours(query.shape[2])[:, None, :, None], neighbours(query.shape[3])[:, None]
    keys, values = (x[:, :, rows, columns].flatten(4, 5) for x in (key, value))
    scores = (query[..., None, :] * keys).sum(-1) * query.shape[-1] ** -0.5
    return (scores.softmax(-1)[..., None] * values).sum(-2)


def example(batch=2, heads=4, side=28, channels=32):
    return tuple(torch.randn(batch, heads, side, side, channels, requires_grad=True) for _ in range(3))


if __name__ == "__main__":
    ow.check(neighbourhood_attention, *example())
    print(neighbourhood_attention.explain(*example()))
