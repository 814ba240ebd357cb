"""Inputs that share memory, where the graph updates one of them.

AOTAutograd moves every update to the end of the graph, which is right only if no other input can see that memory.
Dynamo does not guard on that, and where the first call's inputs do overlap, AOTAutograd builds their offsets into the
graph without a guard either. So a graph is always compiled for separate inputs, and each call is checked.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.utils.checkpoint import checkpoint

from opwright.dynamo.region import LOG
from opwright.dynamo.torch_internals import captured_example, private
from opwright.ops.overlap import overlapping_pairs, reach, repeats_elements


def separated(module: GraphModule, inputs: Sequence[Any]) -> list[Any]:
    """The inputs to compile for. One that shares its storage is replaced by a fake tensor with a storage of its own."""
    sharers = Counter(x.untyped_storage() for x in inputs if _has_memory(x))
    examples = map(captured_example, module.graph.find_nodes(op="placeholder"))
    return [
        _twin(x, example) if _has_memory(x) and sharers[x.untyped_storage()] > 1 and example is not None else x
        for x, example in zip(inputs, examples, strict=True)
    ]


def checking_overlap(
    compiled: Callable[..., Any], module: GraphModule, inputs: Sequence[Any], updated: Mapping[int, bool]
) -> Callable[..., Any]:
    """A call whose updates the compiled graph would get wrong runs the captured one, in program order."""
    positions = [n for n, x in enumerate(inputs) if _has_memory(x)]
    written = {k for k, n in enumerate(positions) if n in updated}
    recorded = [k for k in written if updated[positions[k]]]
    is_first = True

    def in_pytorch(*arguments: Any) -> Any:
        nonlocal is_first
        if is_first:
            _restore_checkpoints(module)
            is_first = False
            LOG.warning("1 x left to PyTorch: a whole graph, because it updates an input that %s", reason)
        return module(*arguments)

    # Dynamo guards these flags, and strides of zero.
    if any(x.is_neg() or x.is_conj() or repeats_elements(x) for x in (inputs[positions[k]] for k in written)):
        reason = "is expanded, or lazily negated or conjugated"
        return in_pytorch
    if not written or len(positions) < 2:
        return compiled

    reason = "shares memory with another"
    is_static = not any(isinstance(x, torch.SymInt) for x in inputs)
    reaches = [reach(inputs[n]) for n in positions] if is_static else None
    separate_at: list[int] = []  # an optimizer's tensors stay where they are

    def checked(*arguments: Any) -> Any:
        nonlocal separate_at
        tensors = [arguments[n] for n in positions]
        if recorded and _shares_storage(tensors, recorded):
            return in_pytorch(*arguments)
        addresses = list(map(Tensor.data_ptr, tensors)) if is_static else None
        if addresses != separate_at:
            if any(overlapping_pairs(tensors, written, reaches)):
                return in_pytorch(*arguments)
            separate_at = addresses or []
        return compiled(*arguments)

    return checked


def _restore_checkpoints(module: GraphModule) -> None:
    """A captured checkpoint leaves it to the partitioner to repeat random numbers, so on its own it would draw anew."""
    for part in module.modules():
        if isinstance(part, GraphModule):
            for node in part.graph.find_nodes(op="call_function", target=private("captured_checkpoint")):
                node.target, node.kwargs = checkpoint, {"use_reentrant": False}
            part.recompile()


def _shares_storage(tensors: Sequence[Tensor], recorded: Sequence[int]) -> bool:
    """Autograd records these updates after the graph has run, and then refuses any saved view of that storage."""
    storages = [tensor.untyped_storage() for tensor in tensors]
    return any(storages.count(storages[k]) > 1 for k in recorded)


def _has_memory(x: Any) -> bool:
    is_plain = isinstance(x, Tensor) and type(x).__torch_dispatch__ is Tensor.__torch_dispatch__
    return is_plain and x.layout is torch.strided and not (x.is_nested or x.is_meta) and private("has_storage")(x)


def _twin(x: Tensor, example: Tensor) -> Tensor:
    """Dynamo's example has the symbolic sizes, but autograd has seen the graph's updates of it."""
    shape, strides = example.shape, example.stride()
    is_leaf = x.is_leaf
    with private("fake_mode")(), torch.enable_grad():
        twin = torch.empty_strided(shape, strides, dtype=x.dtype, device=x.device)
        twin.requires_grad_(x.requires_grad)
        return twin if is_leaf else _Computed.apply(twin)


class _Computed(torch.autograd.Function):
    """Gives a fake tensor that is not a leaf, so that it may be updated, and that has the strides of its argument."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor) -> Tensor:
        return leaf.new_empty_strided(leaf.shape, leaf.stride())
