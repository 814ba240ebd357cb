"""What a table's entries have in common, and how one can end."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from enum import StrEnum
from typing import Any

import torch

from opwright.target import Target


class Status(StrEnum):
    PASSED = "ok"
    SKIPPED = "skipped"
    FAILED = "FAILED"
    CRASHED = "CRASHED"
    HUNG = "HUNG"

    @property
    def is_failure(self) -> bool:
        return self not in (Status.PASSED, Status.SKIPPED)


@dataclass(frozen=True)
class Outcome:
    status: Status
    cells: Sequence[str] = ()  # for the table
    detail: str = ""  # for the report


@dataclass(frozen=True)
class Job(ABC):
    name: str
    body: Callable[..., Any]
    arguments: Callable[..., Sequence[torch.Tensor]]  # made on the CPU
    dtype: torch.dtype = torch.float32  # which the float32 ones among them are converted to
    _: KW_ONLY
    needs: Callable[[Target], bool] = lambda target: True  # it is skipped on any other device

    def suits(self, target: Target) -> bool:
        return self.needs(target) and (target.has_float64 or self.dtype is not torch.float64)

    def moved(self, tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
        """A dense tensor keeps its offset, and so its distance from an aligned address."""
        skipped, dtype = int(tensor.storage_offset()), self.dtype if tensor.dtype is torch.float32 else tensor.dtype
        room = torch.empty(skipped + tensor.numel(), dtype=dtype, device=device)
        return room[skipped:].view(tensor.shape).copy_(tensor.to(dtype))

    @abstractmethod
    def run(self, device: torch.device) -> Outcome:
        """It fails by raising."""


def table(address: str) -> list[Any]:
    """`address` is `module:name`, by which another process can find the same jobs."""
    module, _, name = address.partition(":")
    return getattr(importlib.import_module(module), name)
