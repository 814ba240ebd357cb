"""The loops that are open while a kernel is lowered. Every value is computed in the outermost one that can."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import product

from opwright.codegen.loop_ir.builder import Builder
from opwright.codegen.loop_ir.nodes import Register
from opwright.ir.index import Axis
from opwright.ir.node import Node

# One value for each vector of an unrolled vector loop. Their operations are interleaved, which hides latency.
# What does not depend on the vector axis is a single scalar.
Bundle = tuple[Register, ...]
# One copy of the body of the unrolled serial loops: the position along each, where it is not zero.
Copy = frozenset[tuple[Axis, int]]
FIRST: Copy = frozenset()


@dataclass(eq=False)
class Scope:
    builder: Builder
    axis: Axis | None = None
    counter: Register | None = None
    count: int = 1  # copies of the body, or vectors
    lanes: int = 1
    mask: Register | None = None  # the lanes that are in range, in the tail of a vector loop
    depth: int = 0
    values: dict[object, Bundle] = field(default_factory=dict)
    finished: set[Node] = field(default_factory=set)  # reductions and stages whose loops are behind us

    @contextmanager
    def branch(self, condition: Register, likely: bool = True) -> Iterator[Builder]:
        """What is lowered meanwhile goes under the condition, and is not available after it."""
        build, known = self.builder, self.values
        with build.when(condition, likely) as inner:
            self.builder, self.values = inner, dict(known)
            yield inner
            self.builder, self.values = build, known


class Scopes:
    def __init__(self, root: Builder) -> None:
        self.root = self.current = Scope(root)
        self.by_axis: dict[Axis, Scope] = {}
        self.vector: Scope | None = None

    @contextmanager
    def enter(self, scope: Scope) -> Iterator[None]:
        assert scope.axis is not None
        outside = self.current, self.by_axis, self.vector
        scope.depth = self.current.depth + 1
        self.current, self.by_axis = scope, {**self.by_axis, scope.axis: scope}
        self.vector = scope if scope.lanes > 1 else self.vector
        yield
        self.current, self.by_axis, self.vector = outside

    @contextmanager
    def enter_all(self, scopes: Iterable[Scope]) -> Iterator[None]:
        with ExitStack() as stack:
            for scope in scopes:
                stack.enter_context(self.enter(scope))
            yield

    def home(self, node: Node) -> Scope:
        scope = self.root
        for axis in node.axes:
            if self.by_axis[axis].depth > scope.depth:
                scope = self.by_axis[axis]
        return scope

    def vector_of(self, axes: frozenset[Axis]) -> Scope | None:
        vector = self.vector
        return vector if vector and vector.axis in axes and self.by_axis[vector.axis] is vector else None

    def unrolled(self, axes: Iterable[Axis]) -> list[tuple[Axis, int]]:
        scopes = sorted((self.by_axis[axis] for axis in axes), key=lambda scope: scope.depth)
        return [(scope.axis, scope.count) for scope in scopes if scope.axis and scope.lanes == 1 and scope.count > 1]

    def copies(self, axes: Iterable[Axis]) -> list[Copy]:
        ranges = [[(axis, position) for position in range(count)] for axis, count in self.unrolled(axes)]
        return [frozenset(pair for pair in pairs if pair[1]) for pairs in product(*ranges)]


def restrict(copy: Copy, axes: frozenset[Axis]) -> Copy:
    return frozenset([pair for pair in copy if pair[0] in axes]) if copy else copy


def across(*bundles: Bundle) -> Iterator[Bundle]:
    """The operands of each vector in turn, with scalars repeated."""
    count = max(map(len, bundles))
    return zip(*(bundle if len(bundle) == count else bundle * count for bundle in bundles), strict=True)
