"""The operators that only move, choose or add elements, and the constructors. They treat the two parts alike."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from opwright.ir.dtypes import BOOL, FLOAT16
from opwright.trace.complex import Complex
from opwright.trace.context import Unsupported
from opwright.trace.lowerings.complex_numbers.pointwise import nonzero
from opwright.trace.lowerings.complex_numbers.scalars import Pair
from opwright.trace.lowerings.complex_numbers.table import extends, is_complex, lowers, part_dtype
from opwright.trace.lowerings.creation.constructors import filled
from opwright.trace.lowerings.elementwise.casts import labelled
from opwright.trace.table import OPERATORS, Aliasing, Lowering
from opwright.trace.trees import leaves_of, tree_map
from opwright.trace.value import Value

# The parameters of real lowerings that hold elements, where the others hold indices, masks and settings.
_ELEMENTS = frozenset(
    "x tensors input other src source value values fill_value data s start end prepend append".split()
)


def real_part(item: Any) -> Any:
    return item.real if isinstance(item, Complex | complex | Pair | np.ndarray) else part_dtype(item)


def imaginary_part(item: Any) -> Any:
    if isinstance(item, Value):
        return filled(item.context, item.shape, 0, item.dtype)
    if isinstance(item, Complex | complex | Pair | np.ndarray):
        return item.imag
    return None if item is None else 0


def joined(real: Value, imag: Value) -> Complex:
    """As in PyTorch, bfloat16 beside a complex number counts as float32."""
    dtype = real.dtype if real.dtype is FLOAT16 else real.dtype.compute
    return Complex.of(labelled(real, dtype), labelled(imag, dtype))


def _on_parts(real: Lowering, args: Sequence[Any], kwargs: Any) -> tuple[Any, Any]:
    reals, imags = (real.signature.bind(*tree_map(real_part, args), **tree_map(real_part, kwargs)) for _ in range(2))
    given = real.signature.bind(*args, **kwargs).arguments
    if any(is_complex(item) for key in given.keys() - _ELEMENTS - {"dtype"} for item in leaves_of(given[key])):
        raise Unsupported("only this operator's elements can be complex here. Multiply by a complex factor apart.")
    imags.arguments.update({key: tree_map(imaginary_part, given[key]) for key in given.keys() & _ELEMENTS})
    return real.function(*reals.args, **reals.kwargs), real.function(*imags.args, **imags.kwargs)


@extends("cat concat concatenate stack vstack row_stack hstack dstack column_stack block_diag where diff")
def promoted(real: Lowering, *args: Any, **kwargs: Any) -> Complex:
    return joined(*_on_parts(real, args, kwargs))


@extends(
    "reshape ravel flatten clone contiguous fill zero masked_fill pad constant_pad_nd flip flipud fliplr "
    "rot90 roll repeat tile repeat_interleave pixel_shuffle pixel_unshuffle channel_shuffle triu tril trace diag "
    "diag_embed diagflat fill_diagonal gather take take_along_dim index_select index index_fill __setitem__ "
    "slice_scatter select_scatter diagonal_scatter sum sum_to_size mean cumsum zeros zeros_like new_zeros empty "
    "empty_like new_empty full full_like new_full scalar_tensor tensor new_tensor as_tensor asarray linspace im2col "
    "col2im"
)
def partwise(real: Lowering, *args: Any, **kwargs: Any) -> Complex | Value:
    """The result has the dtype that is given, or else that of the tensor `x` if there is one."""
    given = real.signature.bind(*args, **kwargs).arguments
    dtype, x = given.get("dtype"), given.get("x")
    parts = _on_parts(real, args, kwargs)
    if dtype is not None and not is_complex(dtype):
        if any(is_complex(item) for key in given.keys() - {"x"} for item in leaves_of(given[key])):
            raise RuntimeError(f"a complex value cannot be converted to type {dtype}")
        return parts[0]
    if dtype is None and isinstance(x, Value):
        raise RuntimeError(f"a complex value cannot be converted to type {x.dtype}")
    data = given.get("data")
    return data if isinstance(data, Complex) and parts == (data.real, data.imag) else joined(*parts)


@extends("index_put index_add index_copy put scatter scatter_add")
def scattered(real: Lowering, *args: Any, **kwargs: Any) -> Complex | Value:
    given = real.signature.bind(*args, **kwargs).arguments
    if any(isinstance(given[key], Value) for key in given.keys() & _ELEMENTS):
        raise RuntimeError("the destination and the source must have one dtype, but only one of them is complex")
    if given.get("reduce") not in (None, "add"):
        raise Unsupported("a complex tensor can be scattered only to overwrite or to add. Do this outside the op.")
    return partwise(real, *args, **kwargs)


@extends("broadcast_tensors meshgrid atleast_1d atleast_2d atleast_3d")
def each(real: Lowering, *args: Any, **kwargs: Any) -> Any:
    reals, imags = _on_parts(real, args, kwargs)
    if isinstance(reals, Value):
        return joined(reals, imags)
    triples = zip(leaves_of(args), reals, imags, strict=True)
    return tuple(joined(a, b) if is_complex(given) else a for given, a, b in triples)


extends("detach data")(lambda real, x: x.map(real.function))
extends("reshape_as")(
    lambda real, x, other: (
        x.map(lambda part: real.function(part, real_part(other)))
        if isinstance(x, Complex)
        else real.function(x, other.real)
    )
)


def _made(real: Lowering, args: Sequence[Any], kwargs: Any) -> Value:
    return real.function(*tree_map(real_part, args), **tree_map(real_part, kwargs))


def _wants_real(kwargs: Any) -> bool:
    return kwargs.get("dtype") is not None and not is_complex(kwargs["dtype"])


@extends("ones ones_like new_ones eye")
def of_ones(real: Lowering, *args: Any, **kwargs: Any) -> Complex | Value:
    ones = _made(real, args, kwargs)
    return ones if _wants_real(kwargs) else joined(ones, imaginary_part(ones))


def _register_draws(names: str, scale: float) -> None:
    @extends(names)
    def drawn(real: Lowering, *args: Any, **kwargs: Any) -> Complex | Value:
        first = _made(real, args, kwargs)
        return first if _wants_real(kwargs) else joined(first * scale, _made(real, args, kwargs) * scale)


_register_draws("rand rand_like", 1)
_register_draws("randn randn_like", math.sqrt(0.5))  # so that the variance is 1


@extends("to type type_as _to_copy float double half bfloat16 bool long int short char byte cpu cuda ocl")
def converted(real: Lowering, x: Complex | Value, *args: Any, **kwargs: Any) -> Complex | Value:
    """As in PyTorch, a real type takes the real part alone, unless it is bool."""
    targets = [item for item in leaves_of((args, kwargs)) if isinstance(item, torch.dtype | type | Value | Complex)]
    args, kwargs = tree_map(real_part, (args, kwargs))
    first = real.function(real_part(x), *args, **kwargs)
    keeps_kind = not targets and real in (OPERATORS[name] for name in "to type _to_copy cpu cuda ocl".split())
    if not (keeps_kind or any(map(is_complex, targets))):
        return nonzero(x) if first.dtype is BOOL else first
    if isinstance(x, Complex) and first is x.real:
        return x
    return Complex.of(first, real.function(imaginary_part(x), *args, **kwargs))


def _register_cast(name: str, dtype: torch.dtype) -> None:
    lowers(name, aliasing=Aliasing.SELF)(lambda x, memory_format=None: converted(OPERATORS["to"], x, dtype))


_register_cast("cfloat", torch.complex64)
_register_cast("cdouble", torch.complex128)


@extends("copy")
def copy(real: Lowering, x: Complex | Value, src: Any, non_blocking: bool = False) -> Complex | Value:
    if isinstance(x, Value) and isinstance(src, Complex):
        return real.function(x, converted(OPERATORS["to"], src, x))
    return partwise(real, x, src)
