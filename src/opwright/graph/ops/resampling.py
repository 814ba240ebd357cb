"""Interpolation, as ONNX's Resize defines it. Each axis in turn becomes a weighted sum of a few gathers."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from opwright.graph.building.recording import compute, value_of
from opwright.graph.core.graphs import Tensor
from opwright.graph.core.tensors import constant
from opwright.graph.errors import mistake
from opwright.graph.ops.indexing import gather
from opwright.graph.ops.pointwise import identity

_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
# Where the outputs `i` of `new` lie among the `old` inputs. With no region to crop, tf_crop_and_resize takes it all.
_COORDINATES: dict[str, Callable[[np.ndarray, int, int, float], np.ndarray]] = {
    "half_pixel": lambda i, old, new, scale: (i + 0.5) / scale - 0.5,
    "pytorch_half_pixel": lambda i, old, new, scale: ((i + 0.5) / scale - 0.5) * (new > 1),
    "align_corners": lambda i, old, new, scale: i * (old - 1) / max(new - 1, 1),
    "asymmetric": lambda i, old, new, scale: i / scale,
    "tf_crop_and_resize": lambda i, old, new, scale: i * (old - 1) / (new - 1) if new > 1 else i + (old - 1) / 2,
}
_MODES = ("nearest", "linear", "cubic")
_CUBIC_SLOPE = -0.75  # of Keys' kernel at 1


def interpolate(
    t: Tensor,
    scale_factor: Sequence[float] = (1.0, 1.0, 1.0, 1.0),
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    coordinate_transformation_mode: str = "half_pixel",
) -> Tensor:
    """Each axis, the batch and the channels too, has a `scale_factor`, and its new size is rounded down."""
    choices = (mode, _MODES), (nearest_mode, _ROUNDINGS), (coordinate_transformation_mode, _COORDINATES)
    for given, known in choices:
        if given not in known:
            raise mistake(f"{given!r} is not a mode of interpolate. Use one of {', '.join(known)}.")
    if np.shape(scale_factor) != (value_of(t).rank,) or not all(0 < scale < math.inf for scale in scale_factor):
        raise mistake(f"scale_factor needs a positive number for each axis of {t.shape}, but got {scale_factor}.")
    if mode != "nearest" and not t.dtype.is_floating_point:
        raise mistake(f"{mode} interpolation needs floats, but {t.name} is {t.spec}. Use ops.cast.")
    result = identity(t)
    for axis, (old, scale) in enumerate(zip(t.shape, scale_factor, strict=True)):
        if scale == 1:
            continue
        new = math.floor(old * scale)
        places = _COORDINATES[coordinate_transformation_mode](np.arange(new), old, new, scale)
        if mode == "nearest":
            result = gather(result, _ROUNDINGS[nearest_mode](places).clip(0, old - 1).astype(int), axis)
        else:
            result = _blended(result, axis, places, mode == "cubic")
    return result


def _blended(t: Tensor, axis: int, places: np.ndarray, is_cubic: bool) -> Tensor:
    taps = np.floor(places) + np.array([-1, 0, 1, 2] if is_cubic else [0, 1])[:, None]
    distance = np.abs(places - taps)
    near = ((_CUBIC_SLOPE + 2) * distance - (_CUBIC_SLOPE + 3)) * distance**2 + 1
    far = _CUBIC_SLOPE * (distance - 1) * (distance - 2) ** 2
    weights = np.where(distance <= 1, near, far) if is_cubic else 1 - distance
    spread = constant(weights.reshape(*taps.shape, *[1] * (t.rank - 1 - axis)), t.dtype)
    picked = gather(t, taps.clip(0, t.shape[axis] - 1).astype(int), axis)
    return compute("interpolate", lambda x, w: (x * w).sum(axis), picked, spread)
