"""The way from an op's arguments to its results: bind, find the trace, find the executable, launch."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from opwright.compiler.lock import releasing_on_error
from opwright.errors import OpwrightError
from opwright.ops import eager
from opwright.ops.calls.arguments import Arguments, exact_key
from opwright.ops.calls.autograd import apply
from opwright.ops.calls.complex_tensors import real_views, through_real_views
from opwright.ops.calls.instance import Instance
from opwright.ops.calls.traces import ResolvedCall, Traces, forget_stale_objects
from opwright.ops.calls.updates import updater
from opwright.ops.calls.warm import MISS, WarmCall, warm_call
from opwright.ops.custom.op_kernels import OpKernels, runner
from opwright.ops.tensor_kinds import NoBackEnd, is_ordinary, result_class
from opwright.runtime.bounded_cache import BoundedCache
from opwright.torch_internals import hide_from_dynamo
from opwright.trace.body import Body
from opwright.trace.tracer import ACTIVE
from opwright.trace.trees import has_objects, leaves_of, unflatten

_RECENT = 4
_MOST_WARM_CALLS = 512


class Caller:
    """It owns an op's caches. A call that repeats one of the `recent` goes straight to its launcher."""

    def __init__(self, name: str, body: Body, kernels: OpKernels) -> None:
        self.name = name
        self.body = body
        self.kernels = kernels
        self._warned: set[str] = set()
        self.forget()

    def forget(self) -> None:
        self.traces = Traces(self.body, self.name)
        self.recent: tuple[WarmCall, ...] = ()
        self._warm: BoundedCache[Any, WarmCall] = BoundedCache(_MOST_WARM_CALLS)

    def call(self, op: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """`op` is what an argument's own `__torch_function__` is shown."""
        if ACTIVE.tracer is not None:
            return ACTIVE.tracer.inline(self.body, args, kwargs)
        for leaf in leaves_of((args, kwargs)):
            if not isinstance(leaf, torch.Tensor) and hasattr(type(leaf), "__torch_function__"):  # as a graph's tensor
                return leaf.__torch_function__(op, (type(leaf),), args, kwargs)
        if eager.is_requested():
            return eager.run_eagerly(self.body, args, kwargs)
        key = exact_key(args, kwargs)
        if (warm := self._warm.get(key)) is not None and (result := warm(args, kwargs)) is not MISS:
            self.recent = (warm, *self.recent[: _RECENT - 1])
            return result
        records_gradients = torch.is_grad_enabled()
        try:
            return releasing_on_error(lambda: self._cold_call(key, args, kwargs))
        except BaseException:  # Ctrl-C may have come inside the `__exit__` of a `no_grad`
            torch.set_grad_enabled(records_gradients)
            raise

    def resolve(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> ResolvedCall:
        return self.traces.resolve(Arguments.of(self.body, args, kwargs))

    def hand_written(self, call: ResolvedCall) -> Callable[..., Any] | None:
        pair = self.kernels.pairs.get(call.settings.device.type)
        if pair and call.trace.updates:
            raise OpwrightError(
                f"{self.name} updates its arguments, which a registered kernel cannot do. Return the new values."
            )
        if pair and call.trace.forms is not None:
            raise OpwrightError(
                f"{self.name} takes or gives complex tensors, which a registered kernel cannot. Use their real views."
            )
        return runner(pair, call) if pair else None

    def without_back_end(self, reason: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if reason not in self._warned:
            self._warned.add(reason)
            warnings.warn(f"{reason}, so {self.name} runs in PyTorch, unfused.", stacklevel=7)
        return eager.run_eagerly(self.body, args, kwargs)

    def _cold_call(self, key: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            call = self.resolve(args, kwargs)
        except NoBackEnd as reason:
            return self.without_back_end(str(reason), args, kwargs)
        inputs, floats, run = call.seeded_inputs(), tuple(map(float, call.floats)), self.hand_written(call)
        if call.trace.updates:
            run = updater(call.trace.updates, call.instance, real_views(inputs))
        first = run or partial(_applied, call.instance)
        first = first if call.trace.forms is None else through_real_views(first, call.trace.forms)
        outputs = () if run else first(floats, *inputs)
        if key is not None and _can_stay_warm(call):
            warm = self._warm.remember(key, warm_call(self.body, args, kwargs, call, inputs, run))
            self.recent = (warm, *self.recent[: _RECENT - 1])
            if has_objects(key[0]):
                forget_stale_objects(self._warm, lambda key: key[0])
        if run:  # only now, since an update may make an input require a gradient, which the warm call must not expect
            outputs = first(floats, *inputs)
        if kind := result_class(inputs):
            outputs = [output if type(output) is kind else output.as_subclass(kind) for output in outputs]
        return unflatten(call.trace.result, iter(outputs), iter(()))


def _applied(instance: Instance, floats: Sequence[float], *tensors: torch.Tensor) -> Sequence[torch.Tensor]:
    return apply(instance, floats, tensors)


def _can_stay_warm(call: ResolvedCall) -> bool:
    tensors = [tensor for tensor in call.inputs if tensor is not None]
    return bool(tensors) and all(map(is_ordinary, tensors)) and call.is_reusable


hide_from_dynamo(Caller.call.__code__)
