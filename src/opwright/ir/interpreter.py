"""A slow NumPy evaluation of the IR: what its nodes mean, with no planning or code generation in between."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opwright.ir.convolutions import expanded
from opwright.ir.definitions import Carry, Define, Definition, Input, Load, Program, Scan, Scatter, local_nodes
from opwright.ir.expressions import Apply, Const, Expr, IndexValue, Lookup, NotNegative, Scalar
from opwright.ir.index import Axis, Dimension, Index, Least, axes_of
from opwright.ir.loops import Loop, LoopResult, trips
from opwright.ir.node import Node
from opwright.ir.recurrences import Checkpoints, Final, RecurrenceResult, State
from opwright.ir.reductions import Reduce
from opwright.ir.sizes import SizeValues


def interpret(
    program: Program, inputs: Sequence[np.ndarray], sizes: SizeValues, scalars: Sequence[float] = ()
) -> list[np.ndarray]:
    known: dict[Any, Any] = {**sizes, **{Scalar(slot): np.float64(value) for slot, value in enumerate(scalars)}}
    program = expanded(program).without_rules()
    for definition in program.definitions:
        if isinstance(definition, LoopResult) and definition not in known:
            assert isinstance(definition.loop, Loop)
            known.update(zip(definition.loop.results, _run_loop(definition.loop, known, sizes, scalars), strict=True))
        elif definition not in known:
            known[definition] = (
                inputs[definition.slot] if isinstance(definition, Input) else _compute(definition, known)
            )
    return [known[output] for output in program.outputs]


def evaluate(expr: Expr, known: Mapping[Any, Any]) -> np.ndarray:
    """The value of an expression without reductions, given arrays for its scalars, sizes, axes and definitions."""
    return _evaluate([expr], known)[expr]


def _run_loop(loop: Loop, known: Mapping[Any, Any], sizes: SizeValues, scalars: Sequence[float]) -> list[np.ndarray]:
    history: list[list[Any]] = [[known[initial] if initial else None for initial in loop.initial]]
    for own in trips(loop.rows.evaluate(sizes), loop.step.evaluate(sizes)):
        inputs = [*history[-1], *(known[tensor] for tensor in loop.invariants)]
        history.append(interpret(loop.body, inputs, {**sizes, **own}, scalars))
    results = zip(zip(*history[1:], strict=True), loop.stacked, strict=True)
    return [pieces[-1] if dim is None else np.concatenate(pieces, dim) for pieces, dim in results]


def _run_recurrence(result: RecurrenceResult, known: dict[Any, Any]) -> np.ndarray:
    loop = result.recurrence
    along, length, interval = loop.along, loop.length.evaluate(known), loop.interval.evaluate(known)

    def at(array: np.ndarray, step: int) -> np.ndarray:
        return np.take(array, [step], along)

    if loop not in known:
        entering: dict[int, list[np.ndarray]] = {}
        states: list[np.ndarray] = []
        for step in reversed(range(length)) if loop.is_reversed else range(length):
            if not states or (step + loop.is_reversed) % interval == 0:
                states = [at(known[start], step // interval) for start in loop.starts]
            entering[step], own = states, {**known, Dimension.at(along, loop.length): step}
            for tensor in loop.inside:  # each is computed at this step alone
                now = states[loop.states.index(tensor)] if isinstance(tensor, State) else _compute(tensor, own)
                own[tensor] = np.broadcast_to(now, [extent.evaluate(known) for extent in tensor.shape])
            states = [at(own[following], step) for following in loop.nexts]
        known[loop] = entering, states
    entering, last = known[loop]
    if isinstance(result, Final):
        return last[result.position]
    stretch = result.interval.evaluate(known) if isinstance(result, Checkpoints) else 1
    firsts = (min(t + stretch, length) - 1 if loop.is_reversed else t for t in range(0, length, stretch))
    return np.concatenate([entering[step][result.position] for step in firsts], along)


def _evaluate(roots: Sequence[Node], known: Mapping[Any, Any]) -> dict[Any, Any]:
    values = dict(known)
    for node in local_nodes(roots):
        if node in values:
            continue
        match node:
            case Const():
                values[node] = node.dtype.convert(node.value)
            case Apply():
                values[node] = node.evaluate(*(np.asarray(values[operand]) for operand in node.operands))
            case Index():
                values[node] = np.asarray(node.evaluate(values), np.int64)
            case Least():
                values[node] = np.minimum(values[node.limit], values[node.other])
            case IndexValue():
                values[node] = values[node.index]
            case NotNegative():
                values[node] = values[node.index] >= 0
            case Lookup():
                values[node] = values[node.value]
            case Load() if not values[node.source].size:
                values[node] = node.dtype.convert(0)
            case Load():
                mask = values[node.mask]
                values[node] = values[node.source][tuple(np.where(mask, values[i], 0) for i in node.indices)]
    return values


def _grid(axes: Sequence[Axis], known: Mapping[Any, Any]) -> tuple[tuple[int, ...], dict[Any, Any]]:
    """An axis that is known, such as the step of a recurrence, keeps its one value."""
    extents = tuple(1 if axis in known else axis.extent.evaluate(known) for axis in axes)
    return extents, {**dict(zip(axes, np.indices(extents, sparse=True), strict=True)), **known}


def _compute(definition: Definition, known: dict[Any, Any]) -> np.ndarray:
    if isinstance(definition, RecurrenceResult):
        return _run_recurrence(definition, known)
    if isinstance(definition, Scatter):
        extents, known = _grid(axes_of(definition.domain), known)
        parts = [definition.value, definition.mask, *definition.indices]
        values = _evaluate(parts, known)
        value, mask, *indices = (np.broadcast_to(values[part], extents).ravel() for part in parts)
        result = np.array(known[definition.initial])
        definition.reducer.reference.at(result, tuple(position[mask] for position in indices), value[mask])
        return result
    if isinstance(definition, Scan):
        extents, known = _grid(axes := axes_of(definition.shape), known)
        slices = [evaluate(definition.start, known)]
        for position in range(extents[definition.along]):
            step = evaluate(
                definition.body, {**known, axes[definition.along]: position, Carry(definition.dtype): slices[-1]}
            )
            slices.append(np.broadcast_to(step, [1 if n == definition.along else e for n, e in enumerate(extents)]))
        return np.concatenate(slices[1:], definition.along)
    if not isinstance(definition, Define):
        return known[definition.sources[0]]
    body, rank = definition.body, len(definition.shape)
    if not isinstance(body, Reduce):
        extents, known = _grid(axes_of(definition.shape), known)
        return np.broadcast_to(evaluate(body, known), extents)
    extents, known = _grid((*axes_of(definition.shape), *body.over), known)
    terms = np.broadcast_to(evaluate(body.body, known), extents)
    if body.reducer.finds_position:
        return body.reducer.reference(terms, rank)
    with np.errstate(all="ignore"):
        start = body.dtype.convert(body.reducer.start(body.dtype))
        return body.dtype.convert(body.reducer.reference.reduce(terms, tuple(range(rank, len(extents))), initial=start))
