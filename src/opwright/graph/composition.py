"""Joining the programs of neighbouring ops into one, which the compiler then fuses or differentiates as a whole."""

from collections.abc import Container, Iterable, Sequence

from opwright.graph.nodes import Compute, Node
from opwright.graph.recording import input_for
from opwright.graph.tensor import Tensor
from opwright.ir.definitions import Definition, Input, Program
from opwright.ir.expressions import Scalar
from opwright.ir.index import index
from opwright.ir.node import postorder, rewrite


def stages(nodes: Iterable[Node]) -> list[list[Node]]:
    """Each run of arithmetic, and each other node alone."""
    found: list[list[Node]] = []
    for node in nodes:
        if not (found and isinstance(node, Compute) and isinstance(found[-1][0], Compute)):
            found.append([])
        found[-1].append(node)
    return found


def compose(nodes: Sequence[Node], wanted: Container[Tensor]) -> Compute:
    """One node that leaves the `wanted` tensors as the run would, and reads only what that takes."""
    inputs: dict[Tensor, Input] = {}
    assigned: dict[Tensor, Definition] = {}
    floats: dict[str, int] = {}  # equal numbers share a slot, so that equal definitions are one
    budget = 0
    for node in nodes:
        assert isinstance(node, Compute)
        given: dict[object, object] = {
            Scalar(slot): Scalar(floats.setdefault(value.hex(), len(floats))) for slot, value in enumerate(node.floats)
        }
        for declared, tensor in zip(node.program.inputs, node.reads, strict=True):
            given[declared] = assigned.get(tensor) or inputs.setdefault(tensor, input_for(tensor, len(inputs)))
        found = rewrite(node.program.outputs, given=given)
        assigned.update(zip(node.writes, (found[output] for output in node.program.outputs), strict=True))
        # Every tensor of the graph may be stored, and each op keeps its promise to store nothing larger.
        budget = max(budget, node.program.budget.evaluate({}))
    outputs = {tensor: definition for tensor, definition in assigned.items() if tensor in wanted}
    reached = set(postorder(outputs.values()))
    reads = tuple(tensor for tensor, declared in inputs.items() if declared in reached)
    renumbered = {inputs[tensor]: input_for(tensor, slot) for slot, tensor in enumerate(reads)}
    final = rewrite(outputs.values(), given=renumbered)
    results = tuple(final[definition] for definition in outputs.values())
    program = Program(tuple(renumbered.values()), results, index(budget), (None,) * len(results))
    return Compute("fused", reads, tuple(outputs), program, tuple(map(float.fromhex, floats)))
