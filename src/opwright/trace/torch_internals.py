"""The private PyTorch names that reading ATen's schemas needs, and those that catch calls outside the dispatcher."""

import importlib
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
import torch.utils.checkpoint
from torch.nn.attention import flex_attention
from torch.utils import _pytree

Overload = torch._ops.OpOverload
flatten_tree, unflatten_tree = _pytree.tree_flatten, _pytree.tree_unflatten

_FUNCTION_BASE: Any = torch.autograd.function._SingleLevelFunction  # `Function.apply` ends in its inherited `apply`
_CHECKPOINT: Any = getattr(torch.utils.checkpoint.checkpoint, "__wrapped__", lambda: None)
_CALLED_BY_WRAPPER = "__dynamo_disable"  # on `_CHECKPOINT`, where its wrapper keeps what it calls
_SCAN_NAMES = vars(importlib.import_module("torch._higher_order_ops.scan"))
_RUN_SCAN = "_maybe_compile_and_run_fn"  # which `scan` calls with its arguments flattened
_PYTORCHS_RUN_SCAN = _SCAN_NAMES[_RUN_SCAN]
_ASSOCIATIVE_SCAN = importlib.import_module("torch._higher_order_ops.associative_scan").associative_scan
_FLEX_NAMES = vars(flex_attention)
_TO_DENSE = "_ordered_to_dense"  # which a `BlockMask` calls to read its lists of blocks, and which uses `vmap`


def _copy_of(function: Any) -> Any:
    copy = FunctionType(function.__code__, function.__globals__, argdefs=function.__defaults__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


# These call no one function that could be replaced, so their own code is.
_REWRITTEN = {
    "associative_scan": _ASSOCIATIVE_SCAN,
    **{name: _FLEX_NAMES[name] for name in ("flex_attention", "create_block_mask", "create_mask")},
    "listed_blocks": _FLEX_NAMES[_TO_DENSE],
}
_PYTORCHS = {name: _copy_of(function) for name, function in _REWRITTEN.items()}
pytorchs_create_block_mask = _PYTORCHS["create_block_mask"]


def schema_of(overload: Overload) -> Any:
    return overload._schema


def is_dispatched(overload: Overload) -> bool:
    """TorchScript's operators on numbers and lists share ATen's names, but the dispatcher does not know them."""
    return torch._C._dispatch_has_kernel(overload.name())


def is_decomposed(overload: Overload) -> bool:
    """Whether PyTorch itself writes the overload in terms of others, before autograd sees it."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return has_kernel(overload.name(), "CompositeImplicitAutograd") and not has_kernel(overload.name(), "CPU")


def divert_apply(handler: Callable[[Any, Callable[..., Any], Any, Any], Any]) -> None:
    """Have every `Function.apply` call `handler(function, original, args, kwargs)`."""

    def apply(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return handler(function, super(_FUNCTION_BASE, function).apply, args, kwargs)

    _FUNCTION_BASE.apply = classmethod(apply)


def divert_checkpoint(choose: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Have `checkpoint` call `choose(original)`. That also keeps it from importing Dynamo in the middle of a trace."""

    def original(*args: Any, **kwargs: Any) -> Any:
        return torch.compiler.disable(_CHECKPOINT)(*args, **kwargs)

    def diverted(function: Any, *args: Any, **kwargs: Any) -> Any:
        return choose(original)(function, *args, **kwargs)

    vars(_CHECKPOINT)[_CALLED_BY_WRAPPER] = diverted


def divert_scan(is_diverted: Callable[[], Any], flat_scan: Callable[..., Any]) -> None:
    _SCAN_NAMES[_RUN_SCAN] = _either(is_diverted, flat_scan, _PYTORCHS_RUN_SCAN)


def divert_functions(is_diverted: Callable[[], Any], *replacements: Callable[..., Any]) -> None:
    """Each takes the place of PyTorch's function of its name."""
    for ours in replacements:
        function, original = _REWRITTEN[ours.__name__], _PYTORCHS[ours.__name__]
        function.__kwdefaults__ = {**(original.__kwdefaults__ or {}), "target": _either(is_diverted, ours, original)}
        function.__code__ = (lambda *args, target, **kwargs: target(*args, **kwargs)).__code__


def _either(is_diverted: Callable[[], Any], ours: Callable[..., Any], original: Callable[..., Any]) -> Any:
    return lambda *args, **kwargs: (ours if is_diverted() else original)(*args, **kwargs)


def undivert() -> None:
    _SCAN_NAMES[_RUN_SCAN] = _PYTORCHS_RUN_SCAN
    for name, function in _REWRITTEN.items():
        function.__code__ = _PYTORCHS[name].__code__
    if "apply" in vars(_FUNCTION_BASE):
        del _FUNCTION_BASE.apply
    vars(_CHECKPOINT).pop(_CALLED_BY_WRAPPER, None)  # the wrapper makes its own again
