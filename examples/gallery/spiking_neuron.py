"""Leaky integrate-and-fire neurons. A spike is a step, so it is trained through the slope of an arctangent."""

import math

import torch

import opwright as ow


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, excess, sharpness):
        ctx.save_for_backward(excess)
        ctx.sharpness = sharpness
        return (excess >= 0).to(excess.dtype)

    @staticmethod
    def backward(ctx, grad):
        (excess,) = ctx.saved_tensors
        return grad * (ctx.sharpness / 2) / (1 + (math.pi / 2 * ctx.sharpness * excess) ** 2), None


@ow.op
def spiking_neuron(current, leak, threshold=1.0):
    """current: (time, batch, width); leak: (width,), the share of its potential that a neuron keeps at each step."""
    potential, spikes = torch.zeros_like(current[0]), []
    for step in current.unbind():
        potential = leak * potential + step
        spikes.append(Spike.apply(potential - threshold, 2.0))
        potential = potential * (1 - spikes[-1])
    return torch.stack(spikes)


def example(time=8, batch=64, width=2048):
    current = (torch.randn(time, batch, width) * 16).round() / 16  # exact sums, so no spike depends on rounding
    return current.requires_grad_(), (torch.randint(1, 4, (width,)) / 4).requires_grad_()


if __name__ == "__main__":
    ow.check(spiking_neuron, *example())
    print(spiking_neuron.explain(*example()))
