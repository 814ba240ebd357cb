"""Optimiser steps as modules. Each builds the update of one variable, and `step` applies it to a tree of them."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from opwright.graph import dtypes, ops
from opwright.graph.building.recording import value_of
from opwright.graph.core.context import get_current_graph
from opwright.graph.core.graphs import Tensor
from opwright.graph.core.groupings import ReplicaGrouping
from opwright.graph.core.layouts import shards_of
from opwright.graph.core.names import NamedTensors, named_tensors
from opwright.graph.core.nodes import Call
from opwright.graph.core.tensors import TensorByRef
from opwright.graph.core.variables import Variable
from opwright.graph.errors import mistake
from opwright.graph.modules.factories import VariableFactory
from opwright.graph.modules.module import Module
from opwright.graph.ops import var_updates


class _Optimiser(Module):
    def __init__(self, **settings: float) -> None:
        super().__init__(cache=True)
        for name, value in settings.items():
            limit = 1 if name in ("momentum", "beta1", "beta2") else math.inf
            if isinstance(value, Tensor) or not 0 <= value < limit:
                hint = " Pass a tensor to `step` or `create_graph`." * (name == "lr")
                raise mistake(f"{name} must be a number from 0 to below {limit}, but got {value}.{hint}")
        self.lr = settings["lr"]
        self._states: WeakKeyDictionary[Tensor, NamedTensors] = WeakKeyDictionary()

    def step(self, variables: NamedTensors, grads: Any, lr: Tensor | None = None) -> NamedTensors:
        """Updates the variables, and returns their state, under their names. A later step goes on from that state.

        `grads` is a tree with the same names, a mapping from each variable, or in the order of `variables.tensors`.
        """
        state = NamedTensors()
        for variable, (name, gradient) in _paired(named_tensors(variables, "step"), grads).items():
            if value_of(gradient).shape != variable.shape:
                raise mistake(f"{name} has the shape {variable.shape}, but its gradient has {gradient.shape}.")
            arguments = [variable, gradient, *([] if lr is None else [lr])]
            factories, graph = self.create_graph(*arguments)
            if variable not in self._states or self._states[variable].keys() != sorted(factories.keys()):
                self._states[variable] = factories.map(partial(_laid_out_as, variable)).init(variable.name)
            state.insert(name, own := self._states[variable])
            graph.bind(own).call(*arguments)
        return state

    def _state(self, name: str, shape: tuple[int, ...], like: Tensor) -> Tensor:
        dtype = dtypes.float64 if like.dtype == dtypes.float64 else dtypes.float32
        return self.add_variable_input(name, partial(np.zeros, shape), dtype, by_ref=True)


def _laid_out_as(tensor: Tensor, state: VariableFactory) -> VariableFactory:
    """The state of a grouped or sharded variable differs between the replicas as the variable does."""
    if not isinstance(tensor, Variable) or not tensor.layout.is_split or state.shape != tensor.shape:
        return state
    zeros, shards = partial(np.zeros, tensor.shape_on_replica), tensor.layout.shards or 1
    return VariableFactory(zeros, state.dtype, state.name, True, tensor.replica_grouping, shards)


def _paired(variables: NamedTensors, grads: Any) -> dict[Tensor, tuple[str, Tensor]]:
    """Each variable's first name and its gradient. One that is tied under several names gets the sum of theirs."""
    named = variables.to_dict()
    if isinstance(grads, NamedTensors) or (isinstance(grads, Mapping) and all(isinstance(key, str) for key in grads)):
        by_name = named_tensors(grads, "step").to_dict()
    elif isinstance(grads, Mapping):
        named = {name: variable for variable, name in {v: name for name, v in reversed(named.items())}.items()}
        by_name = {name: grads[variable] for name, variable in named.items() if variable in grads}
    elif len(grads) == len(named):
        _require_order(sorted(named), grads)
        by_name = dict(zip(sorted(named), grads, strict=True))
    else:
        raise mistake(
            f"there are {len(grads)} gradients for {len(named)} variables. "
            "Give autodiff `grads_required=graph.args.tensors`."
        )
    if absent := [name for name in named if name not in by_name]:
        raise mistake(f"there is no gradient for {absent}.")
    pairs: dict[Tensor, tuple[str, Tensor]] = {}
    for name, variable in named.items():
        first, total = pairs.get(variable, (name, None))
        pairs[variable] = first, by_name[name] if total is None else total + by_name[name]
    return pairs


def _require_order(names: list[str], grads: Sequence[Tensor]) -> None:
    """By default a gradient graph gives them in the order that the variables were declared in, and shapes may agree."""
    sources = {
        outer: source.name
        for node in get_current_graph().nodes
        if isinstance(node, Call) and node.graph.gradient_of
        for (_, outer), source in zip(node.results, node.graph.gradient_of.outputs, strict=False)
    }
    given = [sources.get(gradient, "") for gradient in grads]
    if given != names and sorted(given) == names:
        raise mistake(
            f"these are the gradients of {given}, but must be in the order {names}. "
            "Give autodiff `grads_required=graph.args.tensors`."
        )


class SGD(_Optimiser):
    """The update of `torch.optim.SGD`."""

    def __init__(self, lr: float = 1e-3, momentum: float = 0.0, weight_decay: float = 0.0) -> None:
        super().__init__(lr=lr, momentum=momentum, weight_decay=weight_decay)
        self.momentum = momentum
        self.weight_decay = weight_decay

    def build(self, var: TensorByRef, grad: Tensor, lr: float | Tensor | None = None) -> None:
        if self.weight_decay:
            grad = ops.scaled_add(grad, var, b=self.weight_decay)
        if self.momentum:
            grad = ops.scaled_add_(self._state("velocity", var.shape, var), grad, a=self.momentum)
        var_updates.accumulate_(var, grad, -(self.lr if lr is None else lr))


class Adam(_Optimiser):
    """The update of `torch.optim.AdamW`, which without weight decay is that of `torch.optim.Adam`."""

    def __init__(
        self, lr: float = 1e-3, beta1: float = 0.9, beta2: float = 0.999, eps: float = 1e-8, weight_decay: float = 0.0
    ) -> None:
        super().__init__(lr=lr, beta1=beta1, beta2=beta2, eps=eps, weight_decay=weight_decay)
        self.beta1, self.beta2, self.eps = beta1, beta2, eps
        self.weight_decay = weight_decay

    def build(self, var: TensorByRef, grad: Tensor, lr: float | Tensor | None = None) -> None:
        first, second = self._state("first_order", var.shape, var), self._state("second_order", var.shape, var)
        state = first, second, self._state("step", (), var)
        update = _adam_update(var, grad, state, self.weight_decay, self.beta1, self.beta2, self.eps)
        var_updates.accumulate_(var, update, -(self.lr if lr is None else lr))


class AdamOptimizerStep(Module):
    """AdamW for one variable, or for one replica's shard of it, with the settings as arguments of `build`.

    The gradient is first divided by `loss_scaling`, and scaled down if `global_norm` is above `global_norm_max`.
    """

    def build(
        self,
        var: TensorByRef,
        grad: Tensor,
        replica_grouping: ReplicaGrouping | None = None,
        *,
        lr: float | Tensor,
        beta1: float | Tensor = 0.9,
        beta2: float | Tensor = 0.999,
        eps: float | Tensor = 1e-5,
        weight_decay: float | Tensor = 1e-2,
        first_order_dtype: dtypes.dtype = dtypes.float16,
        bias_correction: bool = True,
        loss_scaling: float | Tensor = 1,
        global_norm: Tensor | None = None,
        global_norm_max: float | Tensor | None = None,
    ) -> None:
        if global_norm is not None and global_norm_max is None:
            raise mistake("global_norm needs a global_norm_max to clip it to.")
        scale: Any = 1 / loss_scaling
        if global_norm is not None:
            scale = scale * global_norm_max / ops.maximum(global_norm, global_norm_max)
        if isinstance(scale, Tensor) or scale != 1:
            grad = ops.cast(grad, dtypes.float32) * scale
        shards = shards_of(var.spec, var.graph.ir.checked_grouping(replica_grouping)) if var.meta_shape else 1
        zeros = partial(np.zeros, var.meta_shape if shards > 1 else var.shape)
        first, second = (
            self.add_replica_sharded_variable_input(name, zeros, dtype, True, replica_grouping, shards)
            for name, dtype in (("first_order", first_order_dtype), ("second_order", dtypes.float32))
        )
        step = self.add_variable_input("step", lambda: 0, dtypes.float32, by_ref=True) if bias_correction else None
        ops.scaled_add_(var, _adam_update(var, grad, (first, second, step), weight_decay, beta1, beta2, eps), b=-lr)


def _adam_update(
    var: Tensor, grad: Tensor, state: Sequence[Any], decay: Any, beta1: Any, beta2: Any, eps: Any
) -> Tensor:
    first, second, step = state
    var_updates.accumulate_moving_average_(first, grad, beta1)
    var_updates.accumulate_moving_average_square_(second, grad, beta2)
    return var_updates.adam_updater(first, second, var, step, decay, beta1, beta2, eps)
