"""Calling an op that updates its inputs over and over, on the same values."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch

from opwright.compiler.tuned_launcher import INDEX_DTYPES
from opwright.ops.op import Op
from opwright.ops.tensor_kinds import NoBackEnd
from opwright.trace.trees import tensors_of


class Rehearsal:
    """It keeps a copy of each tensor that the op writes, and puts the values back when it ends.

    Arguments that are written no longer require a gradient, since PyTorch lets no such leaf be updated.
    """

    def __init__(self, op: Op[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.written: list[torch.Tensor] = []
        with suppress(NoBackEnd):
            call = op._with_empty_caches()._resolve(args, kwargs)
            self.written = [call.inputs[slot] for slot in (call.trace.updates.slots if call.trace.updates else ())]
        for tensor in tensors_of((args, kwargs)):
            if any(tensor is written for written in self.written):
                tensor.requires_grad_(False)
        self._copies = [(tensor, tensor.detach().clone()) for tensor in self.written]

    def __enter__(self) -> "Rehearsal":
        return self

    def __exit__(self, *error: Any) -> None:
        self.restore()

    def restore(self) -> None:
        _restore(self._copies)

    def repeatable(self, call: Callable[[], Any]) -> Callable[[], Any]:
        """Each call finds its positions in range, and no history from the call before."""
        positions = [pair for pair in self._copies if pair[0].dtype in INDEX_DTYPES]

        def again() -> Any:
            _restore(positions)
            for tensor in self.written:
                if tensor.grad_fn is not None:
                    tensor.detach_()
            return call()

        return again if self.written else call


def _restore(copies: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> None:
    for tensor, values in copies:
        if tensor.grad_fn is not None:
            tensor.detach_()
        tensor.data.copy_(values)
