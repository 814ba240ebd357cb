"""Warning once about an op that is traced again and again, or whose long loop stays unrolled, and saying why."""

import itertools
import warnings

from opwright.ir.expressions import Scalar
from opwright.ir.node import Node, postorder
from opwright.trace.body import Body
from opwright.trace.context import size_symbol
from opwright.trace.state import State
from opwright.trace.tracer import Trace
from opwright.trace.trees import Structure, flatten, leaves_of, unflatten

_WARN_AFTER = 64  # traces


class Recompiles:
    def __init__(self, body: Body, name: str) -> None:
        self._body = body
        self._name = name
        self._count = 0
        self._has_told_of_loop = False
        self._last: tuple[Structure, State, Trace] | None = None

    def note(self, structure: Structure, state: State, trace: Trace) -> None:
        if trace.why_unrolled and not self._has_told_of_loop:
            self._has_told_of_loop = True
            warnings.warn(f"{trace.why_unrolled}. The op {self._name} will be slow to compile.", stacklevel=9)
        self._count += 1
        if self._count == _WARN_AFTER:
            warnings.warn(
                f"the op {self._name} has been compiled {_WARN_AFTER} times, most recently because of a change in "
                f"{self._cause(structure, state, trace)}. "
                "Pass values that vary as floats or tensors, and keep them out of Python's own maths.",
                stacklevel=9,
            )
        self._last = (structure, state, trace) if self._count == _WARN_AFTER - 1 else None

    def _cause(self, structure: Structure, state: State, trace: Trace) -> str:
        assert self._last is not None
        old_structure, old_state, old_trace = self._last
        if structure != old_structure:
            now, before = self._body.statics(structure), self._body.statics(old_structure)
            changed = [n for n in now if flatten(now[n], [], None) != flatten(before[n], [], None)]
            return f"the argument `{changed[0]}`" if changed else "its arguments"
        if state is not old_state:
            change = old_state.first_change()
            return f"`{change}`, which it reads" if change else "the state that it reads"
        asked = _newly_asked(trace, old_trace)
        args, kwargs = unflatten(structure, map(_TensorSlot, itertools.count()), map(Scalar, itertools.count()))
        for name, value in self._body.bind(args, kwargs).arguments.items():
            for leaf in leaves_of(value):
                if isinstance(leaf, Scalar) and leaf in asked:
                    return f"the argument `{name}`, which it uses as a Python number"
                if isinstance(leaf, _TensorSlot) and _has_changed(leaf, trace, old_trace, asked):
                    return f"the shape or dtype of the argument `{name}`"
        return "the device, autocast, or the shape of a tensor that it reads"


class _TensorSlot(int):
    """Stands for a tensor."""


def _newly_asked(trace: Trace, old: Trace) -> set[Node]:
    """The sizes and floats in the guards that the old trace lacked, or answered otherwise."""
    questions: list[Node] = [size for (_, size), _ in trace.guards.guards.items() - old.guards.guards.items()]
    questions += [condition for condition, _ in trace.float_guards.items() - old.float_guards.items()]
    asked = set(postorder(questions))
    for size, formula in reversed(list(trace.derived.items())):
        asked.update(postorder([formula]) if size in asked else ())
    return asked


def _has_changed(slot: int, trace: Trace, old: Trace, asked: set[Node]) -> bool:
    rank = len(trace.program.inputs[slot].shape)
    return trace.kinds[slot] != old.kinds[slot] or any(size_symbol(slot, dim) in asked for dim in range(rank))
