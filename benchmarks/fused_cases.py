"""Pointwise and row operators, written as their users write them."""

import math

import torch
import torch.nn.functional as F


def leaky_relu(x, alpha=0.02):
    return torch.where(x >= 0, x, alpha * x)


def cube(x):
    return x * x * x


def tanh_gelu(x):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def mish(x):
    return x * torch.tanh(F.softplus(x))


def snake(x, alpha):
    return x + torch.sin(alpha * x) ** 2 / alpha


def swiglu(a, b):
    return F.silu(a) * b


def rms_norm(x, weight, eps=1e-6):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps) * weight


def layer_norm(x, weight, bias):
    return F.layer_norm(x, x.shape[-1:], weight, bias)


def softmax(x):
    return torch.softmax(x, -1)


def focal_loss(logits, targets, alpha=0.25, gamma=2.0):
    p = torch.sigmoid(logits)
    entropy = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    p_target = p * targets + (1 - p) * (1 - targets)
    return ((alpha * targets + (1 - alpha) * (1 - targets)) * entropy * (1 - p_target) ** gamma).mean()


def column_norms(x):
    return (x * x).sum(0).sqrt()


def transposed_gate(x, y):
    return torch.sigmoid(x.t()) * y


def cases(rows, columns):
    """Each function with its arguments, of which the large ones have `rows * columns` elements."""

    def matrix(shape=(rows, columns)):
        return torch.randn(shape, requires_grad=True)

    def vector():
        return (torch.rand(columns) + 0.5).requires_grad_()

    for function in (leaky_relu, cube, tanh_gelu, mish):
        yield function, [matrix()]
    yield snake, [matrix(), vector()]
    yield swiglu, [matrix(), matrix()]
    yield rms_norm, [matrix(), vector()]
    yield layer_norm, [matrix(), vector(), vector()]
    yield softmax, [matrix()]
    yield focal_loss, [matrix(), (torch.rand(rows, columns) < 0.1).float()]
    yield column_norms, [matrix()]
    yield transposed_gate, [matrix((columns, rows)), matrix()]
