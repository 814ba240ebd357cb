"""Views. Each is a view of the tensor's memory, so that a write passes through it as through a real one."""

from typing import Any

import torch

from opwright.ir.definitions import Cotangent, Load
from opwright.ir.index import Index, Shape
from opwright.ir.inlining import open_load
from opwright.ir.primitives import neg
from opwright.trace.complex import PARTS, Complex, Form, complex_dtype
from opwright.trace.context import Unsupported
from opwright.trace.lowerings.complex_numbers.linear import partwise
from opwright.trace.lowerings.complex_numbers.table import extends, is_complex, lowers
from opwright.trace.lowerings.indexing.subscripts import is_basic
from opwright.trace.lowerings.shapes.slices import select
from opwright.trace.table import Aliasing, Autocast, Lowering
from opwright.trace.trees import leaves_of, tree_map
from opwright.trace.value import Value

VIEW = {"aliasing": Aliasing.VIEW}


@extends(
    "view view_as unflatten permute transpose swapaxes swapdims t T mT movedim moveaxis unsqueeze squeeze expand "
    "broadcast_to expand_as slice narrow select unbind split split_with_sizes unsafe_split chunk unsafe_chunk "
    "tensor_split hsplit vsplit dsplit unfold diagonal linalg_diagonal alias"
)
def view(real: Lowering, x: Complex | Value, *args: Any, **kwargs: Any) -> Any:
    """The real view is taken of a placeholder, which shows what it does to indices."""
    if any(isinstance(item, torch.dtype) for item in leaves_of((args, kwargs))):
        raise Unsupported("a complex tensor has no view as another dtype here. Use torch.view_as_real and its inverse.")
    args, kwargs = tree_map(lambda item: item.real if isinstance(item, Complex) else item, (args, kwargs))
    if not isinstance(x, Complex):
        return real.function(x, *args, **kwargs)
    marker = Cotangent(0, x.shape, x.memory.dtype)

    def of_memory(seen: Value) -> Complex:
        def place(i: Shape) -> list[Index]:
            access: Any = seen.definition.at(i[:-1])
            while isinstance(access, Load) and access.source is not marker:
                access = open_load(access)
            return [*access.indices, i[-1]]

        return Complex(x.memory.view((*seen.shape, PARTS), place), x.form)

    return tree_map(of_memory, real.function(Value(x.context, marker, marker.dtype), *args, **kwargs))


extends("H mH adjoint")(lambda real, x: view(real, x).conjugate())
extends("__getitem__")(
    lambda real, x, key: (view if is_basic(key) and not any(map(is_complex, leaves_of(key))) else partwise)(
        real, x, key
    )
)
lowers("conj", **VIEW)(lambda x: x.conjugate())
lowers("real", **VIEW)(lambda x: select(x.memory, -1, 0))
lowers("positive resolve_neg", aliasing=Aliasing.SELF)(lambda x: x)


@lowers("resolve_conj", aliasing=Aliasing.SELF)
def resolve_conj(x: Complex) -> Complex:
    return x if x.form is Form.COMPLEX else Complex(x.held_as(Form.COMPLEX))


@lowers("imag", **VIEW)
def imag(x: Complex | Value) -> Value:
    if not isinstance(x, Complex):
        raise RuntimeError("imag is not implemented for tensors with non-complex dtypes.")
    held = select(x.memory, -1, 1)
    return held.map(neg) if x.form is Form.CONJUGATE else held


@lowers("view_as_real", **VIEW)
def view_as_real(x: Complex | Value) -> Value:
    if not isinstance(x, Complex):
        raise RuntimeError("view_as_real is only supported for complex tensors")
    return x.held_as(Form.COMPLEX)


@lowers("view_as_complex", autocast=Autocast.FLOAT32, **VIEW)
def view_as_complex(x: Value) -> Complex:
    """It takes any strides, where PyTorch needs the two parts to be neighbours."""
    if not isinstance(x, Value) or not x.dtype.is_float:
        raise RuntimeError("view_as_complex is only supported for real floating-point tensors")
    if not x.ndim or not x.context.same(x.shape[-1], PARTS):
        raise RuntimeError("Tensor must have a last dimension of size 2")
    complex_dtype(x.dtype)
    return Complex(x.view(x.shape, lambda i: i))
