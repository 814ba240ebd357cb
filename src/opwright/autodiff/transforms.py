"""Whole programs made from programs: backward, tangent and batched."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from opwright.autodiff.reverse import gradients
from opwright.ir.batching import batched, repeated
from opwright.ir.convolutions import Convolution, expanded
from opwright.ir.definitions import (
    STORE_ANYTHING,
    Cotangent,
    Define,
    Definition,
    Input,
    Program,
    Scan,
    Scatter,
    defined,
    definitions_under,
)
from opwright.ir.dtypes import FLOAT64
from opwright.ir.expressions import Scalar, const
from opwright.ir.index import ZERO, Index
from opwright.ir.node import Node, postorder, rewrite
from opwright.ir.primitives import cast, detach
from opwright.ir.recurrences import Checkpoints, recurrences_in, resuming


@dataclass(frozen=True)
class Derived:
    """A derivative as a program. It takes the `kept` inputs, then any saved results, then the given directions."""

    program: Program
    kept: tuple[int, ...]
    present: tuple[bool, ...]  # for each derivative that could be asked for, whether it is among the outputs


def backward_program(
    forward: Program, wanted: Sequence[bool], given: Sequence[bool], saved: Sequence[Definition] = ()
) -> Derived:
    """The gradients of the `wanted` inputs from the cotangents of the `given` outputs."""
    cotangents = _directions(forward, forward.outputs, given)
    found = iter(_from_checkpoints(_gradients(forward.with_memory(STORE_ANYTHING), tuple(wanted), tuple(given)), saved))
    results = [(next(found) or _if_empty(tensor)) if wanted[tensor.slot] else None for tensor in forward.inputs]
    return _derived(forward, results, saved, cotangents, follow_inputs=True)


def tangent_program(forward: Program, given: Sequence[bool]) -> Derived:
    """The tangents of the outputs. Backward is linear in its cotangents, and this is its transpose."""
    cotangents = [Cotangent(-1 - k, output.shape, output.dtype) for k, output in enumerate(forward.outputs)]
    tangents = _directions(forward, forward.inputs, given)
    pulled = gradients(forward.outputs, cotangents, forward.inputs)
    pairs = [(result, tangent) for result, tangent in zip(pulled, tangents, strict=True) if result and tangent]
    pushed = gradients([pair[0] for pair in pairs], [pair[1] for pair in pairs], cotangents)
    zeros = {cotangent: Define(cotangent.shape, const(0, cotangent.dtype)) for cotangent in cotangents}
    known = rewrite(filter(None, pushed), given=zeros)
    return _derived(forward, [known.get(result) for result in pushed], (), tangents, follow_inputs=False)


def gradient_definitions(forward: Program, wanted: Sequence[bool]) -> list[Definition]:
    """The gradients of the `wanted` inputs, still in terms of the forward program's own definitions."""
    given = tuple(output.dtype.is_float for output in forward.outputs)
    return list(filter(None, _gradients(forward.with_memory(STORE_ANYTHING), tuple(wanted), given)))


def with_unit_gradients(forward: Program, wanted: Sequence[bool], position: int) -> tuple[Program, Derived]:
    """For a program whose one differentiable output, at `position`, is a single number.

    The first program also gives the gradients for a cotangent of 1, unrounded. The second takes those and the true
    cotangent, and scales them.
    """
    loss = forward.outputs[position]
    cotangents = [
        Define(loss.shape, const(1, loss.dtype)) if n == position else None for n in range(len(forward.outputs))
    ]
    inputs = [tensor for tensor in forward.inputs if wanted[tensor.slot]]
    found = zip(inputs, gradients(forward.outputs, cotangents, inputs, rounds=False), strict=True)
    units = {tensor: gradient for tensor, gradient in found if gradient}
    layouts = (*forward.layouts, *(tensor.slot for tensor in units))
    ahead = Program(forward.inputs, (*forward.outputs, *units.values()), forward.budget, layouts)
    saved = [Input(slot, unit.shape, unit.dtype) for slot, unit in enumerate(units.values())]
    cotangent = Input(len(saved), loss.shape, loss.dtype)
    scale = cotangent.at([ZERO] * len(loss.shape))
    scaled = (
        defined(unit.shape, cast(unit.element * cast(scale, unit.dtype), tensor.dtype))
        for unit, tensor in zip(saved, units, strict=True)
    )
    scaling = Program((*saved, cotangent), tuple(scaled), STORE_ANYTHING, tuple(range(len(saved))))
    return ahead, Derived(scaling, (), tuple(tensor in units for tensor in forward.inputs))


def with_outputs(forward: Program, extra: Sequence[Definition]) -> Program:
    return Program(forward.inputs, (*forward.outputs, *extra), forward.budget, forward.layouts + (None,) * len(extra))


def floats_as_inputs(forward: Program, count: int) -> Program:
    extra = [Input(len(forward.inputs) + slot, (), FLOAT64) for slot in range(count)]
    loaded = rewrite(forward.outputs, given={Scalar(slot): detach(tensor.element) for slot, tensor in enumerate(extra)})
    outputs = tuple(loaded[output] for output in forward.outputs)
    return Program((*forward.inputs, *extra), outputs, forward.budget, forward.layouts)


@lru_cache(maxsize=16)  # choosing the residuals and building backward ask for the same
def _gradients(forward: Program, wanted: tuple[bool, ...], given: tuple[bool, ...]) -> list[Definition | None]:
    cotangents = _directions(forward, forward.outputs, given)
    return gradients(forward.outputs, cotangents, [tensor for tensor in forward.inputs if wanted[tensor.slot]])


def _from_checkpoints(results: Sequence[Definition | None], saved: Sequence[Definition]) -> Sequence[Definition | None]:
    intervals = {tensor.recurrence: tensor.interval for tensor in saved if isinstance(tensor, Checkpoints)}
    if not intervals:
        return results
    roots = list(filter(None, results))
    in_order = {own: intervals[own] for own in recurrences_in(definitions_under(roots)) if own in intervals}
    resumed = iter(resuming(roots, in_order, set(saved)))
    return [result and next(resumed) for result in results]


def _if_empty(tensor: Input) -> Definition | None:
    """An empty input has its empty gradient even where the body passes over it, as `cat` does."""
    return Define(tensor.shape, const(0, tensor.dtype)) if tensor.numel is ZERO else None


def _directions(forward: Program, tensors: Sequence[Definition], given: Sequence[bool]) -> list[Input | None]:
    first = len(forward.inputs)
    return [Input(first + k, tensor.shape, tensor.dtype) if given[k] else None for k, tensor in enumerate(tensors)]


def _derived(
    forward: Program,
    results: Sequence[Definition | None],
    saved: Sequence[Definition],
    directions: Sequence[Input | None],
    follow_inputs: bool,
) -> Derived:
    outputs = [result for result in results if result is not None]
    reached = set(definitions_under(outputs))
    if any(not isinstance(node, Input | Define | Scan | Scatter | Convolution) for node in reached):
        reached = set(postorder(outputs))  # a rule's gradient may read inputs that its results do not
    kept = [tensor for tensor in forward.inputs if tensor in reached]
    arguments = [*kept, *saved, *filter(None, directions)]
    inputs: dict[Node, Input] = {t: Input(slot, t.shape, t.dtype) for slot, t in enumerate(arguments)}
    renamed = rewrite(outputs, given=inputs)
    slots = {tensor.slot: position for position, tensor in enumerate(kept)} if follow_inputs else {}
    layouts = tuple(slots.get(slot) for slot, result in enumerate(results) if result is not None)
    program = Program(tuple(inputs.values()), tuple(renamed[output] for output in outputs), forward.budget, layouts)
    return Derived(program, tuple(tensor.slot for tensor in kept), tuple(result is not None for result in results))


def batched_program(single: Program, is_batched: Sequence[bool], count: Index) -> Program:
    """`single` with a leading axis of `count` on some inputs and on every output."""
    single = expanded(single)
    inputs = tuple(Input(t.slot, (count, *t.shape), t.dtype) if is_batched[t.slot] else t for t in single.inputs)
    given = {old: repeated(old, count) if old is new else new for old, new in zip(single.inputs, inputs, strict=True)}
    widened = batched(single.outputs, count, given)
    outputs = tuple(widened[output] for output in single.outputs)
    return Program(inputs, outputs, single.memory.allowing(single.memory.allowance * count), (None,) * len(outputs))
