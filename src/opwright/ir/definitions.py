"""Definitions of whole tensors, and the programs made of them."""

import operator
from collections.abc import Callable, Iterable
from functools import cached_property, reduce
from typing import Any

from opwright.ir import lineage
from opwright.ir.dtypes import DType
from opwright.ir.expressions import FALSE, TRUE, Expr, Lookup, NotNegative, const, within
from opwright.ir.index import ONE, ZERO, Axis, Index, Shape, axes_of, index, indices_of, product, total
from opwright.ir.node import NO_AXES, Node, postorder, rewrite
from opwright.ir.primitives import select
from opwright.ir.reductions import Reduce, Reducer


class _Shaped:
    shape: Shape
    dtype: DType


class Definition(Node, _Shaped):
    def free_axes(self) -> frozenset[Axis]:
        return NO_AXES

    def at(self, indices: Iterable[Index], mask: Expr = TRUE) -> Expr:
        return Load.build(self, tuple(indices), mask)

    @property
    def element(self) -> Expr:
        """The element at the definition's own axes."""
        return self.at(indices_of(self.shape))

    @cached_property
    def numel(self) -> Index:
        return product(self.shape)

    @cached_property
    def loads(self) -> "tuple[Load, ...]":
        """The loads that this definition itself makes."""
        return tuple(loads_in(child for child in self.children if not isinstance(child, Definition)))

    @cached_property
    def sources(self) -> "tuple[Definition, ...]":
        """The definitions that its value is computed from."""
        return tuple(dict.fromkeys(load.source for load in self.loads))


class Load(Expr):
    """An element of a definition. Where `mask` is false nothing is read, and the value is unspecified."""

    source: Definition
    indices: Shape
    mask: Expr

    @cached_property
    def dtype(self) -> DType:  # type: ignore[override]
        return self.source.dtype

    @classmethod
    def build(cls, *fields: Any) -> Expr:
        source, indices, mask = fields
        if mask is FALSE:
            return const(0, source.dtype)
        if mask is not TRUE and len(indices) == len(source.shape):
            mask = TRUE if all(within(*pair) is TRUE for pair in zip(indices, source.shape, strict=True)) else mask
        if mask is TRUE and ONE in source.shape:  # they must still be computed, to be checked
            mask = reduce(operator.and_, map(NotNegative.build, idle_lookups(source, indices)), TRUE)
        return cls(source, indices, mask)


class Input(Definition):
    slot: int
    shape: Shape
    dtype: DType


class Define(Definition):
    """`T[i0, i1, ...] = body`. A reduction is always the whole body, and its axes are numbered on from the shape's."""

    shape: Shape
    body: Expr

    @cached_property
    def dtype(self) -> DType:  # type: ignore[override]
        return self.body.dtype

    @property
    def is_reduction(self) -> bool:
        return isinstance(self.body, Reduce)


class Workspace(Define):
    """A step of a larger operation, about the size of its operands, which may be stored whatever the allowance."""

    @staticmethod
    def of(definition: Definition) -> Definition:
        return Workspace(*definition.fields) if isinstance(definition, Define) else definition

    def stored_form(self) -> tuple[Any, ...]:
        return "Define", *self.fields


class Scatter(Definition):
    """`initial`, with `value` combined into the element at `indices` for each point of `domain`, in order."""

    initial: Definition
    reducer: Reducer
    domain: Shape
    indices: Shape
    value: Expr
    mask: Expr

    @cached_property
    def shape(self) -> Shape:  # type: ignore[override]
        return self.initial.shape

    @cached_property
    def dtype(self) -> DType:  # type: ignore[override]
        return self.initial.dtype

    @cached_property
    def sources(self) -> tuple[Definition, ...]:
        return tuple(dict.fromkeys([self.initial, *(load.source for load in self.loads)]))


class DisjointScatter(Scatter):
    """Two updates that differ along the domain's first axis never have one place. Only the planner makes it."""


class Carry(Expr):
    """In the body of a scan, its previous element."""

    dtype: DType


class Scan(Definition):
    """`T[i0, i1, ...] = body`, in order along the dimension `along`. The first element's carry is `start`."""

    shape: Shape
    along: int
    body: Expr
    start: Expr

    @cached_property
    def dtype(self) -> DType:  # type: ignore[override]
        return self.start.dtype

    @cached_property
    def previous(self) -> Expr:
        """The carry, as a load of the scan itself."""
        place = list(indices_of(self.shape))
        place[self.along] -= 1
        follows = NotNegative.build(place[self.along])
        return select(follows, self.at(place, follows), self.start)

    def step(self, carry: Expr) -> Expr:
        return rewrite([self.body], given={Carry(self.dtype): carry}, enter=is_local)[self.body]


class Cotangent(Definition):
    """Stands for the gradient of one of a rule's results until autodiff knows it."""

    number: int
    shape: Shape
    dtype: DType


class GradientRule(Node):
    """A gradient given by hand: the `gradients` of `arguments`, in terms of the `cotangents` of `results`."""

    arguments: tuple[Definition, ...]
    results: tuple[Definition, ...]
    cotangents: tuple[Cotangent, ...]
    gradients: tuple[Definition | None, ...]


class RuleResult(Definition):
    """One of a rule's results. Only autodiff tells it from the result itself."""

    rule: GradientRule
    position: int

    @cached_property
    def sources(self) -> tuple[Definition, ...]:
        return (self.rule.results[self.position],)

    @cached_property
    def shape(self) -> Shape:  # type: ignore[override]
        return self.sources[0].shape

    @cached_property
    def dtype(self) -> DType:  # type: ignore[override]
        return self.sources[0].dtype


class Opaque(Definition):
    """It is computed whole from `sources` that lie in memory, and fuses with nothing."""


class MemoryRule(Node):
    """What a program may store. A gradient inherits it, so that forward and backward rematerialise the same values."""

    allowance: Index  # the elements that an intermediate may have, and be stored with no more thought
    limit: int | None  # the user's bound on temporaries and residuals, in bytes
    is_settled: bool  # the planner has chosen the allowance, and nothing larger is stored whole
    in_chunks: bool  # what is larger is stored a chunk of rows at a time, where it would otherwise be nested

    def allowing(self, elements: Index) -> "MemoryRule":
        return MemoryRule(elements, *self.fields[1:])

    def settled(self, elements: Index, in_chunks: bool = False) -> "MemoryRule":
        return MemoryRule(elements, self.limit, True, in_chunks)


STORE_ANYTHING = MemoryRule(index(1 << 56), None, True, False)


class Program(Node):
    inputs: tuple[Input, ...]
    outputs: tuple[Definition, ...]
    budget: Index | MemoryRule  # an index is an allowance alone
    # For each output, the input whose order of strides it should have, or None to follow what it is computed from.
    layouts: tuple[int | None, ...]

    @cached_property
    def definitions(self) -> list[Definition]:
        return definitions_under(self.outputs)

    @cached_property
    def memory(self) -> MemoryRule:
        return self.budget if isinstance(self.budget, MemoryRule) else MemoryRule(self.budget, None, False, False)

    def with_memory(self, rule: MemoryRule) -> "Program":
        return Program(self.inputs, self.outputs, rule, self.layouts)

    def without_rules(self) -> "Program":
        """For a program that will not be differentiated again."""
        return self.rewritten(lambda original, node: node.sources[0] if isinstance(node, RuleResult) else node)

    def rewritten(self, rule: Callable[[Any, Any], Any] | None = None, given: Any = None) -> "Program":
        """The body of a loop is left as it is."""
        new = rewrite(self.outputs, rule, given, lambda node: not isinstance(node, Program))
        lineage.note(new)
        return Program(self.inputs, tuple(new[output] for output in self.outputs), self.budget, self.layouts)


def program(inputs: Iterable[Input], outputs: Iterable[Definition]) -> Program:
    inputs, outputs = tuple(inputs), tuple(outputs)
    budget = total(tensor.numel for tensor in (*inputs, *outputs)) * 2
    return Program(inputs, outputs, budget, (None,) * len(outputs))


def define(shape: Iterable[Index], element: Callable[[Shape], Expr]) -> Definition:
    shape = tuple(shape)
    return defined(shape, element(indices_of(shape)))


def defined(shape: Shape, body: Expr) -> Definition:
    """The definition with this body, or the one that the body only repeats."""
    if isinstance(body, Load) and body.source.shape == shape and body is body.source.element:
        return body.source
    return Define(shape, body)


def define_reduction(
    reducer: Reducer, shape: Shape, extents: Shape, element: Callable[[Shape, Shape], Expr]
) -> Definition:
    over = axes_of(extents, len(shape))
    return define(shape, lambda kept: Reduce.build(reducer, over, element(kept, tuple(map(index, over)))))


def domain_of(tensor: Definition) -> tuple[Axis, ...]:
    """The axes that its expressions are written in."""
    if isinstance(tensor, Scatter):
        return axes_of(tensor.domain)
    over = tensor.body.over if isinstance(tensor, Define) and isinstance(tensor.body, Reduce) else ()
    return axes_of(tensor.shape) + over


def owned_axes(axes: Iterable[Axis], indices: Shape) -> list[Axis]:
    """Those of a scatter's that have a dimension to themselves, so that their iterations never meet."""
    return [axis for axis in axes if any(i.axes == {axis} and i.stride(axis) is not None for i in indices)]


def definitions_under(roots: Iterable[Definition]) -> list[Definition]:
    return postorder(roots, lambda definition: definition.sources)


def local_nodes(roots: Iterable[Node]) -> list[Any]:
    """The nodes of some expressions, children first, without entering the definitions that they load."""
    return postorder(roots, lambda node: [child for child in node.children if is_local(child)])


def is_local(node: Node) -> bool:
    return not isinstance(node, Definition | Axis)


def reads_data(position: Index) -> bool:
    return any(isinstance(node, Lookup) for node in local_nodes([position]))


def idle_lookups(source: Definition, indices: Shape) -> list[Index]:
    """The indices that are read from data, but move nothing, because their dimension has one element."""
    return [i for i, n in zip(indices, source.shape, strict=False) if n is ONE and i is not ZERO and reads_data(i)]


def loads_in(roots: Iterable[Node]) -> list[Load]:
    return [node for node in local_nodes(roots) if isinstance(node, Load)]
