"""Convolution and pooling. Settings that only tune an IPU are accepted, and change nothing."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from opwright.graph.building.recording import compute, value_of
from opwright.graph.core.graphs import Tensor
from opwright.graph.errors import mistake
from opwright.graph.ops.unsigned import widened

Setting = int | Sequence[int] | None
PadType = str


def _listed(setting: Any) -> list[int]:
    return np.ravel(setting).tolist()


@dataclass(frozen=True)
class _Windows:
    """Windows over the spatial axes of (N, C, ...)."""

    size: list[int]
    stride: list[int]
    dilation: list[int]
    before: list[int]
    after: list[int]

    @staticmethod
    def of(t: Tensor, size: Setting, stride: Setting, padding: Setting, dilation: Setting, pad_type: str) -> "_Windows":
        if (rank := value_of(t).rank - 2) not in (1, 2, 3):
            raise mistake(f"windows need (N, C) and one to three more axes, but {t.name} has the shape {t.shape}.")

        def each(name: str, setting: Setting, least: int, count: int = rank) -> list[int]:
            items = _listed(least if setting is None else setting)
            if len(items) not in (1, rank, count) or min(items) < least:
                raise mistake(f"{name} needs {count} numbers of at least {least}, but got {setting}.")
            return (items * count)[:count]

        sizes, steps, gaps = each("a kernel", size, 1), each("stride", stride, 1), each("dilation", dilation, 1)
        widths = each("padding", padding if pad_type == "not_set" else 0, 0, 2 * rank)
        if pad_type in ("same_upper", "same_lower"):
            reaches = zip(t.shape[2:], sizes, steps, gaps, strict=True)
            totals = [max(0, gap * (n - 1) - (extent - 1) % step) for extent, n, step, gap in reaches]
            less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
            widths = less + more if pad_type == "same_upper" else more + less
        elif pad_type not in ("not_set", "valid"):
            raise mistake(f"{pad_type!r} is not a kind of padding. Use not_set, same_upper, same_lower or valid.")
        return _Windows(sizes, steps, gaps, widths[:rank], widths[rank:])

    def padded(self, x: torch.Tensor, fill: float, ceil_mode: bool | None = False) -> torch.Tensor:
        """With `ceil_mode` there is room for a last window that hangs over, if it starts inside."""
        widths: list[int] = []
        for axis, (before, after) in enumerate(zip(self.before, self.after, strict=True)):
            extent, step = int(x.shape[2 + axis]), self.stride[axis]
            last = before + extent + after - self.dilation[axis] * (self.size[axis] - 1) - 1
            hangs = ceil_mode and last + -last % step < before + extent
            widths = [before, after + (-last % step if hangs else 0), *widths]
        return F.pad(x, widths, value=fill) if any(widths) else x


def conv(
    t: Tensor,
    weight: Tensor,
    stride: Setting = None,
    padding: Setting = None,
    dilation: Setting = None,
    groups: int = 1,
    pad_type: str = "not_set",
    available_memory_proportions: Any = None,
    partials_types: Any = None,
    enable_conv_dithering: Any = None,
) -> Tensor:
    """(N, C, ...) with (M, C / groups, ...). `padding` lists the start of every axis, and then the end of every one."""
    windows = _Windows.of(t, value_of(weight).shape[2:], stride, padding, dilation, pad_type)
    convolve = getattr(F, f"conv{t.rank - 2}d")
    settings = None, windows.stride, 0, windows.dilation, groups
    return compute("conv", lambda x, w: convolve(windows.padded(x, 0), w, *settings), t, weight)


def conv_transpose(
    t: Tensor,
    weight: Tensor,
    stride: Setting = None,
    padding: Setting = None,
    dilation: Setting = None,
    groups: int = 1,
    pad_type: str = "not_set",
    output_padding: Setting = (),
    output_shape: Setting = (),
    available_memory_proportions: Any = None,
    partials_types: Any = None,
    enable_conv_dithering: Any = None,
) -> Tensor:
    """The transpose of `conv`: (N, C, ...) with (C, M / groups, ...). `padding` is cut from the result.

    `output_padding` lengthens the end of each axis. An `output_shape` decides the padding, as in ONNX, and so do the
    "same" kinds, which multiply each size by the stride.
    """
    windows = _Windows.of(t, value_of(weight).shape[2:], stride, padding, dilation, pad_type)
    rank, is_same = t.rank - 2, pad_type.startswith("same")
    extra = np.array(_listed(output_padding or 0))
    wanted = _listed(output_shape or ())[-rank:] or (np.multiply(t.shape[2:], windows.stride) if is_same else [])
    if len(extra) not in (1, rank) or extra.min() < 0 or len(wanted) not in (0, rank):
        raise mistake(f"output_padding and output_shape need {rank} sizes, but got {output_padding}, {output_shape}.")
    reach = np.subtract(t.shape[2:], 1) * windows.stride + np.subtract(windows.size, 1) * windows.dilation + 1
    before, after = np.array(windows.before), np.array(windows.after)
    if len(wanted):
        total = reach + extra - wanted
        before = np.maximum(total // 2 if pad_type == "same_upper" else total - total // 2, 0)
        after = total - before
    widths = np.stack([-before, extra - after], 1)[::-1].ravel().tolist()
    convolve = getattr(F, f"conv_transpose{rank}d")
    settings = None, windows.stride, 0, 0, groups, windows.dilation
    return compute("conv_transpose", lambda x, w: F.pad(convolve(x, w, *settings), widths), t, weight)


def _refuse(**settings: Any) -> None:
    for name, (setting, neutral) in settings.items():
        if setting is not None and any(item != neutral for item in _listed(setting)):
            raise mistake(f"pooling does not support {name}. Leave it out.")


def max_pool(
    t: Tensor,
    kernel_size: Setting,
    stride: Setting = None,
    padding: Setting = None,
    out_pads: Setting = None,
    dilation: Setting = None,
    in_dilations: Setting = None,
    auto_pad: str = "not_set",
    ceil_mode: bool | None = None,
    storage_order: Any = None,
) -> Tensor:
    """The stride is 1 by default, and `padding` is as for `conv`."""
    _refuse(out_pads=(out_pads, 0), in_dilations=(in_dilations, 1))
    windows = _Windows.of(t, kernel_size, stride, padding, dilation, auto_pad)
    pool, settings = getattr(F, f"max_pool{t.rank - 2}d"), (windows.size, windows.stride, 0, windows.dilation)
    lowest = -math.inf if t.dtype.is_floating_point else np.iinfo(t.dtype.name).min if t.dtype.is_int else 0
    return compute("max_pool", lambda x: pool(windows.padded(x, lowest, ceil_mode), *settings), t)


def average_pool(
    t: Tensor,
    kernel_size: Setting,
    stride: Setting = None,
    padding: Setting = None,
    out_pads: Setting = None,
    dilation: Setting = None,
    in_dilations: Setting = None,
    auto_pad: str = "not_set",
    ceil_mode: bool | None = None,
) -> Tensor:
    """As `max_pool`. Padding does not count towards a mean."""
    _refuse(out_pads=(out_pads, 0), in_dilations=(in_dilations, 1), dilation=(dilation, 1))
    windows = _Windows.of(t, kernel_size, stride, padding, None, auto_pad)
    pool = getattr(F, f"avg_pool{t.rank - 2}d")

    def traced(x: torch.Tensor) -> torch.Tensor:
        padded = windows.padded(x, 0, ceil_mode)
        means = pool(padded, windows.size, windows.stride)
        if padded is x:
            return means
        return means / pool(windows.padded(torch.ones_like(x[:1, :1]), 0, ceil_mode), windows.size, windows.stride)

    return compute("average_pool", widened(traced), t)
