"""The `@op` decorator."""

import copy
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, ParamSpec, TypeVar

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

    def __init__(self, function: Callable[P, R]) -> None:
        if not callable(function):
            raise TypeError(f"op() takes a function, but got {type(function).__name__}. Use it as a decorator: @op.")
        functools.update_wrapper(self, function, updated=())
        self.__name__: str = getattr(function, "__name__", type(function).__name__)
        self._body = Body(function)
        self._caller = Caller(self.__name__, self._body, OpKernels())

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
        """The kernels of forward and backward for these arguments, their schedules, and what is saved between them."""
        from opwright.ops.explain import explain

        return explain(self.__name__, self._resolve(args, kwargs))

    def source(self, /, *args: Any, target: str = "cpu", **kwargs: Any) -> str:
        """The code generated for these arguments."""
        from opwright.ops.explain import source

        return source(self._resolve(args, kwargs), target)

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
        return op, (self.reference,), self.__getstate__()

    def __getstate__(self) -> dict[str, Any]:
        kernels = {
            device_type: (pair.forward, pair.backward) for device_type, pair in self._caller.kernels.pairs.items()
        }
        return {"backward": self._body.backward, "kernels": kernels}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        self._body.backward = state["backward"]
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


def op(function: Callable[P, R]) -> Op[P, R]:
    """Compile a function written in PyTorch to fused kernels, with its gradient derived."""
    if is_dynamo_compiling():  # a new op cannot be part of the graph that makes it
        return torch.compiler.disable(op)(function)
    return function if isinstance(function, Op) else Op(function)
