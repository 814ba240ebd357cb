"""Disturbing a PyTorch computation by about as much as another order of rounding would."""

import re
from itertools import accumulate

import torch


class Noise:
    def __init__(self, seed):
        self._generator = torch.Generator().manual_seed(seed)

    def disturbed(self, tensor, eps, frees_zeros=False):
        if not tensor.is_floating_point() or not (eps or frees_zeros):
            return tensor
        shares = self._shares(tensor)
        result = tensor * (1 + shares * eps).to(tensor.dtype)
        has_either_sign = result.isnan() | ((result == 0) & frees_zeros)
        result.data = torch.where(has_either_sign & (shares > 0), -result, result).detach()
        return result

    def with_disturbed_gradient(self, tensor, eps):
        return _with_gradient(tensor, lambda gradient: self.disturbed(gradient, eps))

    def with_biased_gradient(self, tensor, eps):
        """The gradient of a gather is a running sum, as in PyTorch, which can lose the same low bits of every term."""
        bias = (self._chance().item() * 2 - 1) * eps
        return _with_gradient(tensor, lambda gradient: gradient + bias * gradient.detach().abs().nan_to_num(0, 0))

    def with_error(self, tensor, error):
        """Up to twice it, either way. A long sum or product errs by many units, and in one direction."""
        return tensor + ((self._chance() * 4 - 2) * error).to(tensor.dtype)

    def cancelled(self, tensor, exact):
        """What noise has moved by its whole size may also cancel to exactly zero, which noise alone never does."""
        if not tensor.is_floating_point():
            return tensor
        is_lost = tensor.isfinite() & (tensor != 0) & (exact.abs() < 1e-3) & ((tensor - exact).abs() >= exact.abs())
        is_lost &= self._shares(tensor) < self._chance() * 1.5  # half of them or more, and often all
        return torch.where(is_lost, tensor - tensor.detach(), tensor)

    def spelled_out(self, text, eps):
        """A step with its fused operators written as their parts, which round apart, and the names that it needs."""

        def parts(x, dim):
            shifted = x - x.amax(dim, True).detach() if x.numel() else x
            shifted = self.disturbed(shifted, eps)
            total = self.with_disturbed_gradient(shifted, eps).exp().sum(dim, True)
            return self.with_disturbed_gradient(shifted, eps), self.disturbed(total, eps)

        def softmax(x, dim):
            shifted, total = parts(self.disturbed(x, eps), dim)
            return shifted.exp() / total

        def log_softmax(x, dim):
            shifted, total = parts(x, dim)
            return shifted - total.log()

        text = re.sub(r"^(?!looped)(.*)\.((?:log_)?softmax)\((-?\d)\)", r"\2(\1, \3)", text)
        # PyTorch's own drop a NaN from the gradient that they are given, unless they are differentiated twice.
        text = re.sub(r"^(.*\])\.cumprod\(-1\)", r"cumprod(\1)", text)
        text = re.sub(r"\.logcumsumexp(\(.*?\))", r".exp().cumsum\1.log()", text)
        names = {"softmax": softmax, "log_softmax": log_softmax, "cumprod": _stepwise_cumprod, "mish": _accurate_mish}
        return text.replace("F.mish", "mish"), names

    def _chance(self):
        return torch.rand((), generator=self._generator)

    def _shares(self, like):
        """Now and then they are the same along a dimension, as the errors of equal elements are."""
        shape = [1 if self._chance() < 0.2 else extent for extent in like.shape]
        return torch.rand(shape, generator=self._generator, dtype=torch.float64) * 2 - 1


def with_unspecified_gradient(tensor, is_multiplied):
    """PyTorch's gradient at a NaN differs between a vector and a tail, or with the kernel that it picks.

    So does a product's beside an infinity or a NaN, with whether some other row has a zero.
    """
    is_open = ~tensor.isfinite().all() if is_multiplied else tensor.isnan()
    return _with_gradient(tensor, lambda gradient: gradient * torch.where(is_open, torch.nan, 1))


def _with_gradient(tensor, change):
    if tensor.requires_grad:
        tensor = tensor.clone()
        tensor.register_hook(lambda gradient: gradient if gradient is None else change(gradient))
    return tensor


def _stepwise_cumprod(x):
    if not x.is_floating_point() or not x.numel():
        return x.cumprod(-1)
    return torch.stack(list(accumulate(x.unbind(-1), torch.mul)), -1)


def _accurate_mish(x):
    """PyTorch's derivatives cancel in 1 - tanh^2, even in float64, and by the same amount whatever the noise."""
    softplus = torch.nn.functional.softplus(x)
    return x * torch.where(x > 0, 1 - 2 * (-2 * softplus).sigmoid(), softplus.tanh())
