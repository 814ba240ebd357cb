"""Compiling each graph once, whatever calls it, into the steps whose results some caller uses."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from opwright.backends.selection import back_end_for
from opwright.compiler.launcher import Launcher, fitted_plan, launcher_for
from opwright.compiler.plans import Request
from opwright.graph.core.composition import compose, input_for, stages
from opwright.graph.core.graphs import Graph, GraphNode, Tensor
from opwright.graph.core.nodes import Call, Compute, Conditional, has_effects
from opwright.graph.running.memory import PlannedTensor
from opwright.ir.definitions import Program


@dataclass(frozen=True)
class Kernels:
    """`launch` takes the floats, and then a buffer for each of `tensors`."""

    launch: Launcher
    floats: tuple[float, ...]
    tensors: tuple[Tensor, ...]
    writes: tuple[Tensor, ...]


Routine = list[Kernels | GraphNode]


class Routines:
    def __init__(self, main: Graph, device: torch.device) -> None:
        self._device = device
        self._wanted: dict[Graph, set[Tensor]] = defaultdict(set, {main: set(main.ir.variables)})
        self.temporaries: list[list[PlannedTensor]] = []  # those of each kernel
        self.of = {graph: self._compile(graph) for graph in reversed(main.reachable())}

    def _compile(self, graph: Graph) -> Routine:
        live = set(self._wanted[graph])
        routine: Routine = []
        for stage in reversed(stages(graph.nodes)):
            node = compose(stage, live) if isinstance(stage[0], Compute) else stage[0]
            if live.isdisjoint(node.writes) and not has_effects(node):
                continue
            if isinstance(node, Compute):
                routine.append(self._kernels(node))
            elif isinstance(node, Conditional):
                routine.append(
                    replace(node, branches=(self._call(node.branches[0], live), self._call(node.branches[1], live)))
                )
            else:
                routine.append(self._call(node, live) if isinstance(node, Call) else node)
            live.difference_update(node.writes)
            live.update(node.reads)
        return routine[::-1]

    def _call(self, node: Call, live: set[Tensor]) -> Call:
        """Notes what this call needs of its graph, which is compiled after all its callers."""
        callee = node.graph
        if node.count is None:
            node = replace(node, results=[(inner, outer) for inner, outer in node.results if outer in live])
        self._wanted[callee].update((callee.inputs[k] for k in node.modified), (inner for inner, _ in node.results))
        return node

    def _kernels(self, node: Compute) -> Kernels:
        tensors = tuple(dict.fromkeys(node.reads + node.writes))
        inputs = tuple(input_for(tensor, slot) for slot, tensor in enumerate(tensors))
        program = Program(inputs, node.program.outputs, node.program.budget, node.program.layouts)
        examples = [torch.empty(t.shape, dtype=t.dtype.as_pytorch(), device="meta") for t in tensors]
        into = tuple(map(tensors.index, node.writes))
        remaining = iter(self._temporaries(program, examples, into))

        def allocator(
            shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype
        ) -> Callable[[], torch.Tensor]:
            buffer = next(remaining)
            buffer.shape, buffer.strides, buffer.dtype = shape, strides, dtype
            return lambda: buffer.tensor

        launch = launcher_for(program, {}, examples, self._device, into, allocator)
        return Kernels(launch, node.floats, tensors, node.writes)

    def _temporaries(
        self, program: Program, examples: Sequence[torch.Tensor], into: tuple[int, ...]
    ) -> list[PlannedTensor]:
        """In order of first use, which is how the launcher asks for them and tells their shapes."""
        back_end = back_end_for(self._device)
        request, values = Request.of(program, {}, examples, back_end.target, into)
        buffers: dict[int, PlannedTensor] = {}
        for kernel in fitted_plan(request, values, back_end).steps:
            slots = [slot for slot in kernel.slots if slot >= len(program.inputs)]
            self.temporaries.append([buffers.setdefault(slot, PlannedTensor((), torch.uint8)) for slot in slots])
        return list(buffers.values())
