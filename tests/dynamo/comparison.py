"""Running a function through the back end, and beside it in float64 on the CPU."""

import copy
import logging
import re
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import opwright as ow


@dataclass
class Work:
    regions: list = field(default_factory=list)  # the operators of each
    left: list = field(default_factory=list)  # the operators left to PyTorch
    launches: int = 0
    new_kernels: int = 0


@contextmanager
def watched():
    work, before = Work(), ow.cache_info()

    def note(record):
        count, kind, text = re.fullmatch(r"(\d+) x ([\w ]+): (.*)", record.getMessage(), re.DOTALL).groups()
        found, entry = (work.regions, text.split()) if kind == "region" else (work.left, text.partition(",")[0])
        found += [entry] * int(count)

    log = logging.getLogger("opwright.dynamo")
    log.setLevel(logging.INFO)
    log.addFilter(note)
    try:
        yield work
    finally:
        log.removeFilter(note)
        log.setLevel(logging.NOTSET)
    after = ow.cache_info()
    work.launches = after.launches - before.launches
    work.new_kernels = after.compiles + after.disk_hits - before.compiles - before.disk_hits


def compiled(function, **settings):
    torch.compiler.reset()
    return torch.compile(function, backend="opwright", **{"fullgraph": True, **settings})


def exact(tree):
    def widened(tensor):
        twin = tensor.detach().to("cpu", torch.float64 if tensor.is_floating_point() else None, copy=True)
        return twin.requires_grad_(tensor.requires_grad)

    return tree_map_only(torch.Tensor, widened, tree)


def assert_near(got, wanted, tolerance=2e-5):
    for a, b in zip(tree_leaves(got), tree_leaves(wanted), strict=True):
        if torch.is_tensor(b) and b.is_floating_point():
            scale = max(1.0, b.detach().nan_to_num(0, 0, 0).abs().max().item()) if b.numel() else 1.0
            torch.testing.assert_close(a.cpu().double(), b.double(), atol=tolerance * scale, rtol=0, equal_nan=True)
        else:
            torch.testing.assert_close(a.cpu() if torch.is_tensor(a) else a, b)


def observed(run, owner, args):
    """The results, the gradients, and what the arguments and the module's state hold afterwards."""
    is_module = isinstance(owner, torch.nn.Module)
    results = run(*args)
    live = [t for t in tree_leaves(results) if torch.is_tensor(t) and t.requires_grad]
    leaves = [*tree_leaves(args), *(owner.parameters() if is_module else ())]
    inputs = [t for t in leaves if torch.is_tensor(t) and t.requires_grad]
    weights = [(torch.arange(t.numel()) * 5 % 7 / 4 - 0.625).reshape(t.shape).to(t) for t in live]
    gradients = torch.autograd.grad(live, inputs, weights, materialize_grads=True) if live else ()
    return results, gradients, args, list(owner.buffers()) if is_module else []


def assert_matches(function, *args, left=(), tolerance=2e-5, fast=None, **settings):
    """`left` is exactly the operators that PyTorch runs, or None for any."""
    reference = copy.deepcopy(function).to("cpu", torch.float64) if isinstance(function, torch.nn.Module) else function
    wanted = observed(reference, reference, exact(args))
    with watched() as work:
        got = observed(fast or compiled(function, **settings), function, args)
    assert_near(got, wanted, tolerance)
    assert left is None or {name.split(".")[1] if "." in name else name for name in work.left} == set(left)
    return work


def randn(*shape, device="cpu", grad=True, dtype=torch.float32):
    return torch.randn(shape).to(device, dtype).requires_grad_(grad)
