"""Making a body run on the CPU, and in float64, whatever devices and dtypes it names."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from opwright.trace.trees import tree_map


class OnCpu(TorchFunctionMode):
    """Moves to the CPU, and may widen, what the arguments do not reach: captured tensors, and those that it makes."""

    def __init__(self, is_wide: bool) -> None:
        super().__init__()
        self._is_wide = is_wide

    def __torch_function__(self, func: Any, kinds: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        def widen(item: Any) -> Any:
            if not isinstance(item, torch.Tensor):
                return item
            return widened(item) if self._is_wide and item.dtype in (torch.float32, torch.complex64) else item.cpu()

        name = getattr(func, "__name__", "")
        if self._is_wide and func == torch.Tensor.dtype.__get__:  # type: ignore[attr-defined]
            return torch.float64 if args[0].dtype is torch.float32 else args[0].dtype
        if name in ("view", "__get__", "__setitem__") or (name.endswith("_") and not name.endswith("__")):
            return func(*args, **(kwargs or {}))
        func = func if {"out", "axis", "keepdims"}.intersection(kwargs or ()) else _STABLE.get(func, func)
        args, kwargs = tree_map(widen, (tuple(args), kwargs or {}))
        try:
            return widen(func(*args, **kwargs))
        except RuntimeError:  # a product of a 16-bit tensor and a widened one
            if not self._is_wide:
                raise
            return func(*tree_map(widened, args), **tree_map(widened, kwargs))


def _stable_topk(input: Any, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    ordered = torch.sort(input, dim=dim, descending=largest, stable=True)
    values, indices = (part.narrow(dim, 0, k) if input.ndim else part for part in ordered)
    return torch.return_types.topk((values, indices))


def _stable_kthvalue(input: Any, k: int, dim: int = -1, keepdim: bool = False) -> Any:
    last = (part.narrow(dim, k - 1, 1) if input.ndim else part for part in _stable_topk(input, k, dim, False))
    values, indices = (part if keepdim else part.squeeze(dim) for part in last)
    return torch.return_types.kthvalue((values, indices))


# PyTorch's own break ties in no fixed order, and an op's as a stable sort does.
_STABLE: dict[Any, Any] = {
    **dict.fromkeys([torch.topk, torch.Tensor.topk], _stable_topk),
    **dict.fromkeys([torch.kthvalue, torch.Tensor.kthvalue], _stable_kthvalue),
}


def widened(item: Any) -> Any:
    if not isinstance(item, torch.Tensor):
        return item
    if item.is_complex():
        return item.cpu().to(torch.complex128, copy=True)
    return item.cpu().to(torch.float64, copy=True) if item.is_floating_point() else item.cpu()
