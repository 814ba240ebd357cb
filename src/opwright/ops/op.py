"""The `@op` decorator."""

import copy
import functools
import numbers
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, ParamSpec, TypeVar, overload

import torch
from torch.compiler import is_dynamo_compiling

from opwright.ops.caller import Caller
from opwright.ops.calls.traces import ResolvedCall
from opwright.ops.calls.warm import MISS
from opwright.ops.custom.op_kernels import OpKernels
from opwright.ops.method import BoundOp
from opwright.trace.body import Body

P = ParamSpec("P")
R = TypeVar("R")
B = TypeVar("B", bound=Callable[..., Any])


class Op(Generic[P, R]):
    """A function of tensors that is compiled to fused kernels, forward and backward. `op` makes one."""

    def __init__(self, function: Callable[P, R], memory_limit: int | None = None) -> None:
        if not callable(function):
            raise TypeError(f"op() takes a function, but got {type(function).__name__}. Use it as a decorator: @op.")
        functools.update_wrapper(self, function, updated=())
        self.__name__: str = getattr(function, "__name__", type(function).__name__)
        self._body = Body(function, _checked_limit(memory_limit))
        self._caller = Caller(self.__name__, self._body, OpKernels())
        self._copied_from: Op[P, R] | None = None  # its function may be importable only as that op

    @property
    def reference(self) -> Callable[P, R]:
        """The plain function."""
        return self._body.function

    def register_backward(self, backward: B) -> B:
        """Use `backward(*output_grads, *args, **kwargs)` in place of the derived gradient. It is compiled too.

        It returns one gradient, or None, for each tensor argument.
        """
        if not callable(backward):
            raise TypeError(f"register_backward() takes a function, but got {type(backward).__name__}.")
        self._body.backward = backward
        self._caller.forget()
        return backward

    def register_kernel(
        self, device_type: str, forward: Callable[..., Any], backward: Callable[..., Any] | None = None
    ) -> None:
        """Call `forward` in place of the compiled body on `"ocl"`, `"cpu"` or `"cuda"`. It is not compiled.

        `backward` takes what one given to `register_backward` does. Without it, the body's gradient is used.
        """
        self._caller.kernels.register(self.__name__, self._body.signature, device_type, forward, backward)
        self._caller.forget()

    def explain(self, /, *args: Any, **kwargs: Any) -> str:
        """The kernels of forward and backward for these arguments: their work, memory and schedules. It runs none."""
        from opwright.ops.explain import explain

        return explain(self.__name__, self._body, self._resolve(args, kwargs))

    def profile(self, /, *args: Any, **kwargs: Any) -> str:
        """Each kernel's time for these arguments, beside its estimate and the machine's limit. No `.grad` changes."""
        from opwright.ops.profile import profile

        return profile(self.__name__, self._body, self._resolve(args, kwargs))

    def source(self, /, *args: Any, target: str = "cpu", **kwargs: Any) -> str:
        """The code generated for these arguments."""
        from opwright.ops.explain import source

        return source(self._body, self._resolve(args, kwargs), target)

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        if is_dynamo_compiling():
            from opwright.ops.under_compile import call_in_graph

            return call_in_graph(self, self._caller, args, kwargs)
        for warm in self._caller.recent:
            result = warm(args, kwargs)
            if result is not MISS:
                return result
        return self._caller.call(self, args, kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None or isinstance(self.reference, staticmethod):
            return self
        return functools.partial(self, instance) if is_dynamo_compiling() else BoundOp(self, instance)

    def __repr__(self) -> str:
        return f"<op {self.__name__}>"

    def __reduce__(self) -> Any:
        """By name if the op can be imported, as a function is, and otherwise by its function."""
        name = getattr(self, "__qualname__", "")
        if (
            functools.reduce(lambda o, part: getattr(o, part, None), name.split("."), sys.modules.get(self.__module__))
            is self
        ):
            return name
        if self._copied_from is not None:
            return _copy, (self._copied_from,), self.__getstate__()
        return op, (self.reference,), self.__getstate__()

    def __getstate__(self) -> dict[str, Any]:
        kernels = {
            device_type: (pair.forward, pair.backward) for device_type, pair in self._caller.kernels.pairs.items()
        }
        return {"backward": self._body.backward, "kernels": kernels, "memory_limit": self._body.memory_limit}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        self._body.backward = state["backward"]
        self._body.memory_limit = state.get("memory_limit")
        for device_type, functions in state.get("kernels", {}).items():
            self.register_kernel(device_type, *functions)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Op[P, R]":
        """An op on a method or a module follows its copy. One on a plain function is shared, as the function is."""
        function = copy.deepcopy(self.reference, memo)
        if function is self.reference:
            return self
        copied = memo.setdefault(id(self), Op(function))
        copied.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return copied

    def _with_empty_caches(self) -> "Op[P, R]":
        twin = Op(self.reference)
        twin._body, twin._caller = self._body, Caller(self.__name__, self._body, self._caller.kernels)
        return twin

    def _resolve(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> ResolvedCall:
        return self._caller.resolve(args, kwargs)


@overload
def op(function: Callable[P, R], *, memory_limit: int | None = None) -> Op[P, R]: ...
@overload
def op(*, memory_limit: int | None = None) -> Callable[[Callable[P, R]], Op[P, R]]: ...
def op(function: Any = ..., *, memory_limit: int | None = None) -> Any:
    """Compile a function written in PyTorch to fused kernels, with its gradient derived.

    `memory_limit` bounds, in bytes, the temporaries and saved results of a call. Give it as `@op(memory_limit=...)`, or
    with the function. Given an op and a new limit, this returns a copy of it with that limit.
    """
    if is_dynamo_compiling():  # a new op cannot be part of the graph that makes it
        return torch.compiler.disable(op)(function, memory_limit=memory_limit)
    limit = _checked_limit(memory_limit)
    if function is ...:
        return functools.partial(op, memory_limit=limit)
    if not isinstance(function, Op):
        return Op(function, limit)
    if limit in (None, function._body.memory_limit):
        return function
    limited: Op[..., Any] = _copy(function)
    limited.__setstate__({**function.__getstate__(), "memory_limit": limit})
    return limited


def _copy(original: Op[P, R]) -> Op[P, R]:
    """Pickles name this."""
    copied = Op(original.reference)
    copied._copied_from = original
    return copied


def _checked_limit(limit: Any) -> int | None:
    if limit is None:
        return None
    if isinstance(limit, bool) or not isinstance(limit, numbers.Integral):
        raise TypeError(f"memory_limit is a whole number of bytes, such as 64 * 2**20, but got {limit!r}.")
    if limit < 0:
        raise ValueError(f"memory_limit is a number of bytes, so it cannot be {limit}. Give None for no limit.")
    return int(limit)
