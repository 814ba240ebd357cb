"""Putting a sweep together from the pieces that it writes, and the loops around them."""

import collections
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from opwright.ir.definitions import STORE_ANYTHING, Definition, Input, Program, define
from opwright.ir.dtypes import DType
from opwright.ir.index import Index, Shape, Size, index
from opwright.ir.loops import Assignment, Counter, LoopResult, Nest, Sweep, Trips, When, leaves
from opwright.ir.node import Node, postorder, replaced
from opwright.ir.sizes import Sizes
from opwright.plan.cost import LANES, maximum_of

_LONGEST_FIXED = 128  # of a dimension that a step's kernels are compiled for, if it is whole vectors


class Array(Definition):
    """Stands for an input of the assignments until they are all known."""

    of: Definition
    is_own: bool  # only the sweep uses it
    shape: Shape
    dtype: DType

    def part(self, origin: Shape, shape: Shape) -> Definition:
        return define(shape, lambda i: self.at(map(Index.__add__, origin, i)))


Write = tuple[Definition, Array, Shape]  # a piece, and where it goes in an array


@dataclass
class Writes:
    pieces: list[Write] = field(default_factory=list)
    storable: Sequence[Index] = ()  # the sizes of the pieces that they are computed from


Body = Sequence[Writes | Trips[Writes]]


class Assembly:
    def __init__(self, sizes: Sizes) -> None:
        self._sizes = sizes
        self._operands: dict[Definition, Array] = {}

    def operand(self, tensor: Definition) -> Array:
        return self._operands.setdefault(tensor, Array(tensor, False, tensor.shape, tensor.dtype))

    def sweep(
        self,
        body: Body,
        results: Sequence[Array],
        grid: tuple[tuple[Counter, Index], ...] | None,
        fixed: Mapping[Node, Index],
        computes: Iterable[Definition],
        flushes_subnormals: bool = False,
        needs_same_bits: bool = True,
    ) -> tuple[LoopResult, ...]:
        own = dict.fromkeys(array for writes in leaves(body) for _, array, _ in writes.pieces if array.is_own)
        arrays = [*results, *self._operands.values(), *own]
        inputs = tuple(Input(n, replaced(a.shape, fixed), a.dtype) for n, a in enumerate(arrays))
        given: dict[Any, Node] = {**fixed, **dict(zip(arrays, inputs, strict=True))}

        def finished(steps: Iterable[Writes | Trips[Writes]]) -> tuple[Any, ...]:
            return tuple(finished_step(step) for step in steps if isinstance(step, Trips) or step.pieces)

        def finished_step(step: Writes | Trips[Writes]) -> Assignment | Trips[Any]:
            if isinstance(step, When):
                return replace(step, body=finished(step.body), table=given[step.table])
            if isinstance(step, Trips):
                return replace(step, body=finished(step.body))
            pieces, places, origins = zip(*step.pieces, strict=True)
            largest = maximum_of([*step.storable, *(piece.numel for piece in pieces)], self._sizes)
            rule = STORE_ANYTHING.settled(replaced([largest], fixed)[0])
            program = Program(inputs, replaced(pieces, given), rule, (None,) * len(pieces))
            return Assignment(program, tuple(map(arrays.index, places)), tuple(replaced(o, given) for o in origins))

        nest = Nest(
            inputs, finished(body), grid, fixed, collections.Counter(computes), flushes_subnormals, needs_same_bits
        )
        return Sweep(nest, tuple((array.shape, array.dtype) for array in results), tuple(self._operands)).results


def is_worth_fixing(extent: Index, sizes: Sizes) -> bool:
    """A step's loops are short, and cost less if their lengths are known. Such dimensions seldom change."""
    return sizes.at_least(_LONGEST_FIXED, extent) and sizes.equal(extent % LANES, 0)


def as_constants(extents: Iterable[Index], varying: Iterable[Index], sizes: Sizes) -> dict[Node, Index]:
    """The sizes in the `extents` that share none with those that are `varying`."""
    others = set(postorder(varying))
    atoms = (atom for extent in extents if others.isdisjoint(extent.children) for atom in extent.children)
    return {atom: index(sizes.fix(atom)) for atom in atoms if isinstance(atom, Size)}
