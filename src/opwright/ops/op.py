"""The `@op` decorator."""

import copy
import functools
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, ParamSpec, TypeVar

import torch
from torch.compiler import is_dynamo_compiling

from opwright.compiler.lock import releasing_on_error
from opwright.ops import eager
from opwright.ops.autograd import apply
from opwright.ops.instance import Instance
from opwright.ops.method import BoundOp
from opwright.ops.op_kernels import OpKernels, runner
from opwright.ops.tensor_kinds import NoBackEnd, device_of, draw_seed, is_ordinary, result_class
from opwright.ops.traces import MOST_OBJECTS, Arguments, Snapshot, Traces
from opwright.ops.warm import MISS, WarmCall, warm_call
from opwright.torch_internals import hide_from_dynamo, in_dual_level, private
from opwright.trace.body import Body
from opwright.trace.tracer import ACTIVE, Settings, Trace
from opwright.trace.trees import Structure, flatten, has_objects, leaves_of, unflatten

P = ParamSpec("P")
R = TypeVar("R")
B = TypeVar("B", bound=Callable[..., Any])

_RECENT = 4
_MOST_WARM_CALLS = 512


@dataclass(frozen=True)
class Call:
    """Everything that a call comes to, short of running it. A random seed is None among the inputs."""

    structure: Structure
    snapshot: Snapshot
    settings: Settings
    trace: Trace
    instance: Instance
    floats: tuple[float, ...]
    inputs: list[Any]
    is_reusable: bool

    def seeded_inputs(self) -> list[torch.Tensor]:
        return [draw_seed(self.settings.device) if tensor is None else tensor for tensor in self.inputs]


class Op(Generic[P, R]):
    """A function of tensors that is compiled to fused kernels, forward and backward. `op` makes one."""

    def __init__(self, function: Callable[P, R]) -> None:
        if not callable(function):
            raise TypeError(f"op() takes a function, but got {type(function).__name__}. Use it as a decorator: @op.")
        functools.update_wrapper(self, function, updated=())
        self.__name__: str = getattr(function, "__name__", type(function).__name__)
        self._body = Body(function)
        self._kernels = OpKernels()
        self._warned: set[str] = set()
        self._forget()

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
        self._forget()
        return backward

    def register_kernel(
        self, device_type: str, forward: Callable[..., Any], backward: Callable[..., Any] | None = None
    ) -> None:
        """Call `forward` in place of the compiled body on `"ocl"`, `"cpu"` or `"cuda"`. It is not compiled.

        `backward` takes what one given to `register_backward` does. Without it, the body's gradient is used.
        """
        self._kernels.register(self.__name__, self._body.signature, device_type, forward, backward)
        self._forget()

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

            return call_in_graph(self, args, kwargs)
        for warm in self._recent:
            result = warm(args, kwargs)
            if result is not MISS:
                return result
        return self._call(args, kwargs)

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
        kernels = {device_type: (pair.forward, pair.backward) for device_type, pair in self._kernels.pairs.items()}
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
        twin._body, twin._kernels = self._body, self._kernels
        twin._forget()
        return twin

    def _forget(self) -> None:
        self._traces = Traces(self._body, self.__name__)
        self._warm: dict[Any, WarmCall] = {}
        self._recent: tuple[WarmCall, ...] = ()

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if ACTIVE.tracer is not None:
            return ACTIVE.tracer.inline(self._body, args, kwargs)
        for leaf in leaves_of((args, kwargs)):
            if not isinstance(leaf, torch.Tensor) and hasattr(type(leaf), "__torch_function__"):  # as a graph's tensor
                return leaf.__torch_function__(self, (type(leaf),), args, kwargs)
        if eager.is_requested():
            return eager.run_eagerly(self._body, args, kwargs)
        key = _exact_key(args, kwargs)
        if (warm := self._warm.get(key)) is not None and (result := warm(args, kwargs)) is not MISS:
            self._recent = (warm, *self._recent[: _RECENT - 1])
            return result
        records_gradients = torch.is_grad_enabled()
        try:
            return releasing_on_error(lambda: self._cold_call(key, args, kwargs))
        except BaseException:  # Ctrl-C may have come inside the `__exit__` of a `no_grad`
            torch.set_grad_enabled(records_gradients)
            raise

    def _cold_call(self, key: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            call = self._resolve(args, kwargs)
        except NoBackEnd as reason:
            return self._without_back_end(str(reason), args, kwargs)
        inputs, floats, run = call.seeded_inputs(), tuple(map(float, call.floats)), self._hand_written(call)
        outputs = run(floats, *inputs) if run else apply(call.instance, floats, inputs)
        if key is not None and _can_stay_warm(call):
            if len(self._warm) >= _MOST_WARM_CALLS:
                self._warm.clear()
            if has_objects(key[0]):
                structures = list(dict.fromkeys(old[0] for old in list(self._warm) if has_objects(old[0])))
                stale = structures[:-MOST_OBJECTS]
                self._warm = {old: warm for old, warm in list(self._warm.items()) if old[0] not in stale}
            state = call.snapshot.state
            warm = warm_call(self._body, args, kwargs, state, call.trace, call.instance, inputs, call.settings, run)
            self._warm[key], self._recent = warm, (warm, *self._recent[: _RECENT - 1])
        if kind := result_class(inputs):
            outputs = [output.as_subclass(kind) for output in outputs]
        return unflatten(call.trace.result, iter(outputs), iter(()))

    def _resolve(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], state: tuple[Snapshot, Sequence[Any]] | None = None
    ) -> Call:
        arguments = Arguments.of(self._body, args, kwargs)
        snapshot, captured = state or self._traces.snapshot(arguments.structure)
        device = device_of(arguments.tensors or captured[:1])
        settings = Settings(device, torch.get_default_dtype(), _autocast(device))
        found = self._traces.find(arguments, snapshot, captured, settings)
        device_of([tensor for tensor in found.inputs if tensor is not None])
        structure, floats = arguments.structure, arguments.floats
        return Call(structure, snapshot, settings, found.trace, found.instance, floats, found.inputs, found.is_reusable)

    def _hand_written(self, call: Call) -> Callable[..., Any] | None:
        pair = self._kernels.pairs.get(call.settings.device.type)
        return runner(pair, call) if pair else None

    def _without_back_end(self, reason: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if reason not in self._warned:
            self._warned.add(reason)
            warnings.warn(f"{reason}, so {self.__name__} runs in PyTorch, unfused.", stacklevel=7)
        return eager.run_eagerly(self._body, args, kwargs)


def op(function: Callable[P, R]) -> Op[P, R]:
    """Compile a function written in PyTorch to fused kernels, with its gradient derived."""
    if is_dynamo_compiling():  # a new op cannot be part of the graph that makes it
        return torch.compiler.disable(op)(function)
    return function if isinstance(function, Op) else Op(function)


def _exact_key(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """None unless the call is on plain tensors, with no mode or transform around it."""
    tensors: list[torch.Tensor] = []
    if private("function_mode_enabled")() or private("dispatch_modes")() or private("transforms_active")():
        return None
    structure = flatten((args, kwargs), tensors, [])
    if in_dual_level() or torch.jit.is_tracing() or not all(map(is_ordinary, tensors)):
        return None
    layouts = [(type(t), t.dtype, t.device, t.shape, t.stride(), t.requires_grad, t.is_inference()) for t in tensors]
    return (
        structure,
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        *(_autocast(device) for device in {t.device for t in tensors}),
        *layouts,
    )


def _autocast(device: torch.device) -> torch.dtype | None:
    is_on = device.type != "meta" and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_on else None


def _can_stay_warm(call: Call) -> bool:
    tensors = [tensor for tensor in call.inputs if tensor is not None]
    return bool(tensors) and all(map(is_ordinary, tensors)) and call.is_reusable


hide_from_dynamo(Op._call.__code__)
