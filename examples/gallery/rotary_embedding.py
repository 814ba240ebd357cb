"""Rotary position embedding of queries and keys, with neighbouring channels as the pairs."""

import torch

import opwright as ow


@ow.op
def rotary_embedding(query, key, angles, positions):
    """query, key: (batch, tokens, heads, width); angles: (longest, width / 2); positions: (batch, tokens)."""
    angle = angles[positions][:, :, None]
    cos, sin = angle.cos(), angle.sin()

    def turned(x):
        a, b = x[..., 0::2], x[..., 1::2]
        return torch.stack([a * cos - b * sin, a * sin + b * cos], -1).flatten(-2)

    return turned(query), turned(key)


def example(batch=4, tokens=512, heads=16, width=64):
    query, key = (torch.randn(batch, tokens, n, width, requires_grad=True) for n in (heads, heads // 2))
    angles = torch.outer(torch.arange(2.0 * tokens), 10000 ** -torch.linspace(0, 1, width // 2))
    return query, key, angles, torch.arange(tokens) + torch.randint(tokens, (batch, 1))


if __name__ == "__main__":
    ow.check(rotary_embedding, *example())
    print(rotary_embedding.explain(*example()))
