"""The carries, inputs and outputs of a scan: nests of tensors, whose leaves are named in errors."""

from collections.abc import Iterable
from typing import Any

import torch

from opwright.errors import TraceError
from opwright.trace.trees import is_container, tree_map


def named_tensors(nest: Any, name: str) -> list[tuple[str, torch.Tensor]]:
    if isinstance(nest, torch.Tensor):
        return [(name, nest)]
    if is_container(nest):
        return [pair for key, spelling in _keys(nest).items() for pair in named_tensors(nest[key], name + spelling)]
    if nest is not None:
        raise TypeError(
            f"scan: `{name}` is {_described(nest)}, but must be a tensor, None, or a tuple, list or dict of them. "
            "Make a number a tensor, and let the step close over anything else."
        )
    return []


def with_tensors(nest: Any, tensors: Iterable[torch.Tensor]) -> Any:
    remaining = iter(tensors)
    return tree_map(lambda leaf: None if leaf is None else next(remaining), nest)


def tensors_like(nest: Any, model: Any, name: str, may_widen: bool) -> list[torch.Tensor]:
    """In the model's order, and with its shapes and dtypes. A list may stand for a tuple."""
    if isinstance(nest, torch.Tensor) and isinstance(model, torch.Tensor):
        is_widened = may_widen and not {torch.float64, torch.complex128}.isdisjoint([nest.dtype, model.dtype])
        if (nest.dtype is model.dtype or is_widened) and nest.ndim == model.ndim and nest.shape == model.shape:
            return [nest]
    elif is_container(nest) and is_container(model):
        if (type(nest) is dict) == (type(model) is dict) and _keys(nest).keys() == _keys(model).keys():
            parts = [
                tensors_like(nest[k], model[k], name + spelling, may_widen) for k, spelling in _keys(model).items()
            ]
            return [tensor for part in parts for tensor in part]
    elif nest is None and model is None:
        return []
    raise TraceError(
        f"scan: the step changes `{name}` from {_described(model)} to {_described(nest)}. "
        "It must stay alike from step to step: cast or expand the first value, or what the step returns."
    )


def _keys(nest: Any) -> dict[Any, str]:
    if type(nest) is dict:
        return {key: f"[{key!r}]" for key in nest}
    fields = getattr(nest, "_fields", None)
    return {n: f".{fields[n]}" if fields else f"[{n}]" for n in range(len(nest))}


def _described(item: Any) -> str:
    if isinstance(item, torch.Tensor):
        return f"{str(item.dtype).removeprefix('torch.')} {list(item.shape)}"
    if type(item) is dict:
        return f"a dict with the keys {list(item)}"
    if is_container(item):
        return f"a {type(item).__name__} of {len(item)}"
    return "None" if item is None else f"a Python {item.__class__.__name__}"
