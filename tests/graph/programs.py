"""Running a function of graph tensors, or its gradient graph, on arrays."""

import numpy as np
import torch

import opwright.graph as popxl
from opwright.graph import ops


def normal(*shape):
    return torch.randn(shape).numpy()


def session_of(function, arrays, device="cpu"):
    ir = popxl.Ir()
    with ir.main_graph:
        loads = [popxl.host_load(array, array.dtype, "x") for array in arrays]
        results = function(*(tensor for _, _, tensor in loads))
        sinks = [popxl.host_store(t) for t in ([results] if isinstance(results, popxl.Tensor) else results)]
    return popxl.Session(ir, device), {stream: data for data, stream, _ in loads}, sinks


def evaluate(function, *arrays, device="cpu"):
    session, inputs, sinks = session_of(function, arrays, device)
    outputs = session.run(inputs)
    return [outputs[sink] for sink in sinks]


def weights_like(shape):
    """A cotangent whose elements all differ."""
    return np.cos(np.arange(np.prod(shape, dtype=int))).reshape(shape)


def with_gradients(function, recompute=False):
    """It gives the outputs, and then the gradients of the floating-point inputs."""

    def both(*tensors):
        forward = popxl.GraphWithNamedArgs(popxl.gir().create_graph(function, *tensors))
        backward = popxl.autodiff(forward)
        backward = popxl.recompute_graph(backward) if recompute else backward
        call = ops.call_with_info(forward.graph, *tensors)
        given = [popxl.constant(weights_like(t.shape), t.dtype) for t in call.outputs if t.dtype.is_floating_point]
        return [*call.outputs, *backward.call(*given, args=backward.grad_graph_info.inputs_dict(call))]

    return both


def in_pytorch(function, *arrays):
    """What `with_gradients` should give, in float64."""
    inputs = [
        torch.tensor(a, dtype=torch.float64, requires_grad=True) if a.dtype.kind == "f" else torch.tensor(a)
        for a in arrays
    ]
    outputs = function(*(tensor.clone() for tensor in inputs))
    outputs = [outputs] if isinstance(outputs, torch.Tensor) else list(outputs)
    floats = [tensor for tensor in inputs if tensor.requires_grad]
    total = sum((y * torch.tensor(weights_like(y.shape))).sum() for y in (*outputs, *(0 * x for x in floats)))
    return [t.detach().numpy() for t in (*outputs, *torch.autograd.grad(total, floats))]


def assert_all_close(actual, expected, tolerance=2e-5):
    assert [np.shape(array) for array in actual] == [np.shape(array) for array in expected]
    for got, wanted in zip(actual, expected, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance)
