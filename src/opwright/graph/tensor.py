"""The tensors of a graph. Each has a fixed shape and dtype, and no values until a session runs."""

import importlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from opwright.graph import dtypes
from opwright.graph.errors import mistake
from opwright.graph.graphs import Graph, get_current_graph


class TensorSpec(NamedTuple):
    """A shape and a dtype. It can stand for a tensor where a graph is created."""

    shape: tuple[int, ...]
    dtype: dtypes.dtype

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


def spec_of(shape: Any, dtype: Any) -> TensorSpec:
    extents = (shape,) if isinstance(shape, int | np.integer) else tuple(shape)
    if not all(isinstance(extent, int | np.integer) and extent >= 0 for extent in extents):
        raise mistake(f"{shape!r} is not a shape. Give each dimension a fixed size, as in (32, 784).")
    return TensorSpec(tuple(map(int, extents)), dtypes.dtype.as_dtype(dtype))


@dataclass(frozen=True)
class View:
    """How an alias is read from its base, and what the base becomes when the alias is given a value."""

    base: "Tensor"
    read: Callable[[Any], Any]
    write: Callable[[Any, Any], Any]


def _op(name: str) -> Callable[..., Any]:
    """A method that calls the op, which is defined in terms of this class."""
    return lambda *args, **kwargs: getattr(importlib.import_module("opwright.graph.ops"), name)(*args, **kwargs)


def _swapped(name: str) -> Callable[..., Any]:
    return lambda a, b: _op(name)(b, a)


def _in_place(name: str) -> Callable[..., Any]:
    return lambda a, b: importlib.import_module("opwright.graph.recording").assign(a, _op(name)(a, b))


class Tensor:
    """`==` is identity, so that tensors can be keys. `ops.equal` compares values."""

    __array_ufunc__ = None  # so that `array + tensor` comes here

    def __init__(self, graph: Graph, spec: TensorSpec, name: str) -> None:
        self.graph = graph
        self.spec = spec
        self.shape, self.dtype = spec
        self.name = graph.names.take("/".join([*graph.scopes, name]) if isinstance(name, str) else name)
        self.view: View | None = None
        self.earlier: Callable[[], Tensor] | None = None  # given if it stands for an earlier value of another tensor

    @property
    def id(self) -> str:
        return self.name if self.graph is self.graph.main_graph else f"{self.graph.name}/{self.name}"

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def nelms(self) -> int:
        return math.prod(self.shape)

    ndim = rank
    T, T_ = property(_op("transpose")), property(_op("transpose_"))
    transpose, transpose_, reshape, reshape_ = map(_op, ("transpose", "transpose_", "reshape", "reshape_"))
    flatten, flatten_, detach, detach_ = map(_op, ("flatten", "flatten_", "detach", "detach_"))
    __add__, __radd__, __iadd__ = _op("add"), _swapped("add"), _in_place("add")
    __sub__, __rsub__, __isub__ = _op("sub"), _swapped("sub"), _in_place("sub")
    __mul__, __rmul__, __imul__ = _op("mul"), _swapped("mul"), _in_place("mul")
    __truediv__, __rtruediv__, __itruediv__ = _op("div"), _swapped("div"), _in_place("div")
    __matmul__, __rmatmul__ = _op("matmul"), _swapped("matmul")
    __pow__, __rpow__, __ipow__ = _op("pow"), _swapped("pow"), _in_place("pow")
    __mod__, __rmod__, __imod__ = _op("fmod"), _swapped("fmod"), _in_place("fmod")
    __and__, __rand__, __iand__ = _op("logical_and"), _swapped("logical_and"), _in_place("logical_and")
    __or__, __ror__, __ior__ = _op("logical_or"), _swapped("logical_or"), _in_place("logical_or")
    __gt__, __lt__ = _op("greater"), _swapped("greater")
    __ge__, __le__ = _op("greater_equal"), _swapped("greater_equal")
    __neg__, __abs__, __invert__ = _op("negate"), _op("abs"), _op("logical_not")
    __getitem__, copy_to_ipu = _op("subscript"), _op("ipu_copy")

    def __len__(self) -> int:
        if not self.shape:
            raise mistake(f"{self!r} has no dimensions, and so no length.")
        return self.shape[0]

    def __iter__(self) -> Iterator["Tensor"]:
        return (self[position] for position in range(len(self)))

    def __bool__(self) -> bool:
        if self.dtype == dtypes.bool:
            raise mistake("this branches on values that are not known until the run. Use ops.where or ops.conditional.")
        return True

    def __array__(self, *args: Any, **kwargs: Any) -> np.ndarray:
        raise mistake(f"{self!r} has no values until a session runs. Store it to a stream, or use get_tensor_data.")

    def __repr__(self) -> str:
        return f"<{type(self).__name__.lower()} {self.id}: {self.spec}>"

    @classmethod
    def __torch_function__(cls, function: Any, kinds: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        from opwright.graph.recording import record_call

        return record_call(function, args, kwargs or {})


class TensorByRef(Tensor):
    """As the annotation of a graph's parameter, it makes updates in place reach the caller's tensor."""


class Stored(Tensor):
    """It has memory of its own, which starts as `data`."""

    def __init__(self, graph: Graph, data: np.ndarray, name: str) -> None:
        super().__init__(graph, spec_of(data.shape, data.dtype), name)
        self.data = data
        self.is_from_initialiser = False


class Variable(Stored):
    """A tensor that keeps its value on the device between runs."""


class Constant(Stored):
    """A tensor that never changes."""


def variable(data: Any, dtype: Any = None, name: str | None = None, downcast: bool = True) -> Variable:
    """A variable of the main graph. Without a `dtype`, 64-bit data is narrowed to 32 bits unless `downcast` is off."""
    graph = get_current_graph()
    if graph is not graph.main_graph:
        raise mistake(
            f"variables belong to the main graph, but this is {graph.name}. "
            "Pass the variable in, or use a module's add_variable_input."
        )
    created = Variable(graph, dtypes.initial_data(data, dtype, downcast, "a variable"), name or "variable")
    graph.ir.variables.append(created)
    return created


def constant(data: Any, dtype: Any = None, name: str | None = None, downcast: bool = True) -> Constant:
    """A constant of the current graph. Its dtype is chosen as a variable's is."""
    return Constant(get_current_graph(), dtypes.initial_data(data, dtype, downcast, "a constant"), name or "constant")


def graph_input(shape: Sequence[int], dtype: Any, name: str | None = None, by_ref: bool = False) -> Tensor:
    """One more input of the current graph. With `by_ref`, updates in place reach the caller's tensor."""
    graph = get_current_graph()
    if graph is graph.main_graph:
        raise mistake("the main graph has no inputs. Use h2d_stream and ops.host_load, or create a graph.")
    if graph.is_called:
        raise mistake(f"{graph.name} has been called already. Add its inputs before the first call.")
    graph.inputs += (Tensor(graph, spec_of(shape, dtype), name or "input"),)
    if by_ref:
        graph.by_ref.add(graph.inputs[-1])
    return graph.inputs[-1]
