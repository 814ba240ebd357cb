"""A program and its arguments as plain data, whose `repr` can be pasted into a test."""

import itertools
import math
import re
import warnings
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from fuzz import loops
from fuzz.functions import Gated, Reversed, Spike
from torch.utils.checkpoint import checkpoint

SPECIAL = [math.nan, math.inf, -math.inf, 0.0, -0.0]
GAIN = 0.75  # the float argument, `s`


class Argument(NamedTuple):
    shape: tuple[int, ...]
    dtype: str = "float32"
    values: str = "normal"  # or "grid", which has ties and zeros, or "special", which adds NaN and infinities
    layout: int = 0  # seeds the strides; 0 is contiguous
    is_trained: bool = True
    repeats: int | None = None  # a dimension whose stride is zero


class Case(NamedTuple):
    """The arguments are v0, v1, ..., and each step's expression, written "kind: expression", is the next name."""

    arguments: tuple[Argument, ...]
    steps: tuple[str, ...]
    outputs: tuple[int, ...] = (-1,)
    order: int = 1  # of the highest derivative
    seed: int = 0  # of the values
    schedules: int = 0  # seeds random schedules; 0 keeps the compiler's own
    growth: int = 0  # it then runs again, with this added to the largest extent

    def tensors(self):
        generator = torch.Generator().manual_seed(self.seed)
        return [repeated(values_for(argument, generator), argument).contiguous() for argument in self.arguments]

    def grown(self):
        largest = max((extent for argument in self.arguments for extent in argument.shape), default=0)
        shapes = [tuple(n + self.growth * (n == largest > 1) for n in argument.shape) for argument in self.arguments]
        return self._replace(arguments=tuple(a._replace(shape=s) for a, s in zip(self.arguments, shapes, strict=True)))

    def versions(self):
        """From the number of each value that an argument holds at some time, to that argument's."""
        is_writable = [a.repeats is None and not a.dtype.endswith("float16") for a in self.arguments]
        found = {n: n for n in range(len(self.arguments)) if is_writable[n]}
        for n, step in enumerate(self.steps, len(self.arguments)):
            if "changed(" in step and operands_of(step)[0] in latest(found):
                found[n] = found[operands_of(step)[0]]
        return found

    def written(self):
        return {argument for n, argument in self.versions().items() if n != argument}

    def source(self, in_place=True):
        """In place, the values are copies of an argument that is updated, but for the last, which is itself."""
        names = [f"v{n}" for n in range(len(self.arguments) + len(self.steps))]
        lines = [f"def body({', '.join(names[: len(self.arguments)])}, s):"]
        versions = self.versions() if in_place else {}
        lines += [f"a{n}, v{n} = v{n}, v{n}.clone()" for n in self.written() if in_place]
        for n, step in enumerate(self.steps, len(self.arguments)):
            text = step.partition(": ")[2]
            lines.append(
                f"v{n} = " + (re.sub(r"changed\(v\d+", f"overwritten(a{versions[n]}", text) if n in versions else text)
            )
        for n in latest(versions) - set(range(len(self.arguments))):
            names[n] = f"a{versions[n]}"
        return "\n    ".join([*lines, f"return [{', '.join(names[n] for n in self.outputs)}]"])

    def body(self, in_place=False):
        exec(self.source(in_place), names := dict(NAMES))
        return names["body"]

    def without_dead_steps(self):
        first, count = len(self.arguments), len(self.arguments) + len(self.steps)
        live = {n % count for n in self.outputs}
        for n in reversed(range(first, count)):
            live.update(operands_of(self.steps[n - first]) if n in live else ())
        numbers = {old: new for new, old in enumerate(sorted(live | set(range(first))))}
        steps = [self.steps[n - first] for n in numbers if n >= first]
        steps = [re.sub(r"\bv(\d+)", lambda match: f"v{numbers[int(match[1])]}", step) for step in steps]
        return self._replace(steps=tuple(steps), outputs=tuple(numbers[n % count] for n in self.outputs))


@contextmanager
def quietly():
    """Without warnings, and without oneDNN, whose transposed convolution can crash on many channels."""
    with warnings.catch_warnings(action="ignore"), torch.backends.mkldnn.flags(enabled=False):
        yield


def operands_of(step):
    return [int(number) for number in re.findall(r"\bv(\d+)", step)]


def latest(versions):
    return set({argument: n for n, argument in versions.items()}.values())


def values_for(argument, generator):
    dtype, shape = getattr(torch, argument.dtype), argument.shape
    values = torch.randn(shape, generator=generator, dtype=torch.float64)
    if dtype is torch.bool:
        return values > 0
    if not dtype.is_floating_point:
        return (values * 4 if dtype.is_signed else values.abs() * 4).round().to(dtype)
    if argument.values == "grid":
        values = (values * 2).round() / 2
    if argument.values == "special":  # few enough that a reduction still has finite results
        chosen = torch.rand(shape, generator=generator, dtype=torch.float64) < min(
            0.3, 3 / max(1, values.numel()) ** 0.75
        )
        special = torch.tensor(SPECIAL, dtype=torch.float64)[torch.randint(len(SPECIAL), shape, generator=generator)]
        values = torch.where(chosen, special, values)
    return values.to(dtype)


def repeated(tensor, argument):
    dim = argument.repeats
    return tensor if dim is None else tensor.narrow(dim, 0, min(1, tensor.shape[dim])).expand(tensor.shape).detach()


def places(x, count):
    """Indices below `count` that depend on data."""
    return (x.detach().nan_to_num(0, 0, 0) * 4).long() % max(count, 1)


def offsets(x, count, length):
    """`count` + 1 offsets up to `length` that depend on data and never decrease."""
    steps = places(torch.cat([x.flatten(), x.new_ones(count + 1)])[: count + 1], 2 + length // count)
    return steps.cumsum(0).clamp(max=length).int()


def grouped(a, b, cuts):
    """A grouped product. PyTorch's own takes neither float64 nor most strides, so outside an op it is a loop."""
    ends = offsets(cuts, (b if b.ndim == 3 else a).shape[0] if 3 in (a.ndim, b.ndim) else 5, _grouped_length(a, b))[1:]
    if type(a) is not torch.Tensor:
        return F.grouped_mm(a, b, offs=ends)
    if sorted([a.ndim, b.ndim]) not in ([2, 2], [2, 3]) or not a.is_floating_point() or a.shape[-1] != b.shape[-2]:
        raise RuntimeError("these are no operands of a grouped product")
    if a.ndim == 3:
        return grouped(b.mT, a.mT, cuts).mT
    groups = [slice(*pair) for pair in itertools.pairwise([0, *ends.tolist()])]
    if b.ndim == 2:
        return torch.stack([a[:, group] @ b[group] for group in groups])
    rows = [a[group] @ matrix for group, matrix in zip(groups, b, strict=True)]
    return torch.cat([*rows, a.new_zeros(len(a) - int(ends[-1]), b.shape[2])])


def _grouped_length(a, b):
    return a.shape[0] if b.ndim == 3 else b.shape[a.ndim - 2]


def finite(x):
    return x.nan_to_num(0, 1, -1)


def first(x, count, dim, largest):
    """`topk`. PyTorch's own breaks ties in no fixed order, so outside an op it is the start of a stable sort."""
    if type(x) is not torch.Tensor:
        return x.topk(count, dim, largest)
    return [part.narrow(dim, 0, count) for part in x.sort(dim=dim, descending=largest, stable=True)]


def invertible(x, side):
    """Small matrices that are well conditioned, and whose rows must be exchanged."""
    return finite(x)[..., :side, :side].tanh() / (2 * side) + torch.eye(side).roll(1, 0)


def definite(x, side):
    return invertible(x, side) @ invertible(x, side).mT


def paired(real, imag):
    """Finite complex numbers, in float32 or wider. Those that are not finite are a stated difference of ours."""
    dtype = torch.promote_types(torch.promote_types(real.dtype, imag.dtype), torch.get_default_dtype())
    return torch.complex(finite(real).to(dtype), finite(imag).to(dtype))


def parts(z):
    return torch.view_as_real(z.resolve_conj())


def updated(x, key, value):
    x = x.clone()
    x[key] = value
    return x


def overwritten(x, update):
    update(x)
    return x.clone()


def changed(x, update):
    return overwritten(x.clone(), update)


def spread(x, length, count):
    """Indices below `length` that depend on data, and are distinct if there is room."""
    if length < count:
        raise IndexError("they would repeat")
    return (places(x, length).flatten()[:1] + torch.arange(count)) % length


def added(x, key, value):
    x = x.clone()
    x[key] += value
    return x


def where_positive(function, x):
    """The branch that is not taken has no finite gradient, which an op must ignore."""
    return torch.where(x > 0, function(x), x)


NAMES = {"torch": torch, "F": F, "math": math, "places": places, "updated": updated, "added": added}
NAMES |= {"np": np, "finite": finite, "where_positive": where_positive, "offsets": offsets, "grouped": grouped}
NAMES |= {"Spike": Spike, "Reversed": Reversed, "Gated": Gated, "checkpoint": checkpoint}
NAMES |= {"invertible": invertible, "definite": definite, "first": first}
NAMES |= {"paired": paired, "parts": parts}
NAMES |= {"changed": changed, "overwritten": overwritten, "spread": spread}
NAMES |= loops.NAMES
