"""Running an instance below autograd: directly on plain tensors, and otherwise as the operator `opwright::run`.

That operator carries its whole program as an argument. An exported graph therefore runs without the Python function,
and a cache keyed by the graph can never mistake one definition for another.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch

from opwright.backends.selection import has_back_end, why_not
from opwright.compiler.lock import COMPILING
from opwright.errors import FREED_STORAGE
from opwright.ir import serialise
from opwright.ir.definitions import Program
from opwright.ir.index import Size
from opwright.ir.node import postorder
from opwright.ops.calls.instance import Instance, Tensors
from opwright.ops.tensor_kinds import is_plain, shared_device
from opwright.torch_internals import private

LIBRARY = torch.library.Library("opwright", "DEF")
LIBRARY.define("run(str program, SymInt[] sizes, float[] floats, Tensor[] tensors) -> Tensor[]")


def execute(instance: Instance, floats: Sequence[float], tensors: Tensors) -> Tensors:
    for check, launch in instance.recent:
        if check(*tensors):
            return launch(floats, *tensors)
    if private("dispatch_modes")() or not all(map(is_plain, tensors)):
        return as_operator(instance, floats, tensors)
    return _launch(instance, floats, tensors)


def as_operator(instance: Instance, floats: Sequence[float], tensors: Tensors) -> Tensors:
    return tuple(torch.ops.opwright.run(*as_text(instance), list(floats), list(tensors)))


def as_text(instance: Instance) -> tuple[str, list[Any]]:
    """The program and its sizes, as an operator takes them."""
    with COMPILING:
        return _dumps(instance.program), [instance.values[size] for size in _sizes_of(instance.program)]


def instance_of(text: str, sizes: Sequence[Any]) -> Instance:
    if all(isinstance(size, int) for size in sizes):
        return _known_instance(text, tuple(sizes))
    return _known_instance.__wrapped__(text, sizes)


def _launch(instance: Instance, floats: Sequence[float], tensors: Tensors) -> Tensors:
    # A sparse gradient, a lazily negated tensor and a lazy zero do not hold their values in plain memory.
    tensors = [t if t.layout is torch.strided else t.to_dense() for t in tensors]
    tensors = [t.clone() if t.is_neg() or private("is_zero_tensor")(t) else t for t in tensors]
    require_storage(tensors)
    return instance.launcher(tensors)(floats, *tensors)


def require_storage(tensors: Tensors) -> None:
    for tensor in tensors:
        reach = tensor.storage_offset() + sum(
            (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
        )
        if tensor.numel() and (reach + 1) * tensor.element_size() > tensor.untyped_storage().nbytes():
            raise RuntimeError(FREED_STORAGE)


_dumps = lru_cache(maxsize=1024)(serialise.dumps)
_loads = lru_cache(maxsize=1024)(serialise.loads)


@lru_cache(maxsize=1024)
def _sizes_of(program: Program) -> list[Size]:
    return sorted((node for node in postorder([program]) if isinstance(node, Size)), key=lambda size: size.name)


@lru_cache(maxsize=1024)
def _known_instance(text: str, sizes: Sequence[Any]) -> Instance:
    with COMPILING:
        program = _loads(text)
        if any(isinstance(size, int) and size < 1 for size in sizes):
            raise RuntimeError("an op in this graph was exported for tensors that are not empty. Skip an empty batch.")
        return Instance(program, dict(zip(_sizes_of(program), sizes, strict=True)))


def _run(text: str, sizes: list[int], floats: list[float], tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    if not has_back_end(device := shared_device(tensors)):
        raise RuntimeError(
            f"this graph holds an op, which has no kernels for {device}{why_not(device)}. Move its tensors."
        )
    return list(execute(instance_of(text, sizes), floats, tensors))


def _run_without_data(text: str, sizes: list[Any], floats: list[float], tensors: Tensors) -> list[torch.Tensor]:
    device = next((tensor.device for tensor in tensors if not tensor.is_cpu), torch.device("cpu"))
    return instance_of(text, sizes).empty_outputs(tensors, device)


def _run_batched_gradients(text: str, sizes: list[int], floats: list[float], tensors: Tensors) -> list[torch.Tensor]:
    """For `is_grads_batched` and `jacobian(vectorize=True)`, which use a vmap older than `torch.func`."""
    level = private("enter_legacy_vmap")() - 1
    private("leave_legacy_vmap")()
    batched = tuple(map(private("is_legacy_batched"), tensors))
    whole = [private("remove_batch_dim")(t, level, 1, 0) if b else t for t, b in zip(tensors, batched, strict=True)]
    instance = instance_of(text, sizes).batched(batched, len(whole[batched.index(True)]))
    return [private("add_batch_dim")(output, 0, level) for output in as_operator(instance, floats, whole)]


LIBRARY.impl("run", _run, "CompositeExplicitAutograd")
LIBRARY.impl("run", _run_batched_gradients, "Batched")
LIBRARY.impl("run", _run_without_data, "Meta")
