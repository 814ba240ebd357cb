"""Autograd functions for the grammar. No backward here is the true derivative, so ignoring one shows."""

import torch


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, slope):
        ctx.save_for_backward(x)
        ctx.slope = slope
        return (x > 0).to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return grad / (1 + ctx.slope * x * x), None


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return Reversed.apply(grad) * -0.5


class Gated(torch.autograd.Function):
    """It saves a result, gives gradients of the broadcast shape, and has a result without a gradient."""

    @staticmethod
    def forward(x, y):
        return x * y, x + y

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[0], output[0])
        ctx.mark_non_differentiable(output[1])

    @staticmethod
    def backward(ctx, grad, unused):
        x, product = ctx.saved_tensors
        return grad * product if ctx.needs_input_grad[0] else None, grad * x * 2 if ctx.needs_input_grad[1] else None
