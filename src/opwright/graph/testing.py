"""Running a module once on arrays, as the addons' `testing_utils` does."""

import inspect
from dataclasses import dataclass
from typing import Any

import numpy as np

from opwright.graph import dtypes
from opwright.graph.building.ir import Ir
from opwright.graph.core.graphs import Tensor
from opwright.graph.core.variables import variable
from opwright.graph.modules.module import Module
from opwright.graph.ops.shortcuts import host_store
from opwright.graph.running.session import Session


@dataclass(frozen=True)
class TensorInput:
    """An array that `run_module` passes as a tensor."""

    data: np.ndarray
    dtype: dtypes.dtype | None = None


def run_module(module: Module, *args: Any, weights: Any = None, **kwargs: Any) -> list[np.ndarray]:
    """The module's outputs on the CPU. `weights` is a function from its variables to a dictionary of their values."""

    def placed(item: Any) -> Any:
        return variable(item.data, item.dtype or item.data.dtype) if isinstance(item, TensorInput) else item

    with (ir := Ir()).main_graph:
        bound = inspect.signature(module.build).bind(*map(placed, args), **{k: placed(v) for k, v in kwargs.items()})
        factories, graph = module.create_graph(*bound.args, **bound.kwargs)
        tensors = [item for item in (*bound.args, *bound.kwargs.values()) if isinstance(item, Tensor)]
        streams = list(map(host_store, graph.bind(variables := factories.init()).call(*tensors)))
    session = Session(ir)
    session.write_variables_data(weights(variables) if weights else {})
    outputs = session.run()
    return [outputs[stream] for stream in streams]
