"""A launch plan as straight-line Python.

A warm call is the whole cost of a small op, so a launcher is an allocation for each buffer, and a packing and a foreign
call for each kernel. Only numbers go into its text.
"""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import BuiltinFunctionType
from typing import Any

import torch

from opwright.backends.interface import AddressIn, Allocator, BackEnd, Detour, FloatIn, Invoke, Launcher, TensorIn
from opwright.backends.libraries import bind_convolution, bind_gemm, viewed
from opwright.compiler.script import Script
from opwright.ir.index import Index
from opwright.ir.kernel.steps import Convolve, Gemm, Repeat
from opwright.ir.loops import Counter, Trips
from opwright.ir.sizes import SizeValues
from opwright.runtime.counters import COUNTERS
from opwright.runtime.launch_plan import KernelLaunch, LaunchPlan, Step

_INFIX: dict[Any, str] = {
    operator.and_: "({} & {})",
    operator.or_: "({} | {})",
    operator.rshift: "({} >> {})",
    operator.eq: "({} == {})",
    operator.ne: "({} != {})",
    operator.getitem: "{}[{}]",
}


def generate_launcher(
    plan: LaunchPlan,
    values: SizeValues,
    back_end: BackEnd,
    detours: Sequence[Detour],
    allocator: Allocator | None,
    trips_of: Callable[[Repeat], Sequence[Launcher]],
) -> Launcher:
    """Each buffer is allocated just before its first use, and a temporary is dropped after its last."""
    script = _LaunchScript("launch", "floats", *(f"t{slot}" for slot in range(plan.inputs)))
    pending, launches = dict(plan.allocations), iter(back_end.bind(plan.kernels, values))

    def allocate(slots: Iterable[int]) -> None:
        for slot in slots:
            if layout := pending.pop(slot, None):
                empty = (allocator or back_end.allocator)(*layout.sizes(values), getattr(torch, layout.dtype.name))
                script.add(f"t{slot} = {script.name(empty)}()")

    def launch(step: KernelLaunch | Trips[KernelLaunch], counters: tuple[Counter, ...]) -> None:
        if isinstance(step, KernelLaunch):
            script.add(f"if status := {script.text(next(launches))}: {script.name(back_end.fail)}(status)")
            return
        with script.loop(partial(_floats_of_trips, step.count, counters, values)):
            script.count(step.body)
            for inner in step.body:
                launch(inner, (*counters, step.counter))

    for detour in detours:
        arguments = ", ".join(script.parameters)
        script.add(f"if {script.text(detour.condition)}: return {script.name(detour.launcher)}({arguments})")
    script.count(plan.steps)
    temporaries = plan.allocations.keys() - plan.outputs
    last_use = {slot: n for n, step in enumerate(plan.steps) for slot in step.slots if slot in temporaries}
    for n, step in enumerate(plan.steps):
        if isinstance(step, Convolve) and not allocator and step.results[0].slot in pending:
            del pending[step.results[0].slot]  # the library's own result takes the slot
            script.add(f"t{step.results[0].slot} = {script.text(bind_convolution(step, values))}")
        else:
            allocate(step.slots)
            if isinstance(step, KernelLaunch | Trips):
                launch(step, ())
            elif isinstance(step, Repeat):
                tensors = ", ".join(f"t{tensor.slot}" for tensor in (*step.results, *step.operands))
                script.add(f"for trip in {script.name(trips_of(step))}: trip(floats, {tensors})")
            elif isinstance(step, Convolve):
                script.add(
                    script.text(
                        Invoke(torch.Tensor.copy_, viewed(step.results[0], values), bind_convolution(step, values))
                    )
                )
            else:
                assert isinstance(step, Gemm)
                script.add(script.text(bind_gemm(step, values, back_end.blas_widens)))
        script.add(*(f"del t{slot}" for slot in step.slots if last_use.get(slot) == n))
    allocate(plan.outputs)
    script.add(f"return {script.text(list(map(TensorIn, plan.outputs)))}")
    return script.function()


def _floats_of_trips(
    count: Index, counters: Sequence[Counter], values: SizeValues, floats: Sequence[float]
) -> Iterator[tuple[float, ...]]:
    """Each trip adds its number to the floats, which end in the `counters` of the loops around."""
    around = dict(zip(reversed(counters), reversed(floats), strict=False))
    return ((*floats, trip + 1) for trip in range(count.evaluate({**values, **around})))


class _LaunchScript(Script):
    def __init__(self, name: str, *parameters: str) -> None:
        super().__init__(name, *parameters)
        self._addressed: set[int] = set()
        self._depth = 0  # of the loops that are open

    @property
    def _floats(self) -> str:
        return f"floats{self._depth or ''}"

    def add(self, *lines: str) -> None:
        super().add(*("    " * self._depth + line for line in lines))

    def count(self, steps: Iterable[Step]) -> None:
        self.add(f"{self.name(COUNTERS)}.launches += {sum(not isinstance(step, Repeat | Trips) for step in steps)}")

    @contextmanager
    def loop(self, floats_of_trips: Callable[..., Any]) -> Iterator[None]:
        self.add(f"for floats{self._depth + 1} in {self.name(floats_of_trips)}({self._floats}):")
        addressed, self._depth = set(self._addressed), self._depth + 1
        yield
        self._addressed, self._depth = addressed, self._depth - 1  # it may have no trips

    def text(self, argument: Any) -> str:
        match argument:
            case TensorIn(slot):
                return f"t{slot}"
            case FloatIn(slot):
                return f"{self._floats}[{slot}]"
            case AddressIn(slot) if slot in self._addressed:
                return f"p{slot}"
            case AddressIn(slot):
                self._addressed.add(slot)
                return f"(p{slot} := t{slot}.data_ptr())"
            case Invoke():
                texts = list(map(self.text, argument.arguments))
                infix = _INFIX.get(argument.function) if isinstance(argument.function, BuiltinFunctionType) else None
                return infix.format(*texts) if infix else f"{self.name(argument.function)}({', '.join(texts)})"
            case list():
                return f"({''.join(f'{self.text(item)}, ' for item in argument)})"
        return str(argument) if type(argument) is int else self.name(argument)
