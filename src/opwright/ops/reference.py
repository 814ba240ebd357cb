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
        args, kwargs = tree_map(widen, (tuple(args), kwargs or {}))
        try:
            return widen(func(*args, **kwargs))
        except RuntimeError:  # a product of a 16-bit tensor and a widened one
            if not self._is_wide:
                raise
            return func(*tree_map(widened, args), **tree_map(widened, kwargs))


def widened(item: Any) -> Any:
    if not isinstance(item, torch.Tensor):
        return item
    if item.is_complex():
        return item.cpu().to(torch.complex128, copy=True)
    return item.cpu().to(torch.float64, copy=True) if item.is_floating_point() else item.cpu()
