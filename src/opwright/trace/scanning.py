"""What `scan` means: a plain loop on real tensors, and one traced step on symbolic ones."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from opwright.ir.index import Index
from opwright.trace.complex import Complex, form_of, memory_of
from opwright.trace.nests import named_tensors, tensors_like, with_tensors
from opwright.trace.side_effects import held_by, refuse_side_effects
from opwright.trace.steps import Values, at_step, over_time
from opwright.trace.symbolic import Cell, Symbolic
from opwright.trace.trees import is_container
from opwright.trace.value import Value

StepFunction = Callable[[Any, Any], tuple[Any, Any]]
Tensors = Sequence[Any]


def scan(step: StepFunction, init: Any, xs: Any, dim: int, reverse: bool, may_widen: bool = False) -> tuple[Any, Any]:
    """With `may_widen` a carry may turn into float64, as any tensor may in the reference that `check` runs."""
    initials = [tensor for _, tensor in named_tensors(init, "init")]
    sequences = _time_first(xs, dim)
    first_y: list[Any] = []

    def flat_step(carries: Tensors, slices: Tensors) -> tuple[Tensors, Tensors]:
        result = step(with_tensors(init, carries), with_tensors(xs, slices))
        if not is_container(result) or type(result) is dict or len(result) != 2:
            raise TypeError("scan: the step must return a pair `(carry, y)`. Give None for a y that it does not have.")
        if not first_y:
            first_y.append(result[1])
            named_tensors(result[1], "y")  # which refuses any other leaf
        return tensors_like(result[0], init, "carry", may_widen), tensors_like(result[1], first_y[0], "y", may_widen)

    if isinstance(sequences[0], Symbolic):
        before = held_by(step)
        finals, ys = _traced(flat_step, initials, sequences, reverse)
        refuse_side_effects(before, held_by(step))
    else:
        finals, ys = _looped(flat_step, initials, sequences, reverse)
    if sequences[0].shape[0] == 0:  # no step was taken, but autograd must still find its way from the ys to `xs`
        nothing = sum(x.sum().real for x in sequences if x.is_floating_point() or x.is_complex())
        ys = [y + nothing if y.is_floating_point() or y.is_complex() else y for y in ys]
    ys = [y.movedim(0, dim if -y.ndim <= dim < y.ndim else 0) for y in ys]
    return with_tensors(init, finals), with_tensors(first_y[0], ys)


def mapped(function: Callable[..., torch.Tensor], sequences: Tensors) -> torch.Tensor:
    """`function` of each slice along the first dimension, stacked: a scan that carries nothing."""
    if not isinstance(sequences[0], Symbolic):
        return torch.vmap(function, randomness="different")(*sequences)
    return _traced(lambda _, slices: ((), [function(*slices)]), (), sequences, False)[1][0]


def _time_first(xs: Any, dim: int) -> list[torch.Tensor]:
    named = named_tensors(xs, "xs")
    if not named:
        raise ValueError("scan: `xs` holds no tensor, so there is no length. Give torch.arange(n) for n steps.")
    for name, x in named:
        if not -x.ndim <= dim < x.ndim:
            raise IndexError(f"scan: `{name}` has {x.ndim} dimensions, so it has no dimension {dim} to step along.")
        if x.shape[dim] != (length := named[0][1].shape[dim]):
            raise ValueError(
                f"scan: `{name}` has {x.shape[dim]} steps along dimension {dim}, but `{named[0][0]}` has {length}."
            )
    return [x.movedim(dim, 0) for _, x in named]


def _looped(step: StepFunction, carries: Tensors, sequences: Tensors, reverse: bool) -> tuple[Tensors, Tensors]:
    if not len(sequences[0]):
        _, ys = step(carries, [x.new_zeros(x.shape[1:]) for x in sequences])  # for their shapes
        return carries, [y.new_empty((0, *y.shape)) for y in ys]
    order, rows = slice(None, None, -1 if reverse else 1), []
    for slices in list(zip(*(x.unbind() for x in sequences), strict=True))[order]:
        carries, row = step(carries, slices)
        rows.append(row)
    return carries, [torch.stack(column) for column in zip(*rows[order], strict=True)]


def _traced(step: StepFunction, initials: Tensors, sequences: Tensors, reverse: bool) -> tuple[Tensors, Tensors]:
    device, xs = sequences[0].device, _values(sequences)
    yielded: list[Any] = []

    def symbolic(values: Values, likes: Tensors, cell: Callable[[Value], Cell]) -> Tensors:
        parts = iter(values)
        whole = [Complex.of(next(parts), next(parts)) if like.is_complex() else next(parts) for like in likes]
        return [Symbolic.of(cell(memory_of(value)), device, form_of(value)) for value in whole]

    def traced_step(carries: Values, position: Index) -> tuple[Values, Values]:
        slices = symbolic([at_step(x, position) for x in xs], sequences, Cell.given_to_step)
        nexts, ys = step(symbolic(carries, initials, Cell.given_to_step), slices)
        yielded.extend(ys)
        return _values(nexts), _values(ys)

    finals, stacked = over_time(xs[0].context, traced_step, _values(initials), xs[0].shape[0], reverse)
    return symbolic(finals, initials, Cell), symbolic(stacked, yielded, Cell)


def _values(tensors: Tensors) -> Values:
    """A complex tensor gives its two parts. A captured tensor becomes symbolic when it is first used."""
    whole = [(tensor if isinstance(tensor, Symbolic) else tensor.clone()).read() for tensor in tensors]
    return [part for value in whole for part in ((value.real, value.imag) if isinstance(value, Complex) else [value])]
