"""Complex tensors, which the IR never sees.

In memory one is a real tensor with a last dimension of 2, as `torch.view_as_real` shows it. That is what a program
takes and returns, what a body updates in place, and what autodiff works on: the gradients of the two parts are the
parts of PyTorch's complex gradient. Lowerings work on the parts.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Any

import torch

from opwright.ir.definitions import Define, Load, define
from opwright.ir.dtypes import FLOAT32, FLOAT64, DType
from opwright.ir.expressions import TRUE, Expr, NotNegative, const
from opwright.ir.index import Index, Shape, index
from opwright.ir.inlining import open_load
from opwright.ir.primitives import cast, neg, select
from opwright.trace.context import TraceContext, Unsupported
from opwright.trace.value import Value

PARTS = index(2)
_OF_PARTS = {FLOAT32: torch.complex64, FLOAT64: torch.complex128}


class Form(Enum):
    """How a tensor's values are read from the real tensor that holds them."""

    REAL = auto()
    COMPLEX = auto()
    CONJUGATE = auto()  # PyTorch's lazy conjugate: the imaginary parts are held negated

    @staticmethod
    def of(tensor: torch.Tensor) -> "Form":
        return Form.REAL if not tensor.dtype.is_complex else Form.CONJUGATE if tensor.is_conj() else Form.COMPLEX

    def read(self, memory: Value) -> "Value | Complex":
        return memory if self is Form.REAL else Complex(memory, self)

    def viewed(self, memory: torch.Tensor) -> torch.Tensor:
        """The inverse of `real_view`."""
        if self is Form.REAL:
            return memory
        return torch.view_as_complex(memory).conj() if self is Form.CONJUGATE else torch.view_as_complex(memory)


def real_view(tensor: torch.Tensor) -> torch.Tensor:
    """The real tensor that holds its values, in the same memory."""
    if not tensor.dtype.is_complex:
        return tensor
    return torch.view_as_real(tensor.conj() if tensor.is_conj() else tensor)


def complex_dtype(part: DType) -> torch.dtype:
    if part not in _OF_PARTS:
        raise Unsupported(f"complex numbers cannot have parts of {part}. Use float32 or float64, as by x.float().")
    return _OF_PARTS[part]


@dataclass(frozen=True, eq=False)
class Complex:
    memory: Value
    form: Form = Form.COMPLEX

    @staticmethod
    def of(real: Value, imag: Value) -> "Complex":
        """The parts have one shape and one dtype."""
        complex_dtype(real.dtype)

        def element(i: Shape) -> Expr:
            return select(NotNegative.build(i[-1] - 1), imag.at(i[:-1]), real.at(i[:-1]))

        return Complex(real.new((*real.shape, PARTS), element))

    @property
    def context(self) -> TraceContext:
        return self.memory.context

    @property
    def shape(self) -> Shape:
        return self.memory.shape[:-1]

    @property
    def ndim(self) -> int:
        return self.memory.ndim - 1

    @property
    def numel(self) -> Index:
        return self.real.numel

    @cached_property
    def real(self) -> Value:
        return self._part(0)

    @cached_property
    def imag(self) -> Value:
        return self._part(1).map(neg) if self.form is Form.CONJUGATE else self._part(1)

    def map(self, function: Callable[[Value], Value]) -> "Complex":
        """A function that is linear over the reals, applied to both parts."""
        return Complex(Complex.of(function(self._part(0)), function(self._part(1))).memory, self.form)

    def conjugate(self) -> "Complex":
        return Complex(self.memory, Form.COMPLEX if self.form is Form.CONJUGATE else Form.CONJUGATE)

    def held_as(self, form: Form) -> Value:
        """The memory from which that form reads these values."""
        return self.memory if form is self.form else Complex.of(self._part(0), self._part(1).map(neg)).memory

    def _part(self, position: int) -> Value:
        """It looks through views to what was interleaved, so a chain of operators never reads the interleaved form."""
        place = index(position)

        def is_interleaved(access: Any) -> bool:
            if not (isinstance(access, Load) and access.mask is TRUE and isinstance(access.source, Define)):
                return False
            source = access.source
            return (
                not source.is_reduction
                and access.indices[-1:] == (place,)
                and self.context.canonical(source.shape[-1]) is PARTS
            )

        def element(i: Shape) -> Expr:
            access: Any = self.memory.at((*i, place))
            while is_interleaved(access):
                access = open_load(access)
            return access

        return Value(self.context, define(self.memory.definition.shape[:-1], element), self.memory.dtype)


def form_of(value: Value | Complex) -> Form:
    return value.form if isinstance(value, Complex) else Form.REAL


def memory_of(value: Value | Complex) -> Value:
    return value.memory if isinstance(value, Complex) else value


def held_as(value: Value | Complex, form: Form) -> Value:
    """The memory from which `form` reads the value. A real one gains imaginary parts of zero."""
    if form is Form.REAL:
        if isinstance(value, Complex):
            raise RuntimeError(f"a {complex_dtype(value.memory.dtype)} value can't be cast to a real tensor's type")
        return value
    return (value if isinstance(value, Complex) else as_complex(value)).held_as(form)


def as_complex(x: Value) -> Complex:
    dtype = x.dtype.compute if x.dtype.is_float else x.context.default_dtype
    return Complex.of(x.map(lambda a: cast(a, dtype), dtype), x.map(lambda a: const(0, dtype), dtype))
