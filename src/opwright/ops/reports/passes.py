"""Forward and backward for one call, compiled but not run, with a name for each buffer."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from opwright.compiler.executable import Executable
from opwright.compiler.kernels import CompiledKernel, CompiledNest
from opwright.compiler.lock import COMPILING
from opwright.compiler.plans import Request
from opwright.compiler.workload import Workload, workloads_of, written_slots
from opwright.ir import lineage
from opwright.ir.definitions import Define, Definition, Input, Program, definitions_under
from opwright.ir.expressions import const
from opwright.ir.index import index
from opwright.ir.kernel.steps import Convolve, OpaqueStep, Repeat
from opwright.ir.loops import repeated_leaves
from opwright.ir.node import rewrite
from opwright.ir.sizes import Sizes, SizeValues
from opwright.ops.calls.complex_tensors import real_views
from opwright.ops.calls.instance import Derivative, Instance, Training
from opwright.ops.calls.traces import ResolvedCall
from opwright.ops.calls.updates import in_place_instance
from opwright.ops.reports.naming import Label, Labels, distinct, forward_labels, input_names, spread, with_gradients
from opwright.plan.split_reductions import Partials
from opwright.target import Target
from opwright.trace.body import Body

_META = torch.device("meta")


@dataclass(frozen=True)
class Pass:
    """A compiled program: forward, backward, or the first trip of a loop in either."""

    request: Request
    executable: Executable
    values: SizeValues
    names: list[str]  # by slot
    originals: Mapping[Definition, Definition]  # from the planner's definitions to the trace's and their gradients
    loops: dict[int, "Chunks"] = field(default_factory=dict)  # by the number of the step

    def headline(self, number: int) -> str:
        step = self.executable.steps[number]
        if isinstance(step, CompiledKernel):
            kind, written = str(step.schedule.strategy), [write.buffer.slot for write in step.kernel.writes]
            read = sorted(buffer.slot for buffer in step.kernel.sources if buffer.slot not in written)
        elif not isinstance(step, OpaqueStep):
            planned = self.executable.plan.steps[number]
            kind, written = "Sweep" if isinstance(step, CompiledNest) else "Sweep of launches", written_slots(planned)
            read = sorted(set(step.slots).difference(written))
            written = [slot for slot in written if slot in self.executable.plan.slots.values()]
        else:
            read, written = ([tensor.slot for tensor in side] for side in (step.operands, step.results))
            library = "PyTorch's convolution" if isinstance(step, Convolve) else "PyTorch's BLAS"
            kind = str(self.loops.get(number, library))
        given, made = (", ".join(self.names[slot] for slot in dict.fromkeys(side)) for side in (read, written))
        return f"{kind}: {given or 'nothing'} -> {made}"

    def workloads(self, number: int) -> Iterator[Workload]:
        """A step's own, or for a loop those of its body's steps over all the trips."""
        if (loop := self.loops.get(number)) is None:
            yield from workloads_of(self.executable, number, self.values)
            return
        for inner in range(len(loop.body.executable.steps)):
            for work in loop.body.workloads(inner):
                yield replace(work, operations=loop.scaled(work.operations), bytes=loop.scaled(work.bytes))

    @property
    def launches(self) -> int:
        own = sum(times.evaluate(self.values) for _, times in repeated_leaves(self.executable.steps))
        return own + sum(loop.trips * loop.body.launches - 1 for loop in self.loops.values())


@dataclass(frozen=True)
class Chunks:
    body: Pass
    rows: int
    step: int

    @property
    def trips(self) -> int:
        return -(-self.rows // self.step)

    def scaled(self, count: int) -> int:
        """From the first trip to them all. The last may be shorter."""
        return count * self.rows // self.step

    def __str__(self) -> str:
        return f"Loop over {self.rows} rows, in {self.trips} trip{'s' * (self.trips != 1)} of {self.step}"


class Report:
    """Backward is for the inputs that require a gradient, or for all that could if none does and none is updated."""

    def __init__(self, body: Body, call: ResolvedCall, target: Target) -> None:
        self.inputs = [torch.empty((), dtype=torch.int64) if t is None else t for t in real_views(call.inputs)]
        self.input_names = input_names(body, call)
        self.training: Training | None = None
        self.derivative: Derivative | None = None
        self.passes: dict[str, Pass] = {}
        self._target = target
        wanted = tuple(tensor.requires_grad for tensor in self.inputs)
        self.updates = call.trace.updates
        if self.updates:
            wanted = tuple(flag and torch.is_grad_enabled() for flag in wanted)
        elif not any(wanted):
            wanted = tuple(tensor.is_floating_point() for tensor in self.inputs)
        with COMPILING:
            self.labels = forward_labels(call, self.input_names)
            if any(call.instance.differentiable(wanted)):
                self._train(call.instance.training(wanted))
            else:
                self._add_forward(call.instance)

    def _add_forward(self, instance: Instance) -> None:
        program = instance.program
        if self.updates is None:
            return self._add("forward", instance, self.inputs, program.inputs)
        originals = {new: old for old, new in self.updates.renaming(program).items()}
        names = [f"new {self.input_names[slot]}" for slot in self.updates.slots]
        names += [str(self.labels.get(tensor, "saved")) for tensor in program.outputs[len(names) :]]
        in_place = in_place_instance(self.updates, instance, self.inputs)
        self._add("forward", in_place, self.inputs, program.inputs, originals, names, keeps_names=True)

    def _train(self, training: Training) -> None:
        program, residuals = training.instance.program, training.residuals
        derivative = training.instance.backward(training.wanted, training.differentiable, residuals)
        self.training, self.derivative = training, derivative
        given = [n for n, flag in enumerate(training.differentiable) if flag]
        directions = {n: Input(len(program.inputs) + n, out.shape, out.dtype) for n, out in enumerate(program.outputs)}
        stood_for = [*(program.inputs[n] for n in derivative.kept), *residuals.saved, *(directions[n] for n in given)]
        backward = derivative.instance.program
        originals = rewrite(backward.outputs, given=dict(zip(backward.inputs, stood_for, strict=True)))
        gradients = [originals[output] for output in backward.outputs]

        # Where forward takes the gradients, it does so for a cotangent of 1, and backward scales them.
        ones = {n: Define(out.shape, const(1, out.dtype)) for n, out in enumerate(program.outputs) if n in given}
        cotangents = [(ones if residuals.scaling else directions)[n] if n in given else None for n in directions]
        wanted = [tensor for tensor in program.inputs if training.wanted[tensor.slot]]
        names = [f"grad({name})" for name, flag in zip(self.input_names, derivative.present, strict=True) if flag]
        ends: Labels = {directions[n]: Label(f"grad({self.labels[program.outputs[n]]})", True) for n in given}
        if residuals.scaling:
            ends |= {unit: Label(f"unscaled {name}", True) for unit, name in zip(residuals.saved, names, strict=True)}
        ends = {gradient: Label(name, True) for gradient, name in zip(gradients, names, strict=True)} | ends
        self.labels = spread(gradients, with_gradients(ends | self.labels, program.outputs, cotangents, wanted))

        self._add_forward(training.forward)
        results, count = training.forward.empty_outputs(self.inputs, _META), len(program.outputs)
        tensors = [*(self.inputs[slot] for slot in derivative.kept), *results[count:], *(results[n] for n in given)]
        instance = derivative.instance.in_place if residuals.scaling else derivative.instance
        self._add("backward", instance, tensors, stood_for, originals, names)

    def _add(
        self,
        title: str,
        instance: Instance,
        tensors: Sequence[torch.Tensor],
        inputs: Sequence[Definition],
        originals: Mapping[Any, Any] | None = None,
        outputs: Sequence[str] = (),
        keeps_names: bool = False,  # of the inputs that outputs are written over
    ) -> None:
        program = instance.program
        originals = {tensor: (originals or {}).get(tensor, tensor) for tensor in program.definitions}
        names = [str(self.labels.get(tensor, "saved")) for tensor in inputs]
        names += outputs or [str(self.labels.get(tensor, "saved")) for tensor in program.outputs]
        names = distinct(names)
        for position, slot in enumerate(instance.into):
            if slot is not None:
                names[slot] = f"{names[slot if keeps_names else len(inputs) + position]} in place"
        request, values = Request.of(program, instance.values, tensors, self._target, instance.into)
        self.passes[title] = self._compiled(request, values, names, originals)

    def _compiled(self, request: Request, values: SizeValues, names: list[str], originals: dict[Any, Any]) -> Pass:
        """`names` are those of the inputs and outputs."""
        with lineage.recording(originals):
            executable = request.compile(Sizes(values))
        slots = executable.plan.slots
        planned = definitions_under(slots)
        labels = {t: self.labels[originals[t]] for t in planned if originals.get(t) in self.labels}
        labels = spread(slots, {t: Label(names[slot], True) for t, slot in slots.items() if slot < len(names)} | labels)
        temporaries = {slot: _text(tensor, labels) for tensor, slot in slots.items()}
        given = len(names)
        names = names + distinct([*names, *(temporaries.get(t.slot, "state") for t in executable.temporaries)])[given:]
        compiled = Pass(request, executable, values, names, originals)
        for number, step in enumerate(executable.steps):
            if isinstance(step, Repeat):
                rows = step.rows.evaluate(values)
                first = min(rows, step.step.evaluate(values))
                [(inner, sizes)] = request.of_trips(replace(step, rows=index(first)), values)
                own = [names[tensor.slot] for tensor in (*step.results, *step.operands, *step.results)]
                body = self._compiled(inner, sizes, own, _without_inputs(originals, step.body))
                compiled.loops[number] = Chunks(body, rows, first)
        return compiled


def _without_inputs(originals: dict[Any, Any], body: Program) -> dict[Any, Any]:
    """A body's input may look like one of the program around it."""
    return {new: old for new, old in originals.items() if new not in body.inputs}


def _text(tensor: Definition, labels: Labels) -> str:
    if isinstance(tensor, Partials):
        return f"splits of {_text(tensor.of, labels)}"
    return str(labels.get(tensor, "tmp"))
