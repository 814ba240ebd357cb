"""Running an operator on the CPU, for those that the device has no kernel for."""

import threading
import warnings
from collections import Counter
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from opwright import config
from opwright.backends.opencl import devices
from opwright.backends.opencl.tensors import contiguous_strides, is_dense
from opwright.ocl.arguments.placement import device_of
from opwright.ocl.arguments.schemas import Operator, argument_at, is_view, name_of, parameters, place_of, written
from opwright.ocl.callers import users_level
from opwright.ocl.generators import standing_in
from opwright.ocl.torch_internals import private
from opwright.ops.overlap import check_distinct_elements
from opwright.trace.trees import leaves_of, tensors_of, tree_map

# These operators update running statistics, though their schemas do not say so.
_UNDECLARED = ("aten::native_batch_norm", "aten::batch_norm_update_stats")

_COUNTS: Counter[str] = Counter()
_WARNED: set[str] = set()
_COUNTING = threading.Lock()


def fallbacks() -> dict[str, int]:
    """How many times each operator has gone through the host."""
    with _COUNTING:
        return dict(_COUNTS)


def reset_fallbacks() -> None:
    """Start counting, and warning, afresh."""
    with _COUNTING:
        _COUNTS.clear()
        _WARNED.clear()


def count_fallback(name: str, reason: str = "") -> None:
    mode = config.fallback()
    lack = f"{name} has no kernel on the ocl device" + (
        f" for these arguments ({reason.rstrip('.')})" if reason else ""
    )
    if mode is config.Fallback.ERROR:
        raise NotImplementedError(f"{lack}, and OPWRIGHT_FALLBACK is 'error'. Set it to 'warn' to use the CPU.")
    with _COUNTING:
        _COUNTS[name] += 1
        is_news = mode is config.Fallback.WARN and name not in _WARNED
        if is_news:
            _WARNED.add(name)
    if is_news:
        warnings.warn(
            f"{lack}, so it runs on the CPU. OPWRIGHT_FALLBACK=silent hides this warning.", stacklevel=users_level()
        )


def on_host(operator: Operator, /, *args: Any, **kwargs: Any) -> Any:
    """Copy the tensors to the CPU, run the operator there, and copy back what it returns or writes."""
    return on_host_because(operator, "", args, kwargs)


def on_host_because(operator: Operator, reason: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name, tensors = name_of(operator), tensors_of((args, kwargs))
    if is_view(operator) or operator.namespace == "c10d":  # neither has finished with its arguments when it returns
        raise NotImplementedError(f"{name} cannot run on the ocl device. Move its tensors to the CPU.")
    places = [*written(operator), *(place_of(operator, f"running_{s}") for s in ("mean", "var") if name in _UNDECLARED)]
    targets = tensors_of([argument_at(place, args, kwargs) for place in places if place is not None])
    named = [leaf for leaf in leaves_of((args, kwargs)) if isinstance(leaf, torch.device) and leaf.type == "ocl"]
    device = torch.device("ocl", named[0].index or 0) if named else _device_of(operator, args, kwargs, targets)
    count_fallback(name, reason)

    copies = {id(tensor): _host_copy(tensor) for tensor in tensors}

    def to_host(item: Any) -> Any:
        return copies[id(item)] if isinstance(item, Tensor) else torch.device("cpu") if item in named else item

    with _drawing_on(device, operator, leaves_of((args, kwargs))):
        result = operator(*_with_tensors(operator, tree_map(to_host, args), tensors), **tree_map(to_host, kwargs))
    for target in targets:
        if (copy := copies[id(target)]) is not target:
            check_distinct_elements(target.resize_(copy.shape))
            target.copy_(copy)
    originals = {id(copies[id(target)]): target for target in targets}

    def to_device(item: Any) -> Any:
        if not isinstance(item, Tensor) or id(item) in originals:
            return originals.get(id(item), item)
        if item.layout is not torch.strided or item.is_quantized or item.is_nested:
            raise NotImplementedError(f"{name} makes a tensor that is not dense, which ocl cannot hold. Use the CPU.")
        return item.to(device)

    return tree_map(to_device, result)


def _device_of(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any], targets: list[Tensor]) -> Any:
    tensors = tensors_of((args, kwargs))
    # Some operators take lengths on the CPU, and only their own kernels know which.
    if operator.namespace != "aten" or any("length" in a.name for a in parameters(operator).values()):
        tensors, targets = [tensor for tensor in tensors if not tensor.is_cpu], []
    return device_of(tensors, targets)


def _host_copy(tensor: Tensor) -> Tensor:
    if tensor.is_cpu:
        return tensor
    strides = tensor.stride() if is_dense(tensor.shape, tensor.stride()) else contiguous_strides(tensor.shape)
    return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device="cpu").copy_(tensor)


def _with_tensors(operator: Operator, args: tuple[Any, ...], tensors: list[Tensor]) -> tuple[Any, ...]:
    """A number that PyTorch had wrapped in a tensor arrives unwrapped, and few operators take it back so."""
    if not tensors or private("takes_numbers_as_tensors")(name_of(operator).removeprefix("aten::")):
        return args

    def wrapped(number: Any) -> Any:
        return torch.scalar_tensor(number, dtype=torch.result_type(tensors[0], number), device="cpu")

    kinds = [str(parameter.type) for parameter in parameters(operator).values()]
    return tuple(
        wrapped(item) if kind == "Tensor" and isinstance(item, int | float | complex) else item
        for item, kind in zip(args, kinds, strict=False)
    )


def _drawing_on(device: torch.device, operator: Operator, given: list[Any]) -> AbstractContextManager[None]:
    if torch.Tag.nondeterministic_seeded not in operator.tags or any(isinstance(g, torch.Generator) for g in given):
        return nullcontext()
    return standing_in(torch.default_generator, devices.device(device.index).generator)
