"""Comparing ops with PyTorch, independently of `ow.check`.

A result must be near the body's in float64, within a margin that grows with eager PyTorch's own error. Where the
input's dtype decides the answer (overflow, casts, near-ties), agreeing with eager PyTorch is enough.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves, tree_map_only

import opwright as ow

FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)


def formula(text: str, parameters: str = "x, y") -> Callable:
    """Python source as a function. Statements before the final expression are separated by semicolons."""
    *statements, result = text.split("; ")
    namespace = {"torch": torch, "F": F, "math": math}
    exec(f"def body({parameters}): " + "; ".join([*statements, f"return {result}"]), namespace)
    return namespace["body"]


def table(text: str) -> list[str]:
    """One formula a line, or several that are separated by ` ~ `."""
    return [entry.strip() for line in text.strip().splitlines() for entry in line.split(" ~ ")]


def batches(formulas: list[str], size: int = 12) -> list[list[str]]:
    return [formulas[start : start + size] for start in range(0, len(formulas), size)]


def assert_conforms(function: Callable, *args, order: int = 1, reference: Callable | None = None) -> None:
    """Values, dtypes, shapes and the derivatives up to `order` match PyTorch's. `function` may be an op already."""
    op = ow.op(function)
    got = _derivatives(op, [_leaves(args)], order, lambda results: [results])[0]
    faults = _faults(got, reference or op.reference, args, order)
    assert not faults, "\n".join(faults)


def assert_all_conform(formulas: list[str], *args, order: int = 1, parameters: str = "x, y") -> None:
    """Many formulas in one op, which saves compiling. Each gets inputs of its own, so gradients stay apart."""
    bodies = [formula(text, parameters) for text in formulas]
    op = ow.op(lambda *inputs: [body(*inputs[n * len(args) : (n + 1) * len(args)]) for n, body in enumerate(bodies)])
    found = _derivatives(op, [_leaves(args) for _ in bodies], order, lambda results: results)
    faults = [
        f"{text}: {fault}"
        for text, body, got in zip(formulas, bodies, found, strict=True)
        for fault in _faults(got, body, args, order)
    ]
    assert not faults, "\n".join(faults)


def _leaves(args, widen: bool = False):
    def leaf(tensor):
        if not (tensor.is_floating_point() or tensor.is_complex()):
            return tensor
        wide = torch.complex128 if tensor.is_complex() else torch.float64
        return (tensor.detach().to(wide) if widen else tensor.detach()).requires_grad_()

    return tree_map_only(torch.Tensor, leaf, args)


def _weights(like: torch.Tensor) -> torch.Tensor:
    """A cotangent that is the same in every dtype, and never zero."""
    weights = torch.arange(like.numel()) * 5 % 7 / 4 - 0.625
    weights = torch.complex(weights, torch.arange(like.numel()) % 3 - 0.75) if like.is_complex() else weights
    return weights.reshape(like.shape).to(like.dtype)


def _derivatives(function, groups, order, split):
    """For each group of arguments, a list of tensors for each order of derivative."""
    levels = [[tree_leaves(result)] for result in split(function(*(arg for group in groups for arg in group)))]
    inputs = [[t for t in tree_leaves(group) if torch.is_tensor(t) and t.requires_grad] for group in groups]
    flat = [tensor for group in inputs for tensor in group]
    for step in range(order):
        live = [tensor for level in levels for tensor in level[-1] if tensor.requires_grad]
        found = [None] * len(flat)
        if live and flat:
            weights = list(map(_weights, live))
            found = torch.autograd.grad(live, flat, weights, create_graph=step + 1 < order, allow_unused=True)
        gradients = iter(torch.zeros_like(t) if g is None else g for t, g in zip(flat, found, strict=True))
        for level, group in zip(levels, inputs, strict=True):
            level.append([next(gradients) for _ in group])
    return levels


def _faults(got, function, args, order) -> list[str]:
    eager, exact = (_derivatives(function, [_leaves(args, widen)], order, lambda r: [r])[0] for widen in (False, True))
    return [
        f"{'result' if step == 0 else f'derivative {step} of input'} {position} {fault}"
        for step, level in enumerate(zip(got, eager, exact, strict=True))
        for position, tensors in enumerate(zip(*level, strict=True))
        if (fault := _difference(*(tensor.detach() for tensor in tensors)))
    ]


def _difference(got: torch.Tensor, eager: torch.Tensor, exact: torch.Tensor) -> str | None:
    if (got.dtype, got.shape) != (eager.dtype, eager.shape):
        return f"is {got.dtype} {list(got.shape)}, not {eager.dtype} {list(eager.shape)}"
    agrees = (got == eager) | (got.isnan() & eager.isnan())
    if got.is_floating_point() or got.is_complex():
        eps = torch.finfo(got.dtype).eps * {8: 256, 4: 16, 2: 1}[got.real.element_size()]
        found, near, exact = (
            t.to(torch.complex128 if got.is_complex() else torch.float64) for t in (got, eager, exact)
        )
        margin = (eps * (exact.abs() + 1) + 4 * (near - exact).abs().nan_to_num(0, 0)).nan_to_num(0, 0)
        agrees |= ((found - exact).abs() <= margin) | torch.isclose(found, near, rtol=eps, atol=0)
        agrees |= (got == exact.to(got.dtype)) | (got.isnan() & exact.isnan())
    if agrees.all():
        return None
    places = (~agrees).flatten().nonzero()[:4, 0]
    return f"at {places.tolist()} is {got.flatten()[places].tolist()}, not {eager.flatten()[places].tolist()}"
