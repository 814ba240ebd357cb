"""Ops that make, rearrange, cut and join tensors. A name that ends in `_` gives an alias, which shares updates."""

import builtins
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from opwright.graph.building.recording import alias, compute, labelled, value_of
from opwright.graph.core.graphs import Tensor
from opwright.graph.core.specs import spec_of
from opwright.graph.errors import mistake
from opwright.graph.ops.unsigned import widened

Bounds = int | Sequence[int | None] | None


def init(
    shape: Iterable[int],
    dtype: Any,
    name: str | None = None,
    init_type: str = "zero",
    meta_shape: Iterable[int] | None = None,
) -> Tensor:
    """Zeros, at every run. They also serve for the `init_type` "undef"."""
    spec = spec_of(shape, dtype)
    if init_type not in ("zero", "undef"):
        raise mistake(f'init_type is "zero" or "undef", but got {init_type!r}.')
    zeros = compute(name or "init", lambda: torch.zeros(spec.shape, dtype=spec.dtype.as_pytorch()))
    return labelled(zeros, _sizes(meta_shape or ()))


def _sizes(shape: Any) -> tuple[int, ...]:
    return tuple(map(int, shape)) if isinstance(shape, Iterable) else (int(shape),)


def reshape(t: Tensor, shape: Iterable[int]) -> Tensor:
    return compute("reshape", torch.reshape, value_of(t), _sizes(shape))


def reshape_(t: Tensor, shape: Iterable[int]) -> Tensor:
    sizes = _sizes(shape)
    return alias("reshape", [t], lambda x: x.reshape(sizes), lambda x, value: value.reshape(x.shape))


def flatten(t: Tensor) -> Tensor:
    return reshape(t, (-1,))


def flatten_(t: Tensor) -> Tensor:
    return reshape_(t, (-1,))


def _order(t: Tensor, permutation: Iterable[int] | None) -> tuple[int, ...]:
    return tuple(reversed(range(value_of(t).rank))) if permutation is None else _sizes(permutation)


def transpose(t: Tensor, permutation: Iterable[int] | None = None) -> Tensor:
    """By default it reverses the axes."""
    return compute("transpose", torch.permute, t, _order(t, permutation))


def transpose_(t: Tensor, permutation: Iterable[int] | None = None) -> Tensor:
    order = _order(t, permutation)
    back = sorted(range(len(order)), key=lambda position: order[position] % len(order))
    return alias("transpose", [t], lambda x: x.permute(order), lambda x, value: value.permute(back))


def detach(t: Tensor) -> Tensor:
    """The same values, through which no gradient passes."""
    return compute("detach", torch.detach, value_of(t))


def detach_(t: Tensor) -> Tensor:
    return alias("detach", [t], torch.detach, lambda x, value: value)


def squeeze(t: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    shape = value_of(t).shape
    chosen = [axis for axis, extent in enumerate(shape) if extent == 1] if axes is None else list(_sizes(axes))
    if any(not -t.rank <= axis < t.rank or shape[axis] != 1 for axis in chosen):
        raise mistake(f"the axes {chosen} of the shape {shape} are not all of size 1, so they cannot be squeezed.")
    return reshape(
        t, [extent for axis, extent in enumerate(shape) if axis not in chosen and axis - t.rank not in chosen]
    )


def concat(ts: Iterable[Tensor], axis: int = 0) -> Tensor:
    return compute("concat", widened(lambda *parts: torch.cat(parts, axis)), *map(value_of, ts))


def concat_(ts: Iterable[Tensor], axis: int = 0) -> Tensor:
    parts = list(ts)
    sizes = [value_of(part).shape for part in parts]

    def write(*tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        return tensors[-1].split([size[axis] for size in sizes], axis)

    return alias("concat", parts, widened(lambda *tensors: torch.cat(tensors, axis)), write)


def split(t: Tensor, splits: int | Sequence[int], axis: int = 0) -> list[Tensor]:
    """Into `splits` equal parts, or into parts of the sizes listed."""

    def parts(x: torch.Tensor) -> Sequence[torch.Tensor]:
        if isinstance(splits, Iterable):
            return x.split(_sizes(splits), axis)
        if splits < 1 or x.shape[axis] % splits:
            raise ValueError(f"axis {axis} cannot be split into {splits} equal parts. List their sizes.")
        return x.split(_sizes([t.shape[axis] // splits] * splits), axis)

    return list(compute("split", parts, value_of(t)))


def _forward_slices(shape: Sequence[int], key: Sequence[builtins.slice]) -> tuple[tuple[Any, ...], list[int]]:
    """The same elements with positive steps, as PyTorch needs, and the axes that must then be flipped."""
    ranges = [range(extent)[part] for extent, part in zip(shape, key, strict=True)]
    forwards = [picked[::-1] if picked.step < 0 else picked for picked in ranges]
    slices = tuple(builtins.slice(r[0], r[-1] + 1, r.step) if r else builtins.slice(0, 0) for r in forwards)
    return slices, [axis for axis, picked in enumerate(ranges) if picked.step < 0]


def _slices(t: Tensor, *settings: Any) -> tuple[tuple[Any, ...], list[int]]:
    lists: list[Any] = [None if setting is None else np.ravel(setting).tolist() for setting in settings]
    if len(lengths := {len(items) for items in lists if items is not None}) > 1:
        raise mistake("start, stop, step and axis must have the same length.")
    count = max(lengths, default=0)
    starts, stops, steps, axes = ([None] * count if items is None else items for items in lists)
    key = [builtins.slice(None)] * value_of(t).rank
    for position, axis in enumerate(axes):
        if not -t.rank <= (axis := position if axis is None else axis) < t.rank:
            raise mistake(f"{t.name} has no axis {axis}: its shape is {t.shape}.")
        key[axis] = builtins.slice(starts[position], stops[position], steps[position])
    return _forward_slices(t.shape, key)


def slice(t: Tensor, start: Bounds = None, stop: Bounds = None, step: Bounds = None, axis: Bounds = None) -> Tensor:
    """Python's slices, along the axes listed or else the first ones."""
    key, flipped = _slices(t, start, stop, step, axis)
    return compute("slice", lambda x: x[key].flip(flipped), t)


def slice_(t: Tensor, start: Bounds = None, stop: Bounds = None, step: Bounds = None, axis: Bounds = None) -> Tensor:
    key, flipped = _slices(t, start, stop, step, axis)

    def write(x: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        updated = x.clone()
        updated[key] = value.flip(flipped)
        return updated

    return alias("slice", [t], lambda x: x[key].flip(flipped), write)


def subsample(t: Tensor, strides: Sequence[int]) -> Tensor:
    return slice(t, step=strides)
