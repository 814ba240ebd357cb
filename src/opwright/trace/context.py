"""What one trace knows and has assumed about sizes and floats."""

import copy
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from opwright.ir.definitions import Definition, Input, Scatter
from opwright.ir.dtypes import FLOAT32, FLOAT64, INT64, DType
from opwright.ir.expressions import Const, Expr, Scalar
from opwright.ir.index import ONE, ZERO, Axis, Index, IndexLike, Shape, Size, index, never_negative
from opwright.ir.interpreter import evaluate
from opwright.ir.node import Node, postorder, rewrite
from opwright.ir.primitives import bitcast, eq
from opwright.ir.sizes import Sizes, SizeValues

_ASSUMPTIONS = ("values", "guards", "derived", "float_guards")


class Unsupported(Exception):
    """The body cannot be compiled. The tracer adds the user's file and line, and raises `TraceError`."""


@dataclass(frozen=True, eq=False)
class OpenStep:
    """The step of a loop over time, while it is traced."""

    position: Index
    length: Index
    variables: frozenset[Node]  # what stands for its position and its carries
    is_rolled: bool  # it is that of a Python loop, whose calls were made before it was opened


class TraceContext(Sizes):
    """Every dimension starts with a size of its own. Sizes that the body needs to be equal become one."""

    def __init__(self, floats: Sequence[float], default_dtype: DType, device_type: str = "cpu") -> None:
        super().__init__({})
        self.floats = floats
        self.default_dtype = default_dtype
        self.device_type = device_type  # a few operators save other things for backward on the CPU
        self.inputs: list[Input] = []
        self.derived: dict[Size, Index] = {}  # sizes that are no input's, and how to compute them
        self.float_guards: dict[Expr, bool] = {}
        self.patches: dict[Definition, Scatter] = {}  # for what differs from another tensor only in a part
        self.seed: Definition | None = None
        self.random_draws = 0
        self.cotangents = 0  # how many placeholders gradient rules have taken
        self.steps: tuple[OpenStep, ...] = ()  # outermost first
        self.step_variables = 0  # how many numbers they have taken
        self.stand_ins: list[weakref.ref[Any]] = []  # the symbolic numbers and tensors that the body was shown
        self.takes_complex = True
        self.tape: Any = None  # of the body's calls, while it runs
        self.has_ended = False
        self.is_in_backward = False
        self.has_nonlinear_backward = False
        self.has_met_compiled_code = False
        self._replaced: dict[Node, Index] = {}
        self._in_replacements: set[Node] = set()
        self._canonical: dict[IndexLike, Index] = {}  # under those replacements

    def add_input(self, shape: Iterable[int], dtype: DType) -> Input:
        slot, extents = len(self.inputs), []
        for dim, extent in enumerate(shape):
            self.values[size_symbol(slot, dim)] = extent
            extents.append(index(size_symbol(slot, dim) if extent > 1 else extent))
        self.inputs.append(Input(slot, tuple(extents), dtype))
        return self.inputs[-1]

    @contextmanager
    def tracing_backward(self) -> Iterator[None]:
        """For a backward that the user wrote. It is traced with forward, and runs later, or never."""
        outer, self.is_in_backward = self.is_in_backward, True
        try:
            yield
        finally:
            self.is_in_backward = outer

    def with_steps_as_axes(self, position: Index) -> Index:
        """No guard may ask about a step's position, but one may ask about the ends of its range."""
        axes = [(step.position + 1, index(Axis(f"step{n}", step.length)) + 1) for n, step in enumerate(self.steps)]
        return rewrite([position], given={number.atom: axis for number, axis in axes if number.atom})[position]

    def precise(self, dtype: DType) -> DType:
        """The float type for a result that needs spare digits. On an accelerator float64 is slow, or missing."""
        return FLOAT64 if self.device_type == "cpu" or dtype.size == 8 else FLOAT32

    @property
    def runs_steps_in_kernels(self) -> bool:
        """Whether a recurrence is sure to need no launch for each step."""
        return self.device_type == "cpu"

    def canonical(self, size: IndexLike) -> Index:
        if (found := self._canonical.get(size)) is None:
            given = index(size)
            found = self._canonical[size] = self.resolved([given])[given] if given.constant is None else given
        return found

    def resolved(self, nodes: Iterable[Node]) -> dict[Any, Any]:
        return rewrite(nodes, given=self._replaced)

    def extent(self, size: IndexLike) -> Index:
        """A size for a new dimension. Like those of inputs, it is a constant if it is 0 or 1."""
        size = self.canonical(size)
        if never_negative(size - 2) or self.at_least(size, 2):
            return size
        value = self.hint(size)
        self.same(size, value)
        return index(value)

    def shape(self, sizes: Iterable[IndexLike]) -> Shape:
        shape = tuple(map(self.extent, sizes))
        if any((extent.constant or 0) < 0 for extent in shape):
            raise RuntimeError(f"Trying to create a tensor with a negative dimension: {self.hints(shape)}")
        return shape

    def hint(self, size: IndexLike) -> int:
        return int(size) if isinstance(size, int) else super().hint(size)

    def hints(self, shape: Iterable[IndexLike]) -> list[int]:
        return [self.hint(extent) for extent in shape]

    def same(self, a: IndexLike, b: IndexLike) -> bool:
        a, b = self.canonical(a), self.canonical(b)
        if a is b or not self.equal(a, b):
            return a is b
        # Later sizes give way to earlier ones, so that the result does not depend on which side is which.
        lone = [(size.atom, other) for size, other in ((a, b), (b, a)) if isinstance(size.atom, Size)]
        lone = lone or _solutions(a - b)
        for size, other in sorted(lone, key=lambda pair: -list(self.values).index(pair[0])):
            if self.hint(other) > 0 and size not in rewrite([other]):
                self._replace(size, other)
                break
        return True

    def same_shape(self, a: Sequence[IndexLike], b: Sequence[IndexLike]) -> bool:
        return len(a) == len(b) and all(map(self.same, a, b))

    def named(self, formula: Index) -> Index:
        """A new size, which each call computes by a formula that is never less than 1."""
        size = Size(f"derived{len(self.derived)}")
        self.derived[size], self.values[size] = formula, self.hint(formula)
        return index(size)

    def floor_div(self, dividend: IndexLike, divisor: IndexLike, prefer_last: bool = False) -> Index:
        """An exact division by `d` rewrites one size as `d` times a new one, so the quotient stays a polynomial."""
        dividend, divisor = self.canonical(dividend), self.canonical(divisor)
        if not self.at_least(divisor, 1):
            return index(self.fix(dividend) // self.fix(divisor))
        if dividend.divided(divisor)[1] is not ZERO and len(dividend.terms) == len(divisor.terms) == 1:
            (atoms, _), (below, scale) = dividend.terms[0], divisor.terms[0]
            factor = Index.build((([atom for atom in below if atom not in atoms], scale),))
            known = list(self.values)
            sizes = sorted((a for a in atoms if isinstance(a, Size) and a not in below), key=known.index)
            for size in reversed(sizes) if prefer_last else sizes:
                if factor is not ONE and self.equal(index(size) % factor, 0):
                    self._replace(size, factor * self.named(index(size) // factor))
                    return self.canonical(dividend) // divisor
        return dividend // divisor

    def number(self, expr: Expr) -> Any:
        """The value of a scalar expression in this call, unguarded."""
        return expr.value if isinstance(expr, Const) else _evaluate(expr, self.values, self.floats)

    def holds(self, condition: Expr | bool) -> bool:
        if isinstance(condition, Expr) and not isinstance(condition, Const):
            return self.float_guards.setdefault(condition, bool(self.number(condition)))
        return bool(condition.value if isinstance(condition, Const) else condition)

    def static(self, value: Any) -> Any:
        """A symbolic number as a Python one, which the trace then holds for alone."""
        if isinstance(value, Index):
            return self.fix(value)
        if not isinstance(value, Expr):
            return value
        number = self.number(value)
        self.holds(eq(bitcast(value, INT64), int(np.float64(number).view(np.int64))))
        return number

    def fix_all(self, nodes: Iterable[Node]) -> None:
        """The trace then holds only for this call's value of each size in them."""
        for node in postorder(nodes):
            if isinstance(node, Size) and node in self.values:
                self.fix(node)

    def fixed_sizes(self) -> dict[Size, int]:
        """Those that have this call's value in every call that the trace holds for."""
        zeros = [zero for (is_equality, zero), answer in self.guards.items() if is_equality and answer]
        alone = {zero.terms[0][0] for zero in zeros if len(zero.children) == 1}
        fixed = [size for size in self.values if (size,) in alone or self.canonical(size).constant is not None]
        return {size: self.values[size] for size in fixed}

    def size_fixed_at(self, value: int) -> Index:
        """One of the fixed sizes with this value. It now stands for the others, and no number stands for it."""
        sizes = [size for size, own in self.fixed_sizes().items() if own == value]
        for size in sizes:
            self.fix(size)
        first, *others = sizes
        kept = {old: new for old, new in self._replaced.items() if old not in sizes or new.constant is None}
        self._replaced, self._canonical = kept, {}
        for size in others:
            self.same(size, first)
        return self.canonical(first)

    def fork(self) -> "TraceContext":
        """A copy, whose guards and sizes are its own."""
        other = copy.copy(self)
        for name in _ASSUMPTIONS:
            setattr(other, name, dict(getattr(self, name)))
        other._canonical = {}
        return other

    def go_back_to(self, fork: "TraceContext") -> None:
        """A trace may hold the dicts, so they stay the same objects."""
        for name in _ASSUMPTIONS:
            getattr(self, name).clear()
            getattr(self, name).update(getattr(fork, name))
        self._replaced, self._canonical = fork._replaced, {}

    def forget(self, size: Size) -> bool:
        """Drop a size that no call gives. False if others have come to depend on it."""
        del self.values[size]
        return size not in postorder([*self.derived.values(), *self._replaced, *self._replaced.values()])

    def _replace(self, size: Node, value: Index) -> None:
        if size in self._in_replacements:
            updated = rewrite(self._replaced.values(), given={size: value})
            self._replaced = {old: updated[new] for old, new in self._replaced.items()}
        self._replaced = {**self._replaced, size: value}
        self._in_replacements.update(postorder([value]))
        self._canonical = {}


def _solutions(zero: Index) -> list[tuple[Size, Index]]:
    """What a size must be, if `zero` relates it to a number or to one other size, as in `x[:, 2:] - x[:, :2]`."""
    terms = [(atoms, scale) for atoms, scale in zero.terms if atoms]
    if len(terms) > 2 or any(len(atoms) > 1 or abs(scale) > 1 for atoms, scale in terms):
        return []
    return [(size, index(size) - zero * scale) for (size,), scale in terms if isinstance(size, Size)]


def size_symbol(slot: int, dim: int) -> Size:
    return Size(f"n{slot}_{dim}")


def float_guards_hold(guards: dict[Expr, bool], values: SizeValues, floats: Sequence[float]) -> bool:
    return all(bool(_evaluate(condition, values, floats)) == answer for condition, answer in guards.items())


def _evaluate(expr: Expr, values: SizeValues, floats: Sequence[float]) -> Any:
    return evaluate(expr, {**values, **{Scalar(slot): np.float64(value) for slot, value in enumerate(floats)}}).item()
