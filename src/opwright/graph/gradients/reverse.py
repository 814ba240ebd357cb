"""The gradient graph of a graph. The compiler's autodiff takes each run of arithmetic, and a call becomes a call."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from opwright.autodiff.transforms import backward_program
from opwright.compiler.lock import COMPILING
from opwright.graph.building.call_sites import CallSiteInfo
from opwright.graph.building.calls import call
from opwright.graph.building.recording import graph_output
from opwright.graph.core.composition import compose, copying, spec_of_definition
from opwright.graph.core.graphs import Graph, GraphNode, Tensor
from opwright.graph.core.nodes import Call, Collective, Compute, Conditional
from opwright.graph.errors import mistake
from opwright.graph.gradients.connections import ExpectedConnectionType, GradGraphInfo
from opwright.graph.gradients.tape import Tape
from opwright.graph.ops.shapes import init
from opwright.ir.definitions import Program
from opwright.ir.sizes import Sizes
from opwright.plan.residuals import choose_residuals


class Gradients:
    """Makes each gradient graph once, however many calls need it. `given` are ones that the user made."""

    def __init__(self, given: Mapping[Graph, GradGraphInfo]) -> None:
        self._given = given
        self._made: dict[Any, GradGraphInfo] = {}

    def derived(self, graph: Graph, provided: Sequence[Tensor], required: Sequence[Tensor]) -> GradGraphInfo:
        with COMPILING:
            graph.nodes = [part for node in graph.nodes for part in _unrolled(node, graph)]
            return _Sweep(self, graph, provided, required).run()

    def of_called(self, graph: Graph, provided: Sequence[Tensor], required: Sequence[Tensor]) -> GradGraphInfo:
        if graph in self._given:
            if absent := [tensor.name for tensor in required if tensor not in self._given[graph].outputs]:
                raise mistake(f"the gradient graph given for {graph.name} lacks {absent}. Add them to grads_required.")
            return self._given[graph]
        if graph.own_gradient:
            provided = [tensor for tensor in graph.outputs if tensor.dtype.is_floating_point]
        key = graph, tuple(provided), tuple(required)
        if key not in self._made:
            own = graph.own_gradient
            self._made[key] = own(provided, required) if own else self.derived(graph, provided, required)
        return self._made[key]


class _Sweep:
    """Goes backwards through the stages, holding the gradient of each tensor's value at that point."""

    def __init__(
        self, gradients: Gradients, forward: Graph, provided: Sequence[Tensor], required: Sequence[Tensor]
    ) -> None:
        self.gradients = gradients
        self.tape = Tape(forward)
        self.graph = forward.ir.create_empty_graph(f"{forward.name}_grad")
        self.info = GradGraphInfo(forward, self.graph)
        self.info.outputs = tuple(required)
        self.totals: dict[Tensor, Tensor] = {}
        self.provided = provided
        # The first stage at which each tensor depends on a required input.
        self.active = dict.fromkeys(required, 0)
        for position, stage in enumerate(self.tape.stages):
            for node in stage:
                if not self.active.keys().isdisjoint(node.reads):
                    for tensor in node.writes:
                        self.active.setdefault(tensor, position + 1)

    def run(self) -> GradGraphInfo:
        with self.graph:
            for output in self.provided:
                self._add(output, self.info.add_gradient_input(output))
            for position, stage in reversed(list(enumerate(self.tape.stages))):
                arrived = {t: self.totals.pop(t) for t in self.tape.writes[position] if t in self.totals}
                if any(self._is_active(tensor, position + 1) for tensor in arrived):
                    self._pull(position, stage, arrived)
            for tensor in self.info.outputs:
                graph_output(self.totals.get(tensor) or init(*tensor.spec))
        self.tape.commit()
        return self.info

    def _is_active(self, tensor: Tensor, position: int) -> bool:
        return tensor.dtype.is_floating_point and self.active.get(tensor, position + 1) <= position

    def _add(self, tensor: Tensor, gradient: Tensor) -> None:
        self.totals[tensor] = self.totals[tensor] + gradient if tensor in self.totals else gradient

    def _new_gradient(self, tensor: Tensor) -> Tensor:
        return Tensor(self.graph, tensor.spec, f"grad_{tensor.name}")

    def _pull(self, position: int, stage: list[GraphNode], arrived: dict[Tensor, Tensor]) -> None:
        match node := stage[0]:
            case Compute():
                self._arithmetic(position, stage, arrived)
            case Call():
                self._call(position, node, arrived)
            case Collective():
                gradient, given = self._new_gradient(node.reads[0]), arrived[node.writes[0]]
                self.graph.nodes.append(Collective(node.exchange.transpose, (given,), (gradient,), node.grouping))
                self._add(node.reads[0], gradient)
            case Conditional():
                raise mistake(f"{self.tape.graph.name} has a conditional, which has no gradient. Use ops.where.")

    def _arithmetic(self, position: int, stage: list[GraphNode], arrived: dict[Tensor, Tensor]) -> None:
        fused = compose(stage, arrived)
        program, wanted = fused.program, [self._is_active(tensor, position) for tensor in fused.reads]
        residuals = choose_residuals(program, wanted, Sizes({}), may_chunk=False)
        program, saved = program.with_memory(residuals.rule), residuals.saved
        derived = backward_program(program, wanted, [True] * len(fused.writes), saved)
        kept = tuple(Tensor(self.tape.graph, spec_of_definition(definition), "saved") for definition in saved)
        if saved:  # these are the run's own definitions, so it computes nothing twice
            saving = Program(program.inputs, saved, program.budget, (None,) * len(saved))
            self.tape.add(position, replace(fused, name="save_for_gradient", writes=kept, program=saving))
        values = [*(self.tape.before(position, fused.reads[slot]) for slot in derived.kept), *kept]
        reads = (*map(self.info.forward_value, values), *(arrived[tensor] for tensor in fused.writes))
        sources = [tensor for tensor, is_present in zip(fused.reads, derived.present, strict=True) if is_present]
        results = tuple(map(self._new_gradient, sources))
        self.graph.nodes.append(Compute("gradient", reads, results, derived.program, fused.floats))
        for tensor, gradient in zip(sources, results, strict=True):
            self._add(tensor, gradient)

    def _call(self, position: int, node: Call, arrived: dict[Tensor, Tensor]) -> None:
        callee, site = node.graph, CallSiteInfo(node, self.tape.graph)
        passed = dict(zip(callee.inputs, node.reads, strict=True))
        provided: dict[Tensor, Tensor] = {}
        for inner, outer in [*node.results, *((callee.inputs[k], node.reads[k]) for k in node.modified)]:
            if outer in arrived:
                provided[inner] = provided[inner] + arrived[outer] if inner in provided else arrived[outer]
        required = [inner for inner, outer in passed.items() if self._is_active(outer, position)]
        if not required:
            return
        info = self.gradients.of_called(callee, list(provided), required)
        arguments = {}
        for own, connection in info.connections.items():
            inner = connection.fwd_tensor
            if connection.connection_type is ExpectedConnectionType.FwdGrad:
                arguments[own] = provided.pop(inner) if inner in provided else init(*inner.spec)
            else:
                outer = self.tape.before(position + (inner not in passed), site.graph_to_parent(inner))
                arguments[own] = self.info.forward_value(outer)
        if provided:
            raise mistake(f"the gradient graph of {callee.name} takes no gradient for {[t.name for t in provided]}.")
        for inner, gradient in zip(info.outputs, call(info.graph, inputs_dict=arguments), strict=True):
            self._add(passed[inner], gradient)


def _unrolled(node: GraphNode, graph: Graph) -> list[GraphNode]:
    """A loop as a chain of calls, each of which can keep what its gradient needs."""
    if not isinstance(node, Call) or node.count is None:
        return [node]
    steps: list[GraphNode] = []
    carried, modified = node.reads[: len(node.results)], node.modified
    for _ in range(node.count):
        outputs = [Tensor(graph, inner.spec, inner.name) for inner in node.graph.outputs]
        results = list(zip(node.graph.outputs, outputs, strict=True))
        steps.append(Call(node.graph, (*carried, *node.reads[len(carried) :]), results, None, node.by_ref))
        steps += [copying(output, node.reads[k]) for k, output in enumerate(outputs) if k in modified]
        carried = tuple(node.reads[k] if k in modified else output for k, output in enumerate(outputs))
    return [*steps, *(copying(last, outer) for last, (_, outer) in zip(carried, node.results, strict=True))]
