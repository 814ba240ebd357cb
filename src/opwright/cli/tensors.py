"""Tensors described on the command line."""

import re
from argparse import ArgumentTypeError
from collections.abc import Sequence
from dataclasses import dataclass

import torch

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
    if not all(part.isdecimal() for part in parts):
        raise ArgumentTypeError(f"{text!r} is not a shape, such as 64,128 or 64x128 or 64:int64")
    return Shape(tuple(map(int, parts)), parse_dtype(dtype) if colon else None)


def random_tensors(shapes: Sequence[Shape], default: torch.dtype, device: torch.device) -> list[torch.Tensor]:
    """Floats are normal and require a gradient. Integers are below every size, so they index any dimension."""
    generator = torch.Generator().manual_seed(0)
    bound = min((size for shape in shapes for size in shape.sizes if size), default=2)

    def draw(sizes: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        if dtype.is_floating_point:
            return torch.randn(sizes, dtype=dtype, generator=generator).to(device).requires_grad_()
        high = 2 if dtype is torch.bool else min(bound, torch.iinfo(dtype).max)
        return torch.randint(high, sizes, dtype=dtype, generator=generator).to(device)

    return [draw(shape.sizes, shape.dtype or default) for shape in shapes]
