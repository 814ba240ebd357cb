"""One of PyTorch's OpInfos on the device against the CPU, in float32, forward and backward.

As a script, it reads names from standard input and prints a line of JSON for each.
"""

import json
import sys
import warnings
from functools import cache

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

import opwright.ocl  # noqa: F401

TOLERANCE = 1e-4


@cache
def opinfos():
    """Jiterator's entries are left out, because they compile CUDA source."""
    usable = (info for info in op_db if torch.float32 in info.supported_dtypes("cpu") and "jiterator" not in info.name)
    return {info.full_name: info for info in usable}


def check(name: str, cap: int) -> dict:
    info = opinfos()[name]
    torch.manual_seed(0)
    samples = list(info.sample_inputs("cpu", torch.float32, requires_grad=info.supports_autograd))
    count = min(cap, len(samples))
    chosen = [samples[(2 * n + 1) * len(samples) // (2 * count)] for n in range(count)]
    torch.ocl.reset_fallbacks()
    try:
        errors = [error for sample in chosen if (error := _fault(info, sample))]
    except Exception as error:
        errors = [f"{type(error).__name__}: {error}"]
    status = "fails" if errors else "passes"
    return {"name": name, "status": status, "samples": count, "fallbacks": sorted(torch.ocl.fallbacks()), "why": errors}


class _NoticesChance(TorchDispatchMode):
    is_random = False

    def __torch_dispatch__(self, overload, types, args=(), kwargs=None):
        before = torch.get_rng_state()
        result = overload(*args, **(kwargs or {}))
        self.is_random |= not torch.equal(before, torch.get_rng_state())
        return result


def _fault(info, sample) -> str | None:
    """Of results that are random or uninitialised, only the shapes and dtypes are compared."""
    with _NoticesChance() as chance:
        _results(info, sample, "cpu", torch.float32)
    expected, got = (_results(info, sample, device, torch.float32) for device in ("cpu", "ocl"))
    if len(got) != len(expected):
        return f"{len(got)} results, not {len(expected)}"
    for position, (found, wanted) in enumerate(zip(got, expected, strict=True)):
        if not isinstance(wanted, torch.Tensor):
            if found != wanted:
                return f"result {position} is {found}, not {wanted}"
        elif found is None or (found.dtype, found.shape) != (wanted.dtype, wanted.shape):
            return f"result {position} is not {wanted.dtype} {list(wanted.shape)}"
        elif chance.is_random or info.has_nondeterministic_output or _is_close(found, wanted):
            continue
        elif not _is_as_good(found, wanted, _results(info, sample, "cpu", torch.float64)[position]):
            return f"result {position} differs for {sample.summary()}"
    return None


def _is_close(found, wanted) -> bool:
    found, wanted = found.cpu().to_dense(), wanted.to_dense()
    if not (found.is_floating_point() or found.is_complex()):
        return torch.equal(found, wanted.to(found.dtype))
    wide = torch.complex128 if found.is_complex() else torch.float64
    return torch.allclose(found.to(wide), wanted.to(wide), TOLERANCE, TOLERANCE, equal_nan=True)


def _is_as_good(found, wanted, exact) -> bool:
    """Where the CPU itself loses digits, the device may be up to four times as far from the float64 result."""
    if _is_close(found, exact):
        return True
    return found.is_floating_point() and bool((found.cpu() - exact).abs().max() <= 4 * (wanted - exact).abs().max())


def _results(info, sample, device, dtype) -> list:
    """The outputs, and then the gradient of each input."""
    given = _placed((sample.input, sample.args, sample.kwargs), device, dtype)
    if info.name == "tensor_split":  # its positions stay on the CPU, as they do for CUDA
        given = (given[0], sample.args, sample.kwargs)
    result = info(given[0], *given[1], **given[2])
    outputs, inputs = tree_leaves([result]), _differentiable(given)
    if strays := [x for x in outputs if isinstance(x, torch.Tensor) and x.device.type != device and info.name != "to"]:
        raise AssertionError(f"a result is on {strays[0].device}")
    ends = _differentiable(sample.output_process_fn_grad(result))
    gradients = []
    if ends and inputs:
        weights = [(torch.arange(x.numel()) * 5 % 7 / 4 - 0.625).view(x.shape).to(x.dtype).to(x.device) for x in ends]
        weights = [w if x.layout is torch.strided else w.sparse_mask(x) for w, x in zip(weights, ends, strict=True)]
        gradients = torch.autograd.grad(ends, inputs, weights, allow_unused=True)
    return [x.detach() if isinstance(x, torch.Tensor) else x for x in (*outputs, *gradients)]


def _differentiable(tree) -> list:
    return [leaf for leaf in tree_leaves([tree]) if isinstance(leaf, torch.Tensor) and leaf.requires_grad]


def _placed(tree, device, dtype):
    """Each tensor is copied with its whole storage, so that it keeps its offset and its strides."""
    copies = {}

    def place(item):
        if isinstance(item, str | torch.device) and str(item) == "cpu":
            return device
        if not isinstance(item, torch.Tensor):
            return dtype if item is torch.float32 else item
        if id(item) not in copies:
            own, plain = dtype if item.dtype is torch.float32 else item.dtype, item.detach()
            if item.layout is torch.strided:
                whole = plain.as_strided([item.untyped_storage().nbytes() // item.itemsize], [1], 0)
                copy = whole.to(device, own, copy=True).as_strided(item.shape, item.stride(), item.storage_offset())
            else:
                copy = plain.to(device, own, copy=True)
            copies[id(item)] = copy.detach().requires_grad_(item.requires_grad)
        return copies[id(item)]

    return tree_map(place, tree)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    if sys.argv[1] == "--list":
        print("\n".join(opinfos()))
    else:
        for line in sys.stdin:
            print(json.dumps(check(line.strip(), int(sys.argv[1]))), flush=True)
