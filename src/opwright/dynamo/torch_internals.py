"""Every private PyTorch name that the `torch.compile` back end uses."""

import importlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import torch
from torch.fx import Graph, Node

from opwright.errors import OpwrightError

NAMES = {
    "aot_autograd": "torch._dynamo.backends.common:aot_autograd",
    "captured_checkpoint": "torch._higher_order_ops.wrap:tag_activation_checkpoint",
    "cse": "torch._functorch.compile_utils:fx_graph_cse",
    "fake_mode": "torch._guards:detect_fake_mode",
    "fma": "torch._inductor.inductor_prims:fma",
    "has_storage": "torch._C:_has_storage",
    "min_cut": "torch._functorch.partitioners:min_cut_rematerialization_partition",
    "overload": "torch._ops:OpOverload",
    "settings": "torch._functorch:config",
    "tracing_context": "torch._guards:TracingContext",
}


@cache
def private(key: str) -> Any:
    module, name = NAMES[key].split(":")
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError):
        raise OpwrightError(
            f"PyTorch {torch.__version__} has no {module}.{name}, which the torch.compile back end needs. "
            "Use a release that Opwright supports."
        ) from None


def schema_of(target: Any) -> torch.FunctionSchema | None:
    """None for anything but an operator's overload."""
    return target._schema if isinstance(target, private("overload")) else None


def captured_example(node: Node) -> torch.Tensor | None:
    """The fake tensor that Dynamo traced a node with."""
    return node.meta.get("example_value")


def updated_inputs(count: int) -> dict[int, bool]:
    """Which of the captured graph's `count` inputs it writes to, and whether autograd records that write.

    This is known while the forward graph is being compiled.
    """
    context = private("tracing_context").try_get()
    infos = context.fw_metadata.input_info if context else []
    updated = {n: info.mutation_type.name == "MUTATED_OUT_GRAPH" for n, info in enumerate(infos) if info.mutates_data}
    if updated and len(infos) != count:  # a tensor subclass has been taken apart, so the positions do not match
        return dict.fromkeys(range(count), False)
    return updated


def updated_afterwards(joint: Graph) -> list[Node]:
    """The inputs whose new values the joint graph returns, for AOTAutograd to write when forward has run."""

    def whole(role: Any) -> Any:  # of a tensor subclass, and not of one of its parts
        return whole(role.base) if hasattr(role, "base") else role

    results = map(whole, joint.output_node().meta["desc"])
    updated = [role.mutated_input for role in results if hasattr(role, "mutated_input")]
    return [node for node in joint.find_nodes(op="placeholder") if whole(node.meta["desc"]) in updated]


def allowing_random_checkpoints(captured: Graph) -> AbstractContextManager[Any]:
    """A pass for graphs that hold their own backward refuses a draw in a checkpoint, even in a graph without one."""
    name, settings = "remat_using_tags_for_fwd_loss_bwd_graph", private("settings")
    has_backward = any(x.target is torch.autograd.grad or "phase" in x.meta.get("custom", ()) for x in captured.nodes)
    return settings.patch({name: False} if hasattr(settings, name) and not has_backward else {})


def taking_a_list(function: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    """AOTAutograd then hands over its only references to the arguments, so each is freed after its last use."""

    def boxed(arguments: list[Any]) -> Any:
        return function(arguments)

    boxed._boxed_call = True  # type: ignore[attr-defined]
    return boxed


def formula_of(number: Any) -> Any:
    """A symbolic number as a SymPy expression, or as an int if it is known. This adds no guard."""
    if not isinstance(number, torch.SymInt):
        return number
    return int(number.node.expr) if number.node.expr.is_number else number.node.expr


def example_of(number: Any) -> Any:
    """A number's value in the call that is being compiled, or None if it depends on data. This adds no guard."""
    return number.node.hint if isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool) else number
