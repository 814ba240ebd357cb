"""Bodies with complex numbers, forward plus backward, beside eager PyTorch."""

import torch
from timing import duration, forward_and_backward, interleaved, show, verdict

import opwright as ow


def rotary_embedding(x, turns):
    """As Llama's reference code writes it."""
    pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(pairs * turns[:, None]).flatten(3).type_as(x)


def rotary_arguments(dtype):
    x = torch.randn(4, 1024, 16, 64).to(dtype).requires_grad_()
    return x, torch.polar(torch.ones(1024, 32), torch.randn(1024, 32))


def mod_relu(z, bias):
    return torch.polar((z.abs() + bias).relu(), z.angle())


def state_space_kernel(poles, weights, step):
    """The convolution kernel of a diagonal state-space layer, as in S4D."""
    powers = torch.exp((poles * step.exp()[:, None])[..., None] * torch.arange(512))
    return 2 * torch.einsum("hn,hnl->hl", weights, powers).real


def spectral_mixing(modes, weights):
    """The product in a layer of a Fourier neural operator."""
    return torch.einsum("bixy,ioxy->boxy", modes, weights)


def trained(*shape, dtype=torch.complex64):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


CASES = {
    "rotary_embedding": (rotary_embedding, lambda: rotary_arguments(torch.float32)),
    "rotary_bfloat16": (rotary_embedding, lambda: rotary_arguments(torch.bfloat16)),
    "product": (torch.mul, lambda: (trained(1024, 1024), trained(1024, 1024))),
    "mod_relu": (mod_relu, lambda: (trained(1024, 512), trained(512, dtype=torch.float32))),
    "state_space_kernel": (
        state_space_kernel,
        lambda: ((trained(64, 32) - 4).detach().requires_grad_(), trained(64, 32), torch.full((64,), -6.0)),
    ),
    "matmul": (torch.matmul, lambda: (trained(512, 512), trained(512, 512))),
    "spectral_mixing": (spectral_mixing, lambda: (trained(16, 32, 12, 12), trained(32, 32, 12, 12))),
    "cumprod": (lambda z: z.cumprod(1), lambda: (trained(8, 512, 128).detach().sgn().requires_grad_(),)),
}


def complex_numbers(only):
    rows, ratios = [], {}
    for name in (name for name in CASES if not only or name in only):
        body, arguments = CASES[name][0], CASES[name][1]()
        ow.check(op := ow.op(body), *arguments)
        times = interleaved(
            {"ours": forward_and_backward(op, arguments), "eager": forward_and_backward(body, arguments)}
        )
        ratios[name] = times["eager"] / times["ours"]
        rows.append([name, *map(duration, times.values()), f"{ratios[name]:.2f}x"])
    show("Complex numbers, forward plus backward", ["", "@op", "eager", "over eager"], rows)
    if "rotary_embedding" in ratios:
        verdict("the rotary embedding over eager", ratios["rotary_embedding"], at_least=2)
