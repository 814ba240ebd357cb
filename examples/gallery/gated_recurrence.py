"""The recurrence h[t] = (1 - z[t]) h[t - 1] + z[t] c[t] of a minimal GRU, as two scans over logarithms."""

import torch
import torch.nn.functional as F

import opwright as ow


@ow.op
def gated_recurrence(gate, candidate):
    """Both have shape (batch, time, width). z is sigmoid(gate), c is softplus(candidate), and h starts at zero."""
    decay = F.logsigmoid(-gate).cumsum(1)
    added = F.logsigmoid(gate) + F.softplus(candidate).log()
    return (decay + (added - decay).logcumsumexp(1)).exp()


def example(batch=8, time=256, width=256):
    return tuple(torch.randn(batch, time, width, requires_grad=True) for _ in range(2))


if __name__ == "__main__":
    ow.check(gated_recurrence, *example())
    print(gated_recurrence.explain(*example()))
