"""Inputs that cover the floats, and the distance from PyTorch's float64 result in units in the last place."""

import math

import numpy as np
import torch

from opwright.codegen.maths import expand
from opwright.ir.dtypes import DTYPES
from opwright.ir.expressions import PRIMITIVES, Scalar
from opwright.ir.interpreter import evaluate
from opwright.ir.primitives import cast
from opwright.target import Target

TARGETS = {
    "avx512": Target("x86_64-linux", "", frozenset({"fma", "avx512f", "avx512bw", "avx512dq", "avx512vl"}), 1),
    "portable": Target("aarch64-linux", "", frozenset({"neon"}), 1),
}


def edges(dtype):
    info = torch.finfo(dtype)
    sizes = [0, info.tiny * info.eps, info.tiny, 0.5, 1 - info.eps / 2, 1, 1 + info.eps, 2, 3, info.max, math.inf]
    return torch.tensor([*sizes, *(-float(size) for size in sizes), math.nan], dtype=dtype)


def samples(dtype, count, operands=1):
    """Every combination of edge values, then random bit patterns, ordinary numbers, and the range of exp."""
    generator = torch.Generator().manual_seed(0)
    reach = 1.2 * math.log(torch.finfo(dtype).max)

    def draw():
        bits = torch.randint(256, (count * dtype.itemsize,), dtype=torch.uint8, generator=generator).view(dtype)
        uniform = torch.rand(3, count, dtype=dtype, generator=generator) * 2 - 1
        return torch.cat([bits, uniform[0], uniform[1] * 10, uniform[2] * reach])

    return [torch.cat([grid.flatten(), draw()]) for grid in torch.meshgrid([edges(dtype)] * operands, indexing="ij")]


def interpreted(name, target, *tensors):
    """A primitive's expansion for any target, run by the interpreter."""
    dtype = DTYPES[str(tensors[0].dtype).removeprefix("torch.")]
    operands = [cast(Scalar(slot), dtype) for slot in range(len(tensors))]
    known = {Scalar(slot): tensor.double().numpy() for slot, tensor in enumerate(tensors)}
    return torch.from_numpy(evaluate(expand(PRIMITIVES[name](*operands), target), known))


def ulps(actual, exact):
    """Infinite where a NaN, an infinity or the sign of an exact zero is wrong."""
    rounded, actual, exact = exact.to(actual.dtype).numpy(), actual.numpy(), exact.numpy()
    with np.errstate(all="ignore"):
        unit = np.spacing(np.minimum(abs(rounded), np.finfo(actual.dtype).max * 0.75))
        distance = np.nan_to_num(abs(actual - exact) / unit, nan=np.inf, posinf=np.inf)
    distance[(np.isinf(rounded) & (actual == rounded)) | (np.isnan(exact) & np.isnan(actual))] = 0
    distance[(exact == 0) & (np.signbit(actual) != np.signbit(exact))] = np.inf
    return distance


def assert_within(limit, actual, exact, *inputs):
    distance = ulps(actual, exact)
    worst = distance.argmax()
    assert distance[worst] <= limit, (
        f"{distance[worst]:.2f} ULP at {[x[worst].item() for x in inputs]}: "
        f"{actual[worst].item()!r} for {exact[worst].item()!r}"
    )
