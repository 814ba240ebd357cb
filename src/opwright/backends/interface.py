"""What a launcher needs from a kind of device.

A back end describes a launch as a tree of Python calls, which `compiler/launch_code.py` prints as straight-line code.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from opwright.errors import OpwrightError
from opwright.ir.sizes import SizeValues
from opwright.runtime.launch_plan import KernelLaunch, LaunchPlan
from opwright.target import Target

# From a shape, strides and a dtype to a function that gives an uninitialised tensor.
Allocator = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Callable[[], torch.Tensor]]
# Takes the floats, then the input tensors.
Launcher = Callable[..., tuple[torch.Tensor, ...]]


@dataclass(frozen=True)
class TensorIn:
    slot: int


@dataclass(frozen=True)
class AddressIn:
    slot: int


@dataclass(frozen=True)
class FloatIn:
    slot: int


class Invoke:
    """A call that is made at each launch. An argument is another, one of the three above, a list of them or a constant.

    A list arrives as a tuple.
    """

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self.function = function
        self.arguments = arguments


@dataclass(frozen=True)
class Detour:
    """A call for which `condition` holds is handed to `launcher`, before anything is allocated."""

    condition: Invoke
    launcher: Launcher


class BackEnd(ABC):
    target: Target

    @abstractmethod
    def allocator(
        self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, /
    ) -> Callable[[], torch.Tensor]: ...

    @abstractmethod
    def bind(self, kernels: Sequence[KernelLaunch], values: SizeValues) -> list[Invoke]:
        """Load the kernels, and give the call that launches each. A result that is true goes to `fail`."""

    def fitted(self, target: Target, kernels_for: Callable[[Target], Sequence[KernelLaunch]]) -> Target:
        """`target`, or a lesser one if the driver would not launch the kernels that a program has for it."""
        return target

    def fail(self, status: int) -> NoReturn:
        raise OpwrightError(f"a kernel failed with the status {status}.")

    def detours(self, plan: LaunchPlan, target: Target, launcher: Callable[[Target], Launcher]) -> Sequence[Detour]:
        """`launcher` compiles the same program for a variant of the plan's `target`."""
        return ()

    @property
    def blas_widens(self) -> Collection[torch.dtype]:
        """The 16-bit types whose products the device's BLAS can give in float32."""
        return ()
