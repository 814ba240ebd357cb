"""Index arithmetic: polynomials with integer coefficients over sizes, axes and a few opaque terms.

A remainder is written `a - b * (a // b)`. The quotients of a reshape then cancel as soon as its indices are
multiplied by contiguous strides, with no rule to say so. Every size and every extent is at least 1: the tracer
makes empty dimensions constants.
"""

from collections.abc import Iterable, Mapping
from functools import cached_property, lru_cache
from typing import Any, Self, TypeVar

from opwright.ir.node import Node, rewrite

N = TypeVar("N", bound=Node)
_remembered = lru_cache(maxsize=1 << 14)  # the same few indices come up in every definition
Monomial = tuple[Node, ...]


class Index(Node):
    terms: tuple[tuple[Monomial, int], ...]

    @classmethod
    def build(cls, *fields: Any) -> "Index":
        return total(product(map(index, atoms)) * coefficient for atoms, coefficient in fields[0])

    @cached_property
    def constant(self) -> int | None:
        if not self.terms:
            return 0
        return self.terms[0][1] if len(self.terms) == 1 and not self.terms[0][0] else None

    @cached_property
    def atom(self) -> Node | None:
        """The size, axis or opaque term that this index is, if it is just one."""
        match self.terms:
            case (((atom,), 1),):
                return atom
        return None

    def __add__(self, other: "IndexLike") -> "Index":
        return _sum(self, index(other), 1)

    def __sub__(self, other: "IndexLike") -> "Index":
        return _sum(self, index(other), -1)

    def __rsub__(self, other: int) -> "Index":
        return index(other) - self

    def __neg__(self) -> "Index":
        return self * -1

    def __mul__(self, other: "IndexLike") -> "Index":
        return _times(self, index(other))

    __radd__ = __add__
    __rmul__ = __mul__

    def __floordiv__(self, divisor: "IndexLike") -> "Index":
        return Quotient.build(self, index(divisor))

    def __mod__(self, divisor: "IndexLike") -> "Index":
        return self - self // divisor * divisor

    def divided(self, divisor: "Index") -> "tuple[Index, Index]":
        """A quotient and a rest, with `self == quotient * divisor + rest`, found term by term."""
        return _divided(self, divisor)

    def stride(self, axis: "Axis") -> "Index | None":
        """How far this index moves when `axis` grows by one, or None if that varies."""
        if axis not in self.axes:
            return ZERO
        slope, rest = self.divided(index(axis))
        return None if slope.axes or axis in rest.axes else slope

    def evaluate(self, values: Mapping[Any, Any]) -> Any:
        """The value, given those of the atoms as ints or as anything else with integer arithmetic."""
        result = 0
        for atoms, term in self.terms:
            for atom in atoms:
                term = term * (values[atom] if atom in values else atom.evaluate(values))  # type: ignore[attr-defined]
            result = result + term
        return result


class Size(Node):
    """An extent or a stride that is known only at the call."""

    name: str


class Axis(Node):
    """A variable that runs from 0 up to, but not including, its extent."""

    name: str
    extent: Index

    def free_axes(self) -> "frozenset[Axis]":
        return self.extent.axes | {self}

    def stored_form(self) -> tuple[Any, ...]:
        return "Axis", self.name, self.extent

    def with_extent(self, extent: Index) -> Self:
        return type(self)(self.name, extent, *self.fields[2:])


class Dimension(Axis):
    """An axis of a definition, known by its position. Those of a reduction are numbered on from the result's."""

    name: str
    extent: Index
    position: int

    @staticmethod
    def at(position: int, extent: Index) -> "Dimension":
        return Dimension(f"i{position}", extent, position)


class Quotient(Node):
    """Division by a positive divisor, rounded down."""

    dividend: Index
    divisor: Index

    @classmethod
    def build(cls, *fields: Any) -> Index:
        dividend, divisor = fields
        if dividend.constant is not None and divisor.constant:
            return index(dividend.constant // divisor.constant)
        whole, rest = dividend.divided(divisor)
        if len(divisor.terms) > 1 and len(rest.terms) >= len(dividend.terms):
            whole, rest = ZERO, dividend
        for step in (0, -1):
            if never_negative(rest - divisor * step) and never_negative(divisor * (step + 1) - 1 - rest):
                return whole + step
        if rest.constant is not None and divisor.constant:
            return whole + rest.constant // divisor.constant
        if isinstance(rest.atom, Quotient):
            return whole + rest.atom.dividend // (rest.atom.divisor * divisor)
        # (s * a + b) // (s * d) is a // d when 0 <= b < s.
        for axis in in_order(rest.axes):
            scale = rest.stride(axis)
            if scale is None or scale in (ZERO, ONE) or not never_negative(scale - 1):
                continue
            (high, low), (smaller, inexact) = rest.divided(scale), divisor.divided(scale)
            if inexact is ZERO and never_negative(low) and never_negative(scale - 1 - low):
                return whole + high // smaller
        return whole + index(Quotient(rest, divisor))

    def evaluate(self, values: Mapping[Any, Any]) -> Any:
        return self.dividend.evaluate(values) // self.divisor.evaluate(values)


class Least(Node):
    """The smaller of two indices. `limit` is the one that does not vary."""

    limit: Index
    other: Index

    @classmethod
    def build(cls, *fields: Any) -> Index:
        limit, other = fields
        if never_negative(other - limit):
            return limit
        return other if never_negative(limit - other) else index(Least(limit, other))

    def evaluate(self, values: Mapping[Any, Any]) -> Any:
        return min(self.limit.evaluate(values), self.other.evaluate(values))


class Clamped(Least):
    """The smaller of two indices that are known not to be negative."""

    limit: Index
    other: Index

    @classmethod
    def build(cls, *fields: Any) -> Index:
        return index(cls(*fields))


IndexLike = Index | Node | int
Shape = tuple[Index, ...]
ZERO = Index(())
ONE = Index((((), 1),))


def index(value: IndexLike) -> Index:
    if isinstance(value, Index):
        return value
    if isinstance(value, Node):
        return ZERO if isinstance(value, Axis) and value.extent is ONE else Index((((value,), 1),))
    return Index((((), int(value)),)) if value else ZERO


def total(parts: Iterable[Index]) -> Index:
    return _polynomial(term for part in parts for term in part.terms)


def product(factors: Iterable[Index]) -> Index:
    result = ONE
    for factor in factors:
        result = result * factor
    return result


def ceil_div(dividend: IndexLike, divisor: IndexLike) -> Index:
    return (index(dividend) - 1) // divisor + 1


def axes_of(shape: Iterable[Index], first: int = 0) -> tuple[Axis, ...]:
    """The axes that a definition of this shape is written in."""
    return tuple(Dimension.at(position, extent) for position, extent in enumerate(shape, first))


def indices_of(shape: Iterable[Index]) -> Shape:
    return tuple(map(index, axes_of(shape)))


def volume(axes: Iterable[Axis]) -> Index:
    return product(axis.extent for axis in axes)


def capacity(axis: Axis) -> Index:
    """The greatest extent that an axis has anywhere in a kernel."""
    extent = axis.extent.atom.limit if isinstance(axis.extent.atom, Least) else axis.extent
    if not extent.axes:
        return extent
    return rewrite([extent], lambda old, new: old.limit if isinstance(old, Least) and old.axes else new)[extent]


def in_order(axes: Iterable[Axis]) -> list[Axis]:
    """A set of axes in an order that is the same in every process."""
    return sorted(axes, key=lambda axis: (len(axis.name), axis.name, axis.digest))


def flatten(indices: Iterable[Index], shape: Iterable[Index]) -> Index:
    """The row-major position of an element."""
    position = ZERO
    for coordinate, extent in zip(indices, shape, strict=True):
        position = position * extent + coordinate
    return position


def unflatten(position: Index, shape: Shape) -> Shape:
    """The inverse of `flatten`."""
    indices = []
    for extent in reversed(shape[1:]):
        above = position // extent
        indices.append(position - above * extent)
        position = above
    return (position, *reversed(indices)) if shape else ()


def substitute(node: N, values: Mapping[Axis, Index]) -> N:
    """`node` with free axes replaced by indices, all at once."""
    values = {axis: value for axis, value in values.items() if value.atom is not axis}
    return rewrite([node], given=values, enter=lambda inner: not inner.axes.isdisjoint(values))[node]


@_remembered
def never_negative(value: Index) -> bool:
    """Whether `value >= 0` can be proved from the ranges of its axes and sizes."""
    if value.constant is not None:
        return value.constant >= 0
    lowest = _lower_bound(value)
    if lowest is None:
        return False
    # With every size written as 1 + (something not negative), it is enough that no coefficient is negative.
    shifted = total(
        product(index(atom) + int(isinstance(atom, Size)) for atom in atoms) * coefficient
        for atoms, coefficient in lowest.terms
    )
    return all(coefficient > 0 and all(map(_atom_never_negative, atoms)) for atoms, coefficient in shifted.terms)


def _atom_never_negative(atom: Node) -> bool:
    if isinstance(atom, Quotient):
        return never_negative(atom.dividend)
    return isinstance(atom, Size | Axis | Clamped)


def _lower_bound(value: Index) -> Index | None:
    """A bound that is free of axes, or None if none is found."""
    while value.axes:
        varying = [atom for atoms, _ in value.terms for atom in atoms if atom.axes]
        atom = max(varying, key=lambda atom: (not isinstance(atom, Axis), len(atom.axes)))
        slope, rest = value.divided(index(atom))
        if slope.axes:
            return None
        rising = never_negative(slope)
        if not rising and not never_negative(-slope):
            return None
        if isinstance(atom, Axis):
            value = rest if rising else rest + slope * (atom.extent - 1)
        elif isinstance(atom, Quotient) and not atom.divisor.axes:
            dividend, divisor = atom.dividend, atom.divisor
            multiple, inexact = slope.divided(divisor)
            if inexact is ZERO and not rest.axes.isdisjoint(atom.axes):  # a remainder: d * (a // d) is near a
                value = rest + multiple * (dividend - divisor + 1 if rising else dividend)
            elif (end := _lower_bound(dividend if rising else -dividend)) is not None:
                value = rest + slope * ((end if rising else -end) // divisor)
            else:
                return None
        elif isinstance(atom, Least) and not rising:
            value = rest + slope * atom.limit
        elif isinstance(atom, Clamped):
            value = rest
        else:
            return None
    return value


@_remembered
def _sum(a: Index, b: Index, sign: int) -> Index:
    return _polynomial([*a.terms, *((atoms, sign * coefficient) for atoms, coefficient in b.terms)])


@_remembered
def _times(a: Index, b: Index) -> Index:
    return _polynomial((tuple(sorted(x + y, key=_digest)), p * q) for x, p in a.terms for y, q in b.terms)


@_remembered
def _divided(dividend: Index, divisor: Index) -> tuple[Index, Index]:
    if not divisor.terms:
        return ZERO, dividend
    lead, scale = max(divisor.terms, key=lambda term: len(term[0]))
    terms = []
    for atoms, coefficient in dividend.terms:
        left = _without(atoms, lead)
        if left is not None and coefficient % scale == 0:
            terms.append((left, coefficient // scale))
    quotient = _polynomial(terms)
    return quotient, dividend - quotient * divisor


def _digest(node: Node) -> int:
    return node.digest


def _polynomial(terms: Iterable[tuple[Monomial, int]]) -> Index:
    merged: dict[Monomial, int] = {}
    for atoms, coefficient in terms:
        merged[atoms] = merged.get(atoms, 0) + coefficient
    kept = [term for term in merged.items() if term[1]]
    if len(kept) > 1:
        kept.sort(key=lambda term: (-len(term[0]), [atom.digest for atom in term[0]]))
    return Index(tuple(kept))


def _without(atoms: Monomial, removed: Monomial) -> Monomial | None:
    left = list(atoms)
    for atom in removed:
        if atom not in left:
            return None
        left.remove(atom)
    return tuple(left)
