"""A tensor's operators and methods. Each is an op, and ops are defined in terms of tensors, so it is found by name."""

from collections.abc import Callable, Sequence
from typing import Any

# Filled by `opwright.graph.ops`.
METHODS: dict[str, Callable[..., Any]] = {}


def _op(name: str) -> Callable[..., Any]:
    return lambda *args, **kwargs: METHODS[name](*args, **kwargs)


def _swapped(name: str) -> Callable[..., Any]:
    return lambda a, b: METHODS[name](b, a)


def _in_place(name: str) -> Callable[..., Any]:
    return lambda a, b: METHODS["assign"](a, METHODS[name](a, b))


class Operators:
    __array_ufunc__ = None  # so that `array + tensor` comes here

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

    @classmethod
    def __torch_function__(cls, function: Any, kinds: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        return METHODS["torch_function"](function, args, kwargs or {})
