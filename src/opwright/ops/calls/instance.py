"""A program with values for its sizes: the thing that runs, and that autograd differentiates."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import torch

from opwright.autodiff import transforms
from opwright.autodiff.reverse import depend_on
from opwright.backends.interface import Launcher
from opwright.compiler.launcher import launcher_for
from opwright.compiler.lock import COMPILING, rare_collections
from opwright.ir.definitions import Input, Program, program
from opwright.ir.index import Size, index
from opwright.ir.sizes import SizeValues, Specialisations
from opwright.ops.tensor_kinds import shared_device
from opwright.plan.layout import Orders, stride_class
from opwright.plan.residuals import Residuals, choose_residuals
from opwright.runtime.bounded_cache import BoundedCache
from opwright.torch_internals import exact_check, size_hint
from opwright.trace.updates import Updates
from opwright.trace.value import to_torch

Tensors = Sequence[torch.Tensor]
Flags = tuple[bool, ...]

_RECENT = 4
_MOST_LAYOUTS = 64

_backward_program = lru_cache(maxsize=2048)(transforms.backward_program)
_tangent_program = lru_cache(maxsize=256)(transforms.tangent_program)
_in_place_program = lru_cache(maxsize=256)(Updates.in_place)
_batched_program = lru_cache(maxsize=256)(transforms.batched_program)


@lru_cache(maxsize=2048)
def _residuals(program: Program, wanted: Flags) -> Specialisations[Residuals]:
    return Specialisations(lambda sizes: choose_residuals(program, wanted, sizes))


@lru_cache(maxsize=2048)
def _differentiable(program: Program, wanted: Flags) -> Flags:
    return tuple(depend_on(program.outputs, [tensor for tensor in program.inputs if wanted[tensor.slot]]))


@dataclass(frozen=True)
class Derivative:
    instance: "Instance"
    kept: tuple[int, ...]
    present: Flags

    def spread(self, results: Tensors) -> list[torch.Tensor | None]:
        remaining = iter(results)
        return [next(remaining) if is_present else None for is_present in self.present]


@dataclass(frozen=True)
class Training:
    """A forward pass that also returns what backward reads, for the gradients of the `wanted` inputs."""

    instance: "Instance"
    wanted: Flags
    differentiable: Flags  # for each of the op's own outputs
    residuals: Residuals
    forward: "Instance"
    kept: tuple[int, ...]  # the inputs that any backward reads, with or without the saved results


class Instance:
    """Sizes are symbolic while PyTorch traces a call, and the instance then never launches."""

    def __init__(self, program: Program, values: SizeValues, into: tuple[int | None, ...] = ()) -> None:
        self.program = program
        self.values = values
        self.into = into
        self.recent: tuple[tuple[Callable[..., bool], Launcher], ...] = ()
        self._launchers: BoundedCache[Any, Launcher] = BoundedCache(_MOST_LAYOUTS)
        self._derived: dict[Any, Any] = {}

    @cached_property
    def in_place(self) -> "Instance":
        """For a pointwise program. It writes each output over the input in that position, if they are of one type."""
        pairs = zip(self.program.outputs, self.program.inputs, strict=False)
        return Instance(self.program, self.values, tuple(x.slot if y.dtype is x.dtype else None for y, x in pairs))

    def updating(self, updates: Updates, into: tuple[int | None, ...] = ()) -> "Instance":
        """For a program that begins with the outputs of a trace that has these updates. It cannot be differentiated."""
        return self._cached(
            (updates, into), lambda: Instance(_in_place_program(updates, self.program), self.values, into)
        )

    def copying(self, slot: int) -> "Instance":
        """It takes a tensor like that input, and gives a copy."""

        def build() -> Instance:
            only = Input(0, self.program.inputs[slot].shape, self.program.inputs[slot].dtype)
            return Instance(program([only], [only]), self.values)

        return self._cached(("copying", slot), build)

    def launcher(self, tensors: Tensors) -> Launcher:
        """For plain tensors, which later calls can find again in `recent`."""
        key = tuple([(tensor.dtype, tensor.device, tensor.shape, tensor.stride()) for tensor in tensors])
        with COMPILING, rare_collections():
            if (launcher := self._launchers.get(key)) is None:
                self._require_declared(tensors)
                launcher = launcher_for(self.program, self.values, tensors, shared_device(tensors), self.into)
                self._launchers.remember(key, launcher)
        self.recent = ((exact_check(tensors), launcher), *self.recent[: _RECENT - 1])
        return launcher

    def empty_outputs(self, tensors: Tensors, device: torch.device, first: int = 0) -> list[torch.Tensor]:
        """Those from the `first` on, laid out as the kernels would lay them out."""
        with COMPILING:
            classes = [stride_class(tensor.shape, tensor.stride()) for tensor in tensors]
            layouts = Orders(self.program, classes).output_strides()
        return [
            torch.empty_strided(
                self._sizes(output.shape), self._sizes(strides), dtype=to_torch(output.dtype), device=device
            )
            for output, strides in zip(self.program.outputs[first:], layouts[first:], strict=True)
        ]

    def differentiable(self, wanted: Flags) -> Flags:
        return self._cached(("differentiable", wanted), lambda: _differentiable(self.program, wanted))

    def training(self, wanted: Flags) -> Training:
        def build() -> Training:
            differentiable = self.differentiable(wanted)
            residuals = _residuals(self.program, wanted).get({size: size_hint(n) for size, n in self.values.items()})
            forward = self if residuals.forward is self.program else Instance(residuals.forward, self.values)
            return Training(
                self, wanted, differentiable, residuals, forward, self.backward(wanted, differentiable).kept
            )

        return self._cached(("training", wanted), build)

    def backward(self, wanted: Flags, given: Flags, residuals: Residuals | None = None) -> Derivative:
        """Without `residuals`, from the inputs alone."""

        def derive() -> transforms.Derived:
            if residuals is None:
                return _backward_program(self.program, wanted, given)
            program = self.program.with_memory(residuals.rule)
            return (any(given) and residuals.scaling) or _backward_program(program, wanted, given, residuals.saved)

        key = "backward", wanted, given, residuals
        return self._derived.get(key) or self._derivative(key, derive)

    def tangent(self, given: Flags) -> Derivative:
        return self._derivative(("tangent", given), lambda: _tangent_program(self.program, given))

    def batched(self, batched: Flags, count: int) -> "Instance":
        def build() -> Instance:
            size = Size(f"batch{len(self.values)}")
            extent = index(size if size_hint(count) > 1 else int(count))
            return Instance(_batched_program(self.program, batched, extent), {**self.values, size: count})

        return self._cached(("batched", batched, count), build) if isinstance(count, int) else build()

    def with_floats_as_inputs(self, count: int) -> "Instance":
        """It takes the floats as 0-d float64 tensors, after its other inputs."""
        with COMPILING:
            return Instance(transforms.floats_as_inputs(self.program, count), self.values)

    def _derivative(self, key: Any, derive: Callable[[], transforms.Derived]) -> Derivative:
        def build() -> Derivative:
            derived = derive()
            return Derivative(Instance(derived.program, self.values), derived.kept, derived.present)

        return self._cached(key, build)

    def _cached(self, key: Any, build: Callable[[], Any]) -> Any:
        if key not in self._derived:
            with COMPILING, rare_collections():
                self._derived[key] = build()
        return self._derived[key]

    def _sizes(self, shape: Sequence[Any]) -> list[Any]:
        return [extent.evaluate(self.values) for extent in shape]

    def _require_declared(self, tensors: Tensors) -> None:
        """A saved tensor's `.data` can be swapped for anything, and kernels trust their sizes."""
        for declared, tensor in zip(self.program.inputs, tensors, strict=True):
            expected = self._sizes(declared.shape), to_torch(declared.dtype)
            if (list(tensor.shape), tensor.dtype) != expected:
                raise RuntimeError(
                    f"an op expected a tensor of shape {expected[0]} and {expected[1]}, but got {list(tensor.shape)} "
                    f"and {tensor.dtype}. Keep a tensor as it was in forward, or when the graph was exported."
                )
