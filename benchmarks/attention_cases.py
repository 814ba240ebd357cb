"""Attention, written naively. Each variant comes with the same mask and bias in the forms that its rivals take."""

from collections.abc import Callable
from dataclasses import dataclass

import torch


def attend(q, k, v, keep, bias=0.0):
    return (q @ k.mT * q.shape[-1] ** -0.5 + bias).masked_fill(~keep, -torch.inf).softmax(-1).to(v.dtype) @ v


def lag(q):
    position = torch.arange(q.shape[-2], device=q.device)
    return position[:, None] - position


def unmasked(q, k, v):
    return (q @ k.mT * q.shape[-1] ** -0.5).softmax(-1) @ v


def causal(q, k, v):
    return attend(q, k, v, lag(q) >= 0)


def alibi(q, k, v):
    slopes = torch.exp2(-torch.arange(1.0, q.shape[1] + 1, device=q.device))
    return attend(q, k, v, lag(q) >= 0, -slopes[:, None, None] * lag(q))


def sliding_window(q, k, v):
    return attend(q, k, v, (lag(q) >= 0) & (lag(q) < 128))


def documents(q, k, v, document):
    return attend(q, k, v, (lag(q) >= 0) & (document[:, None] == document))


@dataclass(frozen=True)
class Variant:
    body: Callable
    keep: Callable | None = None  # of a query's position, a key's, and the body's other arguments
    bias: Callable | None = None  # of a head, a query's position and a key's
    others: Callable = lambda tokens: ()


VARIANTS = {
    "unmasked": Variant(unmasked),
    "causal": Variant(causal, lambda i, j: i >= j),
    "alibi": Variant(alibi, lambda i, j: i >= j, lambda h, i, j: -torch.exp2(-1.0 - h) * (i - j)),
    "sliding_window": Variant(sliding_window, lambda i, j: (i >= j) & (i - j < 128)),
    "documents": Variant(
        documents,
        lambda i, j, document: (i >= j) & (document[i] == document[j]),
        others=lambda tokens: (torch.arange(tokens) // 300,),
    ),
}
