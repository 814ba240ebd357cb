"""Cutting NumPy arrays into the shards that replicas hold, and joining them again."""

from collections.abc import Callable, Sequence

import numpy as np

from opwright.graph.errors import mistake

__all__ = """handle_negative_axis pad_axis repeat repeat_axis repeat_shard shard shard2D split2D squeeze_safe
tensor_parallel_input unshard unshard2D unshard_arrays""".split()


def shard(x: np.ndarray, n: int, axis: int) -> np.ndarray:
    """`n` equal parts along `axis`, stacked on a new first axis."""
    return np.stack(np.split(np.asarray(x), n, axis))


def unshard(x: np.ndarray, axis: int) -> np.ndarray:
    """The inverse of `shard`."""
    return np.concatenate(list(x), axis)


def unshard_arrays(xs: Sequence[np.ndarray], axis: int) -> np.ndarray:
    """`unshard` for a list of shards, each of which has a first axis of 1."""
    return np.concatenate([x.squeeze(0) for x in xs], axis)


def split2D(x: np.ndarray, n_1: int, n_2: int, axis_1: int, axis_2: int) -> list[list[np.ndarray]]:
    """A grid of `n_1` x `n_2` blocks."""
    return [np.split(row, n_2, axis_2) for row in np.split(x, n_1, axis_1)]


def shard2D(x: np.ndarray, n_1: int, n_2: int, axis_1: int, axis_2: int) -> np.ndarray:
    """The blocks of `split2D`, row after row, stacked on a new first axis."""
    return np.stack([block for row in split2D(x, n_1, n_2, axis_1, axis_2) for block in row])


def unshard2D(x: np.ndarray, n_1: int, n_2: int, axis_1: int, axis_2: int) -> np.ndarray:
    """The inverse of `shard2D`."""
    return np.concatenate([unshard(row, axis_2) for row in x.reshape(n_1, n_2, *x.shape[1:])], axis_1)


def repeat(x: np.ndarray, n: int, axis: int = 0) -> np.ndarray:
    """`n` copies, stacked on a new `axis`."""
    return np.stack([x] * n, axis)


def repeat_axis(x: np.ndarray, n: int, axis: int = 0) -> np.ndarray:
    """`n` copies, end to end along `axis`."""
    return np.concatenate([x] * n, axis)


def repeat_shard(
    x: np.ndarray, n_repeats: int, n_shards: int, shard_axis: int, sharded_tensor: str = "contiguous"
) -> np.ndarray:
    """The shards 0, 1, 0, 1 if each copy of `x` is to be "contiguous", or 0, 0, 1, 1 if "strided"."""
    if sharded_tensor not in ("contiguous", "strided"):
        raise mistake(f'sharded_tensor is "contiguous" or "strided", but got {sharded_tensor!r}.')
    shards = shard(x, n_shards, shard_axis)
    return shards.repeat(n_repeats, 0) if sharded_tensor == "strided" else repeat_axis(shards, n_repeats)


def tensor_parallel_input(
    input_data: np.ndarray, tp: int, rf: int, repeat_fn: Callable[[np.ndarray, int], np.ndarray] | None = None
) -> np.ndarray:
    """(items, ...) as (host transfers, `rf` replicas, ...), in which `tp` neighbouring replicas get the same item.

    `repeat_fn` may change the copy for each position among those. Either of the first axes is left out if it is 1.
    """
    if tp < 1 or rf % tp or len(input_data) * tp % rf:
        raise mistake(f"{len(input_data)} items cannot be dealt to {rf} replicas in groups of {tp}.")
    items = np.asarray(input_data)[:, None]
    copies = [repeat_fn(items.copy(), position) if repeat_fn else items for position in range(tp)]
    return squeeze_safe(np.concatenate(copies, 1).reshape(-1, rf, *items.shape[2:]), (0, 1))


def pad_axis(x: np.ndarray, n: int, axis: int, value: float = 0) -> np.ndarray:
    """Lengthens the end of `axis` to `n`."""
    axis = handle_negative_axis(x, axis)
    if x.shape[axis] > n:
        raise mistake(f"the axis {axis} of {x.shape} is longer than {n} already.")
    return np.pad(x, [(0, (n - size) * (k == axis)) for k, size in enumerate(x.shape)], constant_values=value)


def squeeze_safe(x: np.ndarray, axis: int | Sequence[int] | None = None) -> np.ndarray:
    """Removes those of the axes whose size is 1."""
    axes = range(x.ndim) if axis is None else {handle_negative_axis(x, k) for k in np.ravel(axis).tolist()}
    return x.squeeze(tuple(k for k in axes if x.shape[k] == 1))


def handle_negative_axis(x: np.ndarray, axis: int) -> int:
    """The axis, counted from the start."""
    if not -x.ndim <= axis < x.ndim:
        raise IndexError(f"the shape {x.shape} has no axis {axis}.")
    return axis % x.ndim
