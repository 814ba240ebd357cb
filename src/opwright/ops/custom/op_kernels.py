"""Running an op through the kernels that `register_kernel` gave it, with its body as the contract."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from inspect import Signature
from typing import Any

import torch

from opwright.errors import OpwrightError
from opwright.ops.calls.autograd import Gradients, apply, derived_gradients
from opwright.ops.calls.instance import Flags, Instance, Tensors
from opwright.ops.calls.traces import ResolvedCall
from opwright.ops.custom.autograd import invoke
from opwright.ops.custom.invocation import Invocation, Layouts
from opwright.ops.kernel_pair import KernelPair, unshared
from opwright.torch_internals import is_transforming, private
from opwright.trace.tracer import Settings, Trace
from opwright.trace.trees import tensors_of
from opwright.trace.value import to_torch

_DEVICE_TYPES = ("cpu", "ocl", "cuda")


@dataclass(eq=False)
class OpKernels:
    """An op's hand-written kernels by device type. The op shares this with its copies for each object."""

    pairs: dict[str, KernelPair] = field(default_factory=dict)
    changes: int = 0

    def register(self, name: str, signature: Signature, device_type: Any, forward: Any, backward: Any) -> None:
        if str(device_type) not in _DEVICE_TYPES:
            raise ValueError(f"there is no device type {device_type!r}. Give one of {', '.join(_DEVICE_TYPES)}.")
        pair = KernelPair(name, signature, forward, backward)
        if problem := pair.misfit(None):
            raise TypeError(f"cannot register a kernel for {name}{pair.signature}: {problem}.")
        self.pairs[str(device_type)] = pair
        self.changes += 1


def runner(pair: KernelPair, call: ResolvedCall) -> Callable[..., Tensors]:
    """Takes the floats and the inputs of any call that has these shapes."""
    instance, trace, settings, structure = call.instance, call.trace, call.settings, call.structure
    seed = next((slot for slot, tensor in enumerate(call.inputs) if tensor is None), None)
    known = _layouts_at(trace, instance.values) if all(type(n) is int for n in instance.values.values()) else None

    def run(floats: tuple[float, ...], *inputs: torch.Tensor) -> Tensors:
        # Transforms need derivatives that only the body has, and an exported graph must run without Python functions.
        if pair.is_running or is_transforming() or torch.compiler.is_exporting():
            return apply(instance, floats, inputs)
        layouts = partial(_layouts, trace, floats, seed) if known is None else lambda tensors: known
        accept = partial(_accepted, pair.name, settings, layouts)
        derive = partial(_derived, pair.name, instance, floats, seed)
        invocation = Invocation(pair, structure, floats, settings.device, layouts, accept, derive)
        return invoke(invocation, list(map(private("unwrap_if_dead"), inputs)))

    return run


def _layouts(trace: Trace, floats: Sequence[float], seed: int | None, tensors: Tensors) -> Layouts:
    values = trace.sizes_for([None if slot == seed else tensor for slot, tensor in enumerate(tensors)], floats)
    assert values is not None, "a graph's guards hold the trace's own"
    return _layouts_at(trace, values)


def _layouts_at(trace: Trace, values: Any) -> Layouts:
    return [(tuple(n.evaluate(values) for n in out.shape), to_torch(out.dtype)) for out in trace.program.outputs]


def _accepted(name: str, settings: Settings, layouts: Any, result: Any, tensors: Tensors) -> Tensors:
    outputs, expected = [result] if isinstance(result, torch.Tensor) else tensors_of(result), layouts(tensors)
    if settings.autocast and len(outputs) == len(expected):
        outputs = [output.to(dtype) for output, (_, dtype) in zip(outputs, expected, strict=True)]
    if [(t.shape, t.dtype) for t in outputs] != expected or any(t.device != settings.device for t in outputs):
        given = ", ".join(f"{t.dtype}{list(t.shape)} on {t.device}" for t in outputs) or repr(result)
        wanted = ", ".join(f"{dtype}{list(shape)} on {settings.device}" for shape, dtype in expected)
        raise RuntimeError(
            f"the kernel registered for {name} returned {given}, and must return {wanted} as the body does."
        )
    return unshared(outputs, tensors)


def _derived(
    name: str,
    instance: Instance,
    floats: Sequence[float],
    seed: int | None,
    tensors: Tensors,
    wanted: Flags,
    cotangents: Tensors,
) -> Gradients:
    if seed is not None and seed in instance.training(wanted).kept:
        raise OpwrightError(
            f"the derived gradient of {name} needs random numbers that its hand-written forward drew. "
            "Give register_kernel a backward, and pass them to it with Saved."
        )
    return derived_gradients(instance, wanted, floats, tensors, cotangents)
