"""Keeping values from the middle of a forward graph, for a graph that runs after it."""

from collections import defaultdict

from opwright.graph.core.composition import copying, stages
from opwright.graph.core.graphs import Graph, GraphNode, Tensor


class Tape:
    """What it adds to the graph changes no output, and is compiled only if some caller reads it."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.stages = stages(graph.nodes)
        self.writes = [{tensor for node in stage for tensor in node.writes} for stage in self.stages]
        self._last_write = {tensor: position for position, tensors in enumerate(self.writes) for tensor in tensors}
        self._inputs = set(graph.inputs)
        self._added: dict[int, list[GraphNode]] = defaultdict(list)

    def before(self, position: int, tensor: Tensor) -> Tensor:
        """A tensor that ends with the value that `tensor` has before this stage."""
        last = self._last_write.get(tensor, -1)
        if last < (0 if tensor in self._inputs else position):
            return tensor
        kept = Tensor(self.graph, tensor.spec, f"saved_{tensor.name}")
        self.add(position, copying(tensor, kept))
        return kept

    def add(self, position: int, node: GraphNode) -> None:
        self._added[position].append(node)

    def commit(self) -> None:
        ordered = ([*self._added[position], *stage] for position, stage in enumerate([*self.stages, []]))
        self.graph.nodes = [node for stage in ordered for node in stage]
