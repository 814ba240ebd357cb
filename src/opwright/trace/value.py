"""The tensor that lowerings work on, with PyTorch's broadcasting and type promotion."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NoReturn

import torch

from opwright.ir.definitions import Define, Definition, define
from opwright.ir.dtypes import BOOL, DTYPES, INT64, DType
from opwright.ir.expressions import TRUE, Expr, IndexValue
from opwright.ir.index import ONE, ZERO, Index, IndexLike, Shape, index, product
from opwright.ir.primitives import add, cast, div, mul, sub, typed
from opwright.trace.context import TraceContext, Unsupported

MOST_DIMENSIONS = 16

# A Python number, a symbolic int or a symbolic float.
Number = float | Index | Expr
Dims = int | Sequence[int] | None


@dataclass(frozen=True, eq=False)
class Value:
    """`dtype` is what PyTorch would call it. A 16-bit float is held in float32 until it leaves the op."""

    context: TraceContext
    definition: Definition
    dtype: DType

    @property
    def shape(self) -> Shape:
        return tuple(map(self.context.canonical, self.definition.shape))

    @property
    def ndim(self) -> int:
        return len(self.definition.shape)

    @property
    def hints(self) -> Sequence[int]:
        """The shape in this call, unguarded."""
        return self.context.hints(self.definition.shape)

    @property
    def is_reduction(self) -> bool:
        return isinstance(self.definition, Define) and self.definition.is_reduction

    @property
    def numel(self) -> Index:
        return product(self.shape)

    def at(self, indices: Iterable[IndexLike], mask: Expr = TRUE) -> Expr:
        return cast(self.definition.at(map(index, indices), mask), self.dtype.compute)

    def broadcast_place(self, indices: Shape) -> Shape:
        """The element that broadcasting puts at `indices` of a larger tensor."""
        own = indices[len(indices) - self.ndim :]
        return tuple(ZERO if extent is ONE else i for i, extent in zip(own, self.definition.shape, strict=True))

    def broadcast_at(self, indices: Shape) -> Expr:
        return self.at(self.broadcast_place(indices))

    def new(self, shape: Iterable[Index], element: Callable[[Shape], Expr], dtype: DType | None = None) -> "Value":
        return make(self.context, shape, element, dtype or self.dtype)

    def view(self, shape: Iterable[Index], place: Callable[[Shape], Iterable[IndexLike]]) -> "Value":
        """Each element is this tensor's at `place`."""
        return self.new(shape, lambda indices: self.definition.at(map(index, place(indices))))

    def map(self, function: Callable[[Expr], Expr], dtype: DType | None = None) -> "Value":
        return self.new(self.shape, lambda indices: function(self.at(indices)), dtype)

    def __index__(self) -> NoReturn:
        raise Unsupported(
            "a tensor stands where a size or a setting is needed, and its value is not known while compiling. "
            "Pass a Python number."
        )

    def __add__(self, other: "Value | Number") -> "Value":
        return elementwise(add, self, other)

    def __sub__(self, other: "Value | Number") -> "Value":
        if self.dtype is BOOL and isinstance(other, Value) and other.dtype is BOOL:
            raise RuntimeError("Subtraction, the `-` operator, with two bool tensors is not supported.")
        return elementwise(sub, self, other)

    def __mul__(self, other: "Value | Number") -> "Value":
        return elementwise(mul, self, other)

    def __truediv__(self, other: "Value | Number") -> "Value":
        return elementwise(div, self, other, floating=True)


def make(context: TraceContext, shape: Iterable[Index], element: Callable[[Shape], Expr], dtype: DType) -> Value:
    shape = tuple(shape)
    if len(shape) > MOST_DIMENSIONS:
        raise Unsupported(f"a tensor has {len(shape)} dimensions, and the limit is {MOST_DIMENSIONS}. Flatten some.")
    return Value(context, define(shape, element), dtype)


def from_torch(dtype: Any) -> DType:
    dtype = {float: torch.float64, int: torch.int64, bool: torch.bool}.get(dtype, dtype)
    found = DTYPES.get(str(dtype).removeprefix("torch."))
    if found is None:
        raise Unsupported(f"{dtype} is not supported here. Use a real floating-point type, an integer type or bool.")
    return found


def to_torch(dtype: DType) -> torch.dtype:
    return getattr(torch, dtype.name)


def scalar(number: Number, dtype: DType) -> Expr:
    if isinstance(number, complex):
        raise Unsupported("this operator takes no complex numbers here. Compute the real and imaginary parts apart.")
    return typed(IndexValue.build(number) if isinstance(number, Index) else number, dtype.compute)


def promote(context: TraceContext, operands: Sequence[Value | Number]) -> DType:
    """A 0-d tensor, and then a Python number, counts only if it is of a higher kind: bool, integer, float."""
    ranks: list[list[DType]] = [[], [], []]
    for operand in operands:
        if isinstance(operand, Value):
            ranks[operand.ndim == 0].append(operand.dtype)
        else:
            is_float = isinstance(operand, float | Expr)
            ranks[2].append(context.default_dtype if is_float else BOOL if isinstance(operand, bool) else INT64)
    winners = [reduce(_wider, dtypes) for dtypes in ranks if dtypes]
    return reduce(lambda high, low: _wider(high, low) if _kind(low) > _kind(high) else high, winners)


def _wider(a: DType, b: DType) -> DType:
    return a if a is b else from_torch(torch.promote_types(to_torch(a), to_torch(b)))


def _kind(dtype: DType) -> int:
    return 2 if dtype.is_float else int(dtype is not BOOL)


def broadcast_shape(context: TraceContext, shapes: Iterable[Shape]) -> Shape:
    result: list[Index] = []
    for shape in shapes:
        result = [ONE] * (len(shape) - len(result)) + result
        for dim, extent in enumerate(shape, len(result) - len(shape)):
            if result[dim] is ONE:
                result[dim] = extent
            elif extent is not ONE and not context.same(result[dim], extent):
                raise RuntimeError(
                    f"The size of tensor a ({context.hint(result[dim])}) must match the size of tensor b "
                    f"({context.hint(extent)}) at non-singleton dimension {dim}"
                )
    return tuple(map(context.canonical, result))


def elementwise(
    function: Callable[..., Expr], *operands: Value | Number, floating: bool = False, conditions: int = 0
) -> Value:
    """Apply `function` to the operands, broadcast and of one type. The first `conditions` stay boolean."""
    tensors = [operand for operand in operands if isinstance(operand, Value)]
    context = tensors[0].context
    dtype = promote(context, operands[conditions:])
    dtype = context.default_dtype if floating and not dtype.is_float else dtype
    types = [BOOL] * conditions + [dtype.compute] * (len(operands) - conditions)

    def element(indices: Shape) -> Expr:
        pairs = zip(operands, types, strict=True)
        return function(*(cast(x.broadcast_at(indices), t) if isinstance(x, Value) else scalar(x, t) for x, t in pairs))

    result = make(context, broadcast_shape(context, (tensor.shape for tensor in tensors)), element, dtype)
    own = result.definition.dtype
    return result if own is dtype.compute else Value(context, result.definition, own)


def normalise_dim(dim: Any, ndim: int) -> int:
    """As in PyTorch, a 0-d tensor accepts dimensions 0 and -1."""
    count = max(ndim, 1)
    if not isinstance(dim, int):
        raise Unsupported(f"a dimension must be a plain int, not {type(dim).__name__}.")
    if not -count <= dim < count:
        raise IndexError(f"Dimension out of range (expected to be in range of [{-count}, {count - 1}], but got {dim})")
    return dim % count


def normalise_dims(dims: Dims, ndim: int) -> tuple[int, ...]:
    """None, and an empty list, mean all of them."""
    listed = [normalise_dim(dim, ndim) for dim in (dims if isinstance(dims, Sequence) else [dims]) if dim is not None]
    if len(set(listed)) < len(listed):
        raise RuntimeError(f"a dim appears multiple times in the list of dims {dims}")
    return tuple(sorted(listed)) if listed and ndim else tuple(range(ndim))


def listed(arguments: Sequence[Any]) -> list[Any]:
    """Sizes or dimensions, which PyTorch takes one by one or as a sequence."""
    return list(arguments[0] if len(arguments) == 1 and isinstance(arguments[0], Sequence) else arguments)


def replaced(items: Sequence[Any], position: int, *new: Any) -> tuple[Any, ...]:
    return (*items[:position], *new, *items[position + 1 :])
