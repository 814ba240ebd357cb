"""Tensors described on the command line."""

import math
import re
from argparse import ArgumentTypeError
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from opwright.cli.errors import UsageError
from opwright.torch_internals import private

# Nobody writes a number with a leading zero, so that group is one of thousands. 1,500 may well be a shape.
THOUSANDS = re.compile(r"\d,0\d\d(?![\d.])")
_MOST_ELEMENTS = 1 << 56  # so that every offset in bytes fits in 64 bits
_DTYPES = "float32 float64 float16 bfloat16 int64 int32 int16 int8 uint8 bool".split()


@dataclass(frozen=True)
class Shape:
    sizes: tuple[int, ...]
    dtype: torch.dtype | None


def parse_dtype(text: str) -> torch.dtype:
    dtype = vars(torch).get(text.removeprefix("torch."))
    if not isinstance(dtype, torch.dtype) or dtype_name(dtype) not in _DTYPES:
        raise ArgumentTypeError(f"{text!r} is not one of {', '.join(_DTYPES)}")
    return dtype


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def parse_shape(text: str) -> Shape:
    sizes, colon, dtype = text.partition(":")
    inside = sizes.strip().strip("()[]").strip().removesuffix(",")
    parts = [part.strip() for part in re.split("[,xX\N{MULTIPLICATION SIGN}]", inside)] if inside else []
    if not all(re.fullmatch(r"\d+(_\d+)*", part) for part in parts):
        raise ArgumentTypeError(f"{text!r} is not a shape, such as 64,128 or 64x128 or 64:int64")
    if THOUSANDS.search(inside):
        raise ArgumentTypeError(
            f"{text!r} is ambiguous: a comma separates dimensions, not thousands. Write 1000000 or 1_000_000 for one "
            "size, and 1000,1000 for two"
        )
    shape = Shape(tuple(map(int, parts)), parse_dtype(dtype) if colon else None)
    if math.prod(filter(None, shape.sizes)) > _MOST_ELEMENTS:
        raise ArgumentTypeError(f"{text!r} is too large: a tensor has at most 2**56 elements")
    return shape


class _Unallocated(torch.Tensor):
    """It has a shape, strides, a dtype and a device. A meta tensor could not stand beside those that an op captures."""

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise RuntimeError(f"{function} needs the values of a tensor, and this command makes none")


def unallocated_tensors(shapes: Sequence[Shape], default: torch.dtype, device: torch.device) -> list[torch.Tensor]:
    """Like `random_tensors` to the compiler, but with no memory."""
    dtypes = [shape.dtype or default for shape in shapes]
    make = private("wrapper_subclass")
    return [
        make(_Unallocated, shape.sizes, dtype=dtype, device=device, requires_grad=dtype.is_floating_point)
        for shape, dtype in zip(shapes, dtypes, strict=True)
    ]


def random_tensors(shapes: Sequence[Shape], default: torch.dtype, device: torch.device) -> list[torch.Tensor]:
    """Floats are normal and require a gradient. Integers are below every size, so they index any dimension."""
    generator = torch.Generator().manual_seed(0)
    bound = min((size for shape in shapes for size in shape.sizes if size), default=2)

    def draw(sizes: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        if dtype.is_floating_point:
            return torch.randn(sizes, dtype=dtype, generator=generator).to(device).requires_grad_()
        high = 2 if dtype is torch.bool else min(bound, torch.iinfo(dtype).max)
        return torch.randint(high, sizes, dtype=dtype, generator=generator).to(device)

    try:
        return [draw(shape.sizes, shape.dtype or default) for shape in shapes]
    except RuntimeError as error:
        if not isinstance(error, torch.OutOfMemoryError) and "allocate" not in str(error):
            raise
        size = sum(math.prod(shape.sizes) * (shape.dtype or default).itemsize for shape in shapes) / 2**30
        raise UsageError(f"tensors of {size:,.1f} GiB do not fit in memory. Give a smaller --shape.") from None
