"""A plain `torch.compile(model)`. Inductor generates no OpenCL, so the device's graphs go to Opwright's back end."""

from collections.abc import Sequence
from typing import Any

from torch.fx import GraphModule

from opwright.ocl.torch_internals import private, replace
from opwright.trace.trees import tensors_of


def _compile(wrapper: Any, module: GraphModule, inputs: Sequence[Any], **options: Any) -> Any:
    values = [node.meta.get("example_value") for node in module.graph.nodes]
    if not any(tensor.device.type == "ocl" for tensor in tensors_of([*inputs, *values])):
        return private("compile_with_inductor")(wrapper, module, inputs, **options)
    from opwright.dynamo.backend import compile_graph  # it imports Dynamo, which takes seconds

    return compile_graph(module, inputs)


replace("compile_with_inductor", _compile)
