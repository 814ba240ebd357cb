"""Adding arithmetic to the current graph. The tracer runs each op once, and so gives its program and its shapes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from opwright.compiler.lock import COMPILING
from opwright.errors import TraceError
from opwright.graph import dtypes
from opwright.graph.core.composition import copying, spec_of_definition
from opwright.graph.core.context import get_current_graph
from opwright.graph.core.graphs import Tensor, View
from opwright.graph.core.nodes import Compute, Transfer
from opwright.graph.core.specs import TensorSpec
from opwright.graph.core.tensors import Constant, constant
from opwright.graph.core.variables import Variable
from opwright.graph.errors import mistake
from opwright.ir.apply import apply, input_shapes
from opwright.ir.definitions import Input, program
from opwright.ir.index import index
from opwright.ops.op import Op
from opwright.trace.body import Body
from opwright.trace.state import State
from opwright.trace.tracer import Settings, Trace, trace
from opwright.trace.trees import flatten, leaves_of, tree_map, unflatten

_SETTINGS = Settings(torch.device("cpu"), torch.float32, None)


def value_of(tensor: Any) -> Tensor:
    """The tensor as it is now, which for an alias is read from its base."""
    graph = get_current_graph()
    if not isinstance(tensor, Tensor):
        hints = {tuple: "Take one item of the tuple.", bool: "`==` is identity: compare values with ops.equal."}
        hint = hints.get(type(tensor), "Make one with constant or variable.")
        raise mistake(f"expected a graph tensor, but got {type(tensor).__name__}. {hint}")
    if tensor.graph is not graph:
        owner = f"another graph, {tensor.graph.name}" if tensor.graph.ir is graph.ir else "another graph's Ir"
        raise mistake(f"the tensor {tensor.name} belongs to {owner}, and not to {graph.name}. Pass it as an input.")
    if isinstance(tensor, Variable) and tensor.remote:
        raise mistake(f"the variable {tensor.name} is in a remote buffer. Use ops.remote_load and ops.remote_store.")
    if tensor.earlier:
        return tensor.earlier()
    return compute("view", tensor.view.read, *tensor.view.bases) if tensor.view else tensor


def compute(name: str, function: Callable[..., Any], *args: Any, seed: Tensor | None = None) -> Any:
    """Adds `function(*args)`, which is written in PyTorch. It draws its random numbers from the int64 `seed`."""

    def traced(examples: Any) -> tuple[Trace, list[Any], Sequence[float]]:
        tensors: list[torch.Tensor] = []
        floats: list[float] = []
        structure = flatten((examples, {}), tensors, floats)
        try:
            found = trace(Body(function), structure, tensors, floats, State(), (), _SETTINGS)
        except TraceError as error:  # it is located in this package, and not at the user's line
            raise ValueError(error.__context__ or error) from None
        return found, found.inputs(tensors, ()), floats

    return _record(name, traced, args, seed)


def record_call(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Adds an `@op` or one of PyTorch's functions. The Python state that it reads is fixed as it is now."""
    if not isinstance(function, Op):
        return compute(function.__name__, lambda args, kwargs: function(*args, **kwargs), tuple(args), dict(kwargs))

    def traced(examples: Any) -> tuple[Trace, list[Any], Sequence[float]]:
        call = function._resolve(*examples)
        if call.trace.updates:
            raise ValueError("in a graph an op cannot update its arguments. Return the new values, and assign them")
        if call.trace.forms is not None:
            raise ValueError("a graph has no complex tensors. Have the op take and return their real views")
        return call.trace, call.inputs, call.floats

    return _record(function.__name__, traced, (tuple(args), dict(kwargs)), None)


def _record(name: str, traced: Callable[[Any], tuple[Trace, list[Any], Any]], args: Any, seed: Tensor | None) -> Any:
    graph = get_current_graph()
    stood_for: dict[int, Tensor] = {}
    is_double = any(isinstance(item, Tensor) and item.dtype == dtypes.float64 for item in leaves_of(args))

    def example(item: Any) -> Any:
        item = constant(item, downcast=not is_double) if isinstance(item, np.ndarray) else item
        if not isinstance(item, Tensor):
            return item
        stand_in = torch.empty_strided(item.shape, [0] * item.rank, dtype=item.dtype.as_pytorch(), device="cpu")
        stood_for[id(stand_in)] = value_of(item)
        return stand_in

    examples = tree_map(example, args)
    with COMPILING, torch.autocast("cpu", enabled=False):
        try:
            found, inputs, floats = traced(examples)
        except (RuntimeError, IndexError, ValueError) as error:
            operands = " and ".join(str(tensor.spec) for tensor in stood_for.values())
            remedy = ". Use ops.cast to give it another dtype." if isinstance(error, NotImplementedError) else ""
            raise mistake(f"{name} of {operands}: {error}{remedy}") from None
        sizes = {size: index(value) for size, value in (found.sizes_for(inputs, floats) or {}).items()}
        shapes = input_shapes(found.program, sizes)
        fixed = [Input(t.slot, shape, t.dtype) for t, shape in zip(found.program.inputs, shapes, strict=True)]
        static = program(fixed, apply(found.program, fixed, sizes))
    captured = {id(item): item for item in inputs if item is not None and id(item) not in stood_for}
    stood_for |= {key: constant(tensor, tensor.dtype) for key, tensor in captured.items()}
    reads = tuple((seed or _fresh_seed()) if item is None else stood_for[id(item)] for item in inputs)
    writes = tuple(Tensor(graph, _sharded_like(spec_of_definition(output), reads), name) for output in static.outputs)
    graph.nodes.append(Compute(name, reads, writes, static, tuple(floats)))
    return unflatten(found.result, iter(writes), iter(()))


def _sharded_like(spec: TensorSpec, operands: Sequence[Tensor]) -> TensorSpec:
    """What is computed from a shard, and has its shape, is a shard too."""
    labels = (t.meta_shape for t in operands if t.meta_shape and t.shape == spec.shape)
    return TensorSpec(spec.shape, spec.dtype, next(labels, ()))


def labelled(fresh: Tensor, meta_shape: Sequence[int] | None) -> Tensor:
    """Sets the `meta_shape` of a tensor that nothing has used yet."""
    fresh.spec = TensorSpec(fresh.shape, fresh.dtype, meta_shape)
    return fresh


def _fresh_seed() -> Tensor:
    graph = get_current_graph()
    seed = Tensor(graph, TensorSpec((), dtypes.int64), "seed")
    graph.nodes.append(Transfer("random_seed", (), (seed,)))
    return seed


def assign(target: Tensor, value: Tensor) -> Tensor:
    """Updates `target` in place, and returns it."""
    value_of(target)
    if isinstance(target, Constant) or target.earlier:
        kind = "activation" if target.earlier else "constant"
        raise mistake(f"the {kind} {target.name} cannot be updated in place. Use a variable, or `a = a + b`.")
    if target.graph.is_called and target in target.graph.inputs and target not in target.graph.written():
        raise mistake(f"{target.graph.name} has been called already. Update its inputs before the first call.")
    if value.shape != target.shape or (value.dtype.is_floating_point and not target.dtype.is_floating_point):
        raise mistake(f"{target.name} is {target.spec}, so it cannot be updated in place to {value.spec}.")
    if value.dtype != target.dtype:
        value = compute("cast", lambda x: x.to(target.dtype.as_pytorch()), value)
    if target.view:
        updated = compute("update", target.view.write, *target.view.bases, value)
        for base, part in zip(target.view.bases, leaves_of(updated), strict=True):
            assign(base, part)
    else:
        target.graph.nodes.append(copying(value_of(value), target))
    return target


def alias(name: str, bases: Sequence[Tensor], read: Callable[..., Any], write: Callable[..., Any]) -> Tensor:
    """A tensor that follows updates of the `bases`, and passes its own on to them."""
    result = Tensor(get_current_graph(), compute(name, read, *bases).spec, f"{name}_")
    result.view = View(tuple(bases), read, write)
    return result


def graph_output(t: Tensor) -> None:
    """Makes `t` one more output of the current graph."""
    graph = get_current_graph()
    if graph is graph.main_graph:
        raise mistake("the main graph has no outputs. Use d2h_stream and ops.host_store.")
    if graph.is_called:
        raise mistake(f"{graph.name} has been called already. Add its outputs before the first call.")
    graph.outputs += (value_of(t),)
