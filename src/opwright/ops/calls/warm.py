"""The path of a call that is exactly like an earlier one, as generated straight-line Python."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch

from opwright.compiler.script import Script
from opwright.ops.calls.autograd import train
from opwright.ops.calls.complex_tensors import real_views, through_real_views
from opwright.ops.calls.sharing import sharing_check
from opwright.ops.calls.traces import ResolvedCall
from opwright.ops.tensor_kinds import draw_seed
from opwright.torch_internals import exact_check, hide_from_dynamo, in_dual_level, private
from opwright.trace.body import Body
from opwright.trace.context import float_guards_hold
from opwright.trace.trees import TENSOR, VALUES, Identity, flatten, is_container, leaves_of, unflatten

MISS: Any = object()
WarmCall = Callable[[tuple[Any, ...], dict[str, Any]], Any]  # gives MISS for any other kind of call
_NOTHING = flatten(None, [], None)


class _Variable:
    def __init__(self, name: str, value: Any) -> None:
        self.name = name
        self.value = value


class _Source(Script):
    def require(self, condition: str) -> None:
        self.add(f"if not ({condition}): return {self.name(MISS)}")

    def match(self, name: str, value: Any) -> Any:
        """Require `name` to be like `value`, and return `value` with the names of its tensors and floats."""
        if isinstance(value, torch.Tensor):
            return _Variable(name, value)
        kind = f"type({name}) is {self.name(type(value))}"
        if is_container(value):
            is_dict = type(value) is dict
            keys = list(value) if is_dict else range(len(value))
            same = f"[*{name}] == {self.name(keys)}" if is_dict else f"len({name}) == {len(keys)}"
            self.require(f"{kind} and {same}")
            self.add(*(f"{name}_{n} = {name}[{self.name(key)}]" for n, key in enumerate(keys)))
            items = [self.match(f"{name}_{n}", value[key]) for n, key in enumerate(keys)]
            return dict(zip(keys, items, strict=True)) if is_dict else items
        if isinstance(value, float | np.floating):
            self.require(kind)
            return _Variable(name, float(value))
        if isinstance(value, complex | np.complexfloating):
            self.require(f"{kind} and repr({name}) == {self.name(repr(value))}")
        elif isinstance(value, (*VALUES, np.generic)):
            self.require(f"{kind} and {name} == {self.name(value)}")
        else:
            same = f"{self.name(Identity)}({name}) == {self.name(Identity(value))}"
            self.require(f"{name} is {self.name(value)} or {same}")
        return None


def warm_call(
    body: Body,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    call: ResolvedCall,
    inputs: Sequence[torch.Tensor],
    run: Callable[..., Any] | None = None,
) -> WarmCall:
    """`run` takes the place of the instance's kernels, and sees to autograd itself."""
    state, trace, instance, settings = call.snapshot.state, call.trace, call.instance, call.settings
    source = _Source("warm", "args", "kwargs")
    constant = source.name
    source.require(
        f"len(args) == {len(args)} and " + (f"[*kwargs] == {constant([*kwargs])}" if kwargs else "not kwargs")
    )
    source.add(f"[{', '.join(f'a{n}' for n in range(len(args)))}] = args")
    source.add(*(f"k{n} = kwargs[{constant(key)}]" for n, key in enumerate(kwargs)))
    named = [source.match(f"a{n}", value) for n, value in enumerate(args)]
    bound = body.bind(named, {key: source.match(f"k{n}", value) for n, (key, value) in enumerate(kwargs.items())})
    leaves = [
        leaf if isinstance(leaf, _Variable) else _Variable(constant(leaf), leaf)
        for leaf in leaves_of([bound.args, bound.kwargs])
    ]
    arguments = [leaf.name for leaf in leaves if isinstance(leaf.value, torch.Tensor)]
    floats = f"({''.join(f'{leaf.name}, ' for leaf in leaves if isinstance(leaf.value, float))})"

    if state.reads:
        source.require(f"(captured := {constant(state.current)}()) is not None")
    names = trace.inputs(arguments, [f"captured[{slot}]" for slot in range(len(state.tensor_reads))], "seed")
    checked = {name: tensor for name, tensor in zip(names, inputs, strict=True) if name != "seed"}
    source.require(f"{constant(exact_check(list(checked.values())))}({', '.join(checked)})")
    for slot, attribute in trace.absent:
        source.require(f"not {constant(hasattr)}({names[slot]}, {constant(attribute)})")
    source.require(f"not ({constant(private('function_mode_enabled'))}() or {constant(in_dual_level)}())")
    source.require(f"{constant(torch.get_default_dtype)}() is {constant(settings.default_dtype)}")
    if settings.autocast:
        dtype_now = f"{constant(torch.get_autocast_dtype)}({constant(settings.device.type)})"
        source.require(f"{dtype_now} is {constant(settings.autocast)}")
    if trace.float_guards:
        holds = lru_cache(maxsize=64)(lambda _, floats: float_guards_hold(trace.float_guards, instance.values, floats))
        source.require(f"{constant(holds)}(repr({floats}), {floats})")  # the text tells 0.0 from -0.0

    wanted = tuple(tensor.requires_grad for tensor in inputs)
    is_training = run is None and any(wanted) and any(instance.differentiable(wanted))
    if is_training:
        source.require(f"{constant(torch.is_grad_enabled)}() is {torch.is_grad_enabled()}")
    if trace.updates:
        source.require(f"{constant(torch.is_grad_enabled)}() is {torch.is_grad_enabled()}")
        source.require(f"{constant(torch.is_inference_mode_enabled)}() is {torch.is_inference_mode_enabled()}")
        written = [list(checked).index(names[slot]) for slot in trace.updates.slots]
        source.require(f"{constant(sharing_check(list(checked.values()), written))}({', '.join(checked)})")
    if "seed" in names:
        source.add(f"seed = {constant(draw_seed)}({constant(settings.device)})")
    if is_training and torch.is_grad_enabled():
        run = partial(train, instance.training(wanted))
    run = run or instance.launcher(real_views(inputs))
    run = run if trace.forms is None else through_real_views(run, trace.forms)
    launch = f"{constant(run)}({floats}, {', '.join(names)})"
    if trace.result == TENSOR:
        source.add(f"return {launch}[0]")
    elif trace.result == _NOTHING:
        source.add(launch)
    else:
        source.add(f"return {constant(unflatten)}({constant(trace.result)}, iter({launch}), None)")
    warm = source.function()
    hide_from_dynamo(warm.__code__)
    return warm
