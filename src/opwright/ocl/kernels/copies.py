"""Copies, fills and reads. Those of dense tensors are the driver's own commands, and compile nothing."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from opwright.backends.opencl import transfers
from opwright.backends.opencl.devices import device
from opwright.backends.opencl.memory import HANDLE_SHIFT
from opwright.backends.opencl.tensors import allocator, contiguous_strides, is_dense, span
from opwright.ir.dtypes import DTYPES
from opwright.ocl.arguments.placement import device_of
from opwright.ocl.compiled import Compiled, ResultOrder
from opwright.ocl.dispatch.fallback import count_fallback
from opwright.ocl.dispatch.registry import ATEN, DEVICE_KEY, implements
from opwright.ocl.torch_internals import entry_point, private
from opwright.ops import overlap

_COMPILED_DTYPES = frozenset(getattr(torch, name) for name in DTYPES) - {torch.uint32, torch.uint64}
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_CHEAP_GAP = 1 << 16  # elements that are quicker to read past than to skip with a kernel

_convert = Compiled(
    lambda target, source: source.to(target.dtype).expand_as(target), ResultOrder.ELEMENTWISE, writes=[0]
)


@implements("_copy_from")
def copy(source: Any, target: Tensor, non_blocking: bool = False) -> Tensor:
    if not isinstance(source, Tensor):
        return fill(target, source)
    if source.is_conj() != target.is_conj() or source.is_neg() != target.is_neg():
        return _copy_with_signs(source, target)
    shape, strides = target.shape, target.stride()
    if source.shape != shape:
        source = source.expand(shape)
    if not is_dense(shape, strides):
        overlap.check_distinct_elements(target)
    elif source.dtype is target.dtype and _lies_alike(source, target):
        _copy_bytes(source, target, target.nbytes)
        return target
    if target.is_cpu:
        return target.copy_(_downloaded(source))
    if source.device != target.device:
        return _upload(source, target)
    return _copy_by_kernel(source, target)


# Left to PyTorch, a lazy conjugate or negation is resolved by a copy, which would come back here without end.
for _key in ("Conjugate", "Negative"):
    ATEN.impl("_copy_from", torch.library.fallthrough_kernel, _key)


implements("_lazy_clone")(Tensor.clone)


@implements("_copy_from_and_resize")
def _copy_and_resize(source: Tensor, target: Tensor) -> Tensor:
    return copy(source, target.resize_(source.shape))


def _lies_alike(a: Tensor, b: Tensor) -> bool:
    return a.stride() == b.stride() or all(
        size < 2 or first == second for size, first, second in zip(a.shape, a.stride(), b.stride(), strict=True)
    )


def _copy_bytes(source: Tensor, target: Tensor, nbytes: int) -> None:
    if not nbytes:
        return
    if target.is_cpu:
        transfers.download(device(source.get_device()), _host_address(target, nbytes), source.data_ptr(), nbytes)
    elif source.is_cpu:
        transfers.upload(device(target.get_device()), target.data_ptr(), _host_address(source, nbytes), nbytes)
    elif source.device != target.device:  # devices share no context
        _copy_bytes(source.cpu(), target, nbytes)
    elif source.data_ptr() != target.data_ptr():
        if source.data_ptr() >> HANDLE_SHIFT == target.data_ptr() >> HANDLE_SHIFT:
            overlap.check_no_partial_overlap(target, source)
        transfers.copy(device(target.get_device()), target.data_ptr(), source.data_ptr(), nbytes)


def _host_address(tensor: Tensor, nbytes: int) -> int:
    if tensor.storage_offset() * tensor.itemsize + nbytes > tensor.untyped_storage().nbytes():
        raise RuntimeError("a tensor's storage has been freed or shrunk. Restore it before copying.")
    return tensor.data_ptr()


def _downloaded(source: Tensor) -> Tensor:
    shape, strides = source.shape, source.stride()
    if span(shape, strides) > 2 * source.numel() + _CHEAP_GAP:
        source, strides = _copy_by_kernel(source, _like(source, source.get_device())), contiguous_strides(shape)
    host = _with_signs_of(source, torch.empty_strided(shape, strides, dtype=source.dtype, device="cpu"))
    _copy_bytes(source, host, span(shape, strides) * source.itemsize)
    return host


def _upload(source: Tensor, target: Tensor) -> Tensor:
    """The host converts and rearranges, so that a device without float64 can still be given some."""
    landing = target if is_dense(target.shape, target.stride()) else _like(target, target.get_device())
    host = torch.empty_strided(target.shape, landing.stride(), dtype=target.dtype, device="cpu")
    _copy_bytes(_with_signs_of(target, host).copy_(source), landing, landing.nbytes)
    return target if landing is target else _copy_by_kernel(landing, target)


def _copy_by_kernel(source: Tensor, target: Tensor) -> Tensor:
    if not target.numel():
        return target
    # Where there is no float64, `.float()` is the remedy that errors give, so it must not raise one itself.
    is_readable = source.dtype is not torch.float64 or device(source.get_device()).has_float64
    if is_readable and source.dtype in _COMPILED_DTYPES and target.dtype in _COMPILED_DTYPES:
        _convert.call(target, source)
    elif source.dtype is target.dtype:
        _convert.call(_as_words(target), _as_words(source))
    else:
        count_fallback("aten::copy_", f"from {source.dtype} to {target.dtype}")
        _upload(source, target)
    return target


def _copy_with_signs(source: Tensor, target: Tensor) -> Tensor:
    if target.is_cpu:
        return target.copy_(_downloaded(source))
    if source.device == target.device:
        count_fallback("aten::copy_", "a lazy conjugate or negation")
    overlap.check_distinct_elements(target)
    return _upload(source, target)


def _like(tensor: Tensor, index: int) -> Tensor:
    return _with_signs_of(tensor, allocator(tensor.shape, contiguous_strides(tensor.shape), tensor.dtype, index)())


def _with_signs_of(model: Tensor, tensor: Tensor) -> Tensor:
    private("set_conjugate")(tensor, model.is_conj())
    private("set_negative")(tensor, model.is_neg())
    return tensor


def _as_words(tensor: Tensor) -> Tensor:
    """The same bits under a type that kernels have."""
    bare = tensor.detach()
    private("set_conjugate")(bare, False)
    private("set_negative")(bare, False)
    bare = torch.view_as_real(bare) if bare.is_complex() else bare
    return bare.view(_WORDS[bare.itemsize])


@implements("fill_.Scalar")
def fill(target: Tensor, value: Any) -> Tensor:
    pattern, shape, strides = _pattern(value, repr(value), target.dtype), target.shape, target.stride()
    if 0 in shape:
        return target
    if is_dense(shape, strides):
        transfers.fill(device(target.get_device()), target.data_ptr(), pattern, target.nbytes)
    else:
        _fill_from(target, fill(allocator((), (), target.dtype, target.get_device())(), value))
    return target


@implements("fill_.Tensor")
def _fill_from(target: Tensor, value: Any) -> Tensor:
    if isinstance(value, Tensor) and value.ndim:
        raise RuntimeError(f"fill_ only supports 0-dimension value tensor but got tensor with {value.ndim} dimensions.")
    if not isinstance(value, Tensor) or value.is_cpu:
        return fill(target, value.item() if isinstance(value, Tensor) else value)
    # Unlike other writes, a fill may go to an expanded tensor, and its value may be one of the target's elements.
    distinct = [size if step else min(size, 1) for size, step in zip(target.shape, target.stride(), strict=True)]
    copy(value.clone() if overlap.may_overlap(target, value) else value, target.as_strided(distinct, target.stride()))
    return target


@implements("zero_")
def _zero(target: Tensor) -> Tensor:
    return fill(target, 0)


@lru_cache(maxsize=256, typed=True)
def _pattern(value: Any, spelling: str, dtype: torch.dtype) -> bytes:
    """The spelling tells -0.0 from 0.0."""
    return bytes(torch.full((1,), value, dtype=dtype, device="cpu").view(torch.uint8).tolist())


@implements("_local_scalar_dense")
def _item(tensor: Tensor) -> Any:
    return _downloaded(tensor).item()


@implements("equal")
def _equal(a: Tensor, b: Tensor) -> bool:
    device_of([a, b], [a, b])
    return a.shape == b.shape and bool((a == b).all())


_TO_COPY = torch.library.get_kernel("aten::_to_copy", DEVICE_KEY)


def _to_copy(keys: torch.DispatchKeySet, tensor: Tensor, *, non_blocking: bool = False, **options: Any) -> Tensor:
    """A copy to the host always blocks: PyTorch would pin its result, and the device has no pinned memory."""
    return _TO_COPY.call_boxed(keys, tensor, **options)


ATEN.impl("_to_copy", entry_point(_to_copy), DEVICE_KEY, with_keyset=True)
ATEN.impl("_pin_memory", entry_point(lambda tensor, device=None: tensor.clone()), "CPU")
