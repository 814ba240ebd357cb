"""Joining the programs of neighbouring ops into one, which the compiler then fuses or differentiates as a whole."""

from collections.abc import Container, Iterable, Sequence

from opwright.compiler.lock import COMPILING
from opwright.graph.core.graphs import GraphNode, Tensor
from opwright.graph.core.nodes import Compute
from opwright.graph.core.specs import TensorSpec, spec_of
from opwright.ir.apply import apply
from opwright.ir.definitions import Definition, Input, MemoryRule, Program, program
from opwright.ir.dtypes import DTYPES
from opwright.ir.expressions import Scalar
from opwright.ir.index import index
from opwright.ir.node import postorder, rewrite


def stages(nodes: Iterable[GraphNode]) -> list[list[GraphNode]]:
    """Each run of arithmetic, and each other node alone."""
    found: list[list[GraphNode]] = []
    for node in nodes:
        if not (found and isinstance(node, Compute) and isinstance(found[-1][0], Compute)):
            found.append([])
        found[-1].append(node)
    return found


def compose(nodes: Sequence[GraphNode], wanted: Container[Tensor]) -> Compute:
    """One node that leaves the `wanted` tensors as the run would, and reads only what that takes."""
    inputs: dict[Tensor, Input] = {}
    assigned: dict[Tensor, Definition] = {}
    floats: dict[str, int] = {}  # equal numbers share a slot, so that equal definitions are one
    budget, is_settled = 0, False
    for node in nodes:
        assert isinstance(node, Compute)
        scalars = [Scalar(floats.setdefault(value.hex(), len(floats))) for value in node.floats]
        arguments = [assigned.get(t) or inputs.setdefault(t, input_for(t, len(inputs))) for t in node.reads]
        assigned.update(zip(node.writes, apply(node.program, arguments, scalars=scalars), strict=True))
        # Every tensor of the graph may be stored, and a gradient needs the same sums nested as its forward pass had.
        budget = max(budget, node.program.memory.allowance.evaluate({}))
        is_settled |= node.program.memory.is_settled
    outputs = {tensor: definition for tensor, definition in assigned.items() if tensor in wanted}
    reached = set(postorder(outputs.values()))
    reads = tuple(tensor for tensor, declared in inputs.items() if declared in reached)
    renumbered = {inputs[tensor]: input_for(tensor, slot) for slot, tensor in enumerate(reads)}
    final = rewrite(outputs.values(), given=renumbered)
    results = tuple(final[definition] for definition in outputs.values())
    fused = Program(
        tuple(renumbered.values()), results, MemoryRule(index(budget), None, is_settled, False), (None,) * len(results)
    )
    return Compute("fused", reads, tuple(outputs), fused, tuple(map(float.fromhex, floats)))


def spec_of_definition(definition: Definition) -> TensorSpec:
    return spec_of([extent.constant for extent in definition.shape], definition.dtype.name)


def input_for(tensor: Tensor, slot: int) -> Input:
    return Input(slot, tuple(map(index, tensor.shape)), DTYPES[tensor.dtype.name])


def copying(source: Tensor, target: Tensor) -> Compute:
    with COMPILING:
        value = input_for(source, 0)
        return Compute("copy", (source,), (target,), program([value], [value]))
