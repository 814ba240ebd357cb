"""Grouping statements into kernels.

The statements of a group share their outer loops. Once a group holds a reduction, those loops are the reduction's
free axes, called its rows, and whatever joins later may use the result at its own row. A split reduction
needs no rows, since nothing in the group reads it: that is how a column sum shares a pass with a row norm.
"""

from dataclasses import dataclass, field
from enum import Enum, auto

from opwright.ir.definitions import Definition, Load, Scan, owned_axes
from opwright.ir.expressions import Apply, Expr
from opwright.ir.index import ZERO, Axis, Index, in_order, index, volume
from opwright.ir.kernel.buckets import COSTLY, LONGEST_KERNEL, PARALLEL_WORK, TASKS_PER_CORE
from opwright.ir.kernel.nodes import NestedAxis
from opwright.ir.kernel.segments import segment_of
from opwright.ir.node import Node
from opwright.ir.reductions import Reduce
from opwright.ir.sizes import Sizes
from opwright.plan.statements import OpaqueStatement, Statement
from opwright.target import Target

_MOST_STATEMENTS = 24
_MOST_CANDIDATES = 16


class Fusibility(Enum):
    """What a statement may share a kernel with."""

    PLAIN = auto()
    PARTIAL = auto()  # a reduction that leaves one result for each split of its range
    FINISH = auto()  # the reduction of those partial results
    SCATTER = auto()  # or a scan: its updates are made in order
    APART = auto()  # nothing joins it: a call of a library, or a loop


@dataclass(eq=False)
class FusionGroup:
    fusibility: Fusibility
    pairwise: bool
    axes: list[Axis]
    rows: frozenset[Axis] | None = None
    summed: frozenset[Axis] = frozenset()  # what its partial reductions run over
    members: list[tuple[Statement, Fusibility]] = field(default_factory=list)
    values: dict[Definition, Statement] = field(default_factory=dict)  # what later members may read in place
    written: set[Definition] = field(default_factory=set)
    nodes: set[Node] = field(default_factory=set)
    after: "set[FusionGroup]" = field(default_factory=set)
    opaque: OpaqueStatement | None = None  # in place of members


class Fuser:
    def __init__(self, sizes: Sizes, target: Target) -> None:
        self._sizes = sizes
        self._target = target
        self._groups: list[FusionGroup] = []
        self._writer: dict[Definition, FusionGroup] = {}

    def add(
        self, statement: Statement, fusibility: Fusibility = Fusibility.PLAIN, pairwise: bool = False
    ) -> FusionGroup:
        sources = [load.source for load in statement.loads] + [statement.target]
        needed = list(dict.fromkeys(self._writer[source] for source in sources if source in self._writer))
        recent = self._groups[: -_MOST_CANDIDATES - 1 : -1]
        for group in dict.fromkeys([*sorted(needed, key=self._groups.index, reverse=True), *recent]):
            if fusibility in (Fusibility.SCATTER, Fusibility.APART) or any(group in other.after for other in needed):
                continue
            joined = self._joined(group, statement, fusibility, pairwise)
            if joined is not None:
                break
        else:
            names = _name_axes([], None, statement, {})
            joined = statement.substituted({axis: index(name) for axis, name in names.items()})
            group = FusionGroup(fusibility, pairwise, [])
            self._groups.append(group)
        self._admit(group, joined, fusibility, [other for other in needed if other is not group])
        return group

    def add_opaque(self, statement: OpaqueStatement) -> None:
        needed = {
            self._writer[tensor] for tensor in (*statement.operands, *statement.targets) if tensor in self._writer
        }
        after = needed.union(*(group.after for group in needed))
        self._groups.append(FusionGroup(Fusibility.APART, False, [], after=after, opaque=statement))
        self._writer.update(dict.fromkeys(statement.targets, self._groups[-1]))

    def groups(self) -> list[FusionGroup]:
        """In an order that they can run in."""
        return sorted(self._groups, key=lambda group: len(group.after))

    def _admit(
        self, group: FusionGroup, statement: Statement, fusibility: Fusibility, needed: list[FusionGroup]
    ) -> None:
        group.members.append((statement, fusibility))
        group.nodes.update(statement.nodes)
        group.written.add(statement.target)
        group.axes += [axis for axis in statement.axes + statement.over if axis not in group.axes]
        if fusibility is Fusibility.PARTIAL:
            group.summed = frozenset(statement.over)
        elif fusibility is Fusibility.SCATTER:
            owned = [*owned_axes(statement.axes, statement.indices), *statement.disjoint]
            carried = statement.indices[statement.target.along].axes if isinstance(statement.target, Scan) else ()
            group.rows = frozenset(owned).difference(carried)
        else:
            group.values[statement.target] = statement
            if statement.over:
                group.rows = frozenset(statement.axes) if group.rows is None else group.rows & set(statement.axes)
        self._writer[statement.target] = group
        earlier = set(needed).union(*(other.after for other in needed)) - group.after
        for later in self._groups if earlier else ():
            if later is group or group in later.after:
                later.after |= earlier

    def _joined(
        self, group: FusionGroup, statement: Statement, fusibility: Fusibility, pairwise: bool
    ) -> Statement | None:
        """The statement in the group's own axes and values, if it can join."""
        if group.fusibility in (Fusibility.SCATTER, Fusibility.APART) or len(group.members) >= _MOST_STATEMENTS:
            return None
        inside = [load for load in statement.loads if load.source in group.written]
        if any(load.source not in group.values for load in inside):
            return None
        matched: dict[Axis, Axis] = {}
        for load in inside:
            if not _match(load, group.values[load.source].indices, matched):
                return None
        theirs = {load.source: load for member, _ in group.members for load in member.loads}
        shared = [load for load in statement.loads if load.source in theirs]
        for load in sorted(shared, key=lambda load: -len(load.axes)):
            trial = dict(matched)
            if _match(load, theirs[load.source].indices, trial, loosely=True):
                matched = trial
        names = _name_axes(group.axes, group.rows, statement, matched)
        renamed = statement.substituted({axis: index(name) for axis, name in names.items()})
        if not self._fits(group, renamed, fusibility, pairwise, related=bool(inside or shared)):
            return None
        values: dict[Load, Expr] = {}
        for load in renamed.loads:
            if load.source in group.written:
                if load.indices != group.values[load.source].indices:
                    return None
                values[load] = group.values[load.source].result
        joined = renamed.substituted(values)
        if _cost(group.nodes.union(joined.nodes)) > LONGEST_KERNEL:
            return None
        # A reduction computed below the rows would hide the axis of a loop around it.
        loops = set(joined.axes + joined.over)
        rows = loops if group.rows is None else group.rows & set(joined.axes + joined.over)
        return None if any(not r.axes <= rows and loops & set(r.over) for r in joined.nested) else joined

    def _fits(
        self, group: FusionGroup, statement: Statement, fusibility: Fusibility, pairwise: bool, related: bool
    ) -> bool:
        free, over = frozenset(statement.axes), frozenset(statement.over)
        domain, known, rows = free | over, frozenset(group.axes), group.rows
        if group.fusibility is Fusibility.FINISH or fusibility is Fusibility.FINISH:
            return (
                group.fusibility is Fusibility.FINISH and free == rows and (fusibility is Fusibility.FINISH or not over)
            )
        if group.pairwise or pairwise:
            return group.pairwise and related and self._fits_pairwise(group, statement, fusibility, pairwise)
        if fusibility is Fusibility.PARTIAL and group.summed not in (frozenset(), over):
            return False

        def suits(rows: frozenset[Axis], summed: frozenset[Axis]) -> bool:
            return rows == summed if self._target.reduces_cooperatively else bool(rows & summed)

        if rows is None:
            return domain == known and (
                fusibility is Fusibility.PARTIAL or not over or not group.summed or suits(free, group.summed)
            )
        if fusibility is Fusibility.PARTIAL:
            return rows <= domain <= known and suits(rows, over)
        if not rows <= free or (over and free != rows):
            return False
        if domain <= known:
            return True
        # New inner loops run on one thread for each row, and want the row that the group has just read.
        size = volume(domain)
        enough_rows = self._sizes.at_least(volume(rows), TASKS_PER_CORE * self._target.cores)
        small = self._sizes.at_least(PARALLEL_WORK, size)
        return related and (small or (enough_rows and self._sizes.at_least(volume(known) * 4, size)))

    def _fits_pairwise(self, group: FusionGroup, statement: Statement, fusibility: Fusibility, pairwise: bool) -> bool:
        free, rows = frozenset(statement.axes), group.rows
        if rows is None or fusibility is Fusibility.PARTIAL:
            return False
        if not statement.over:  # work after the reductions
            segments = filter(None, (segment_of(m.reducer, m.over, m.value) for m, _ in group.members))
            if any(statement.indices[-1].axes & segment.count.axes for segment in segments):
                return False  # segments end one at a time, and would each write a sliver of many cache lines
            return any(free == set(member.axes) for member, _ in group.members)
        if not pairwise or not set(statement.over) <= set(group.axes) - rows:
            return False
        if self._target.has_shared_memory:  # a tile there makes one pass
            is_alike = all(set(m.over) in (set(), set(statement.over)) for m, _ in group.members)
            is_apart = all(load.source not in group.written for load in statement.loads)
            return free == rows and is_alike and is_apart and sum(bool(m.over) for m, _ in group.members) < 2
        if any(
            node in group.nodes and _is_costly(node) and node.axes & set(statement.over) for node in statement.nodes
        ):
            return bool(free) and (rows <= free or free <= rows)
        return free == rows and not statement.nested and sum(bool(m.over) for m, _ in group.members) < 2


def _cost(nodes: set[Node]) -> int:
    return sum(node.primitive.cost for node in nodes if isinstance(node, Apply))


def _is_costly(node: Node) -> bool:
    return isinstance(node, Reduce) or (isinstance(node, Apply) and node.primitive.cost >= COSTLY)


def _match(load: Load, theirs: tuple[Index, ...], matched: dict[Axis, Axis], loosely: bool = False) -> bool:
    """Pair each axis of `load` with one that has the same stride and extent in the same dimension of `theirs`."""
    for mine, other in zip(load.indices, theirs, strict=True):
        for axis in in_order(mine.axes):
            stride = mine.stride(axis)
            twins = [a for a in in_order(other.axes) if a.extent is axis.extent and other.stride(a) is stride]
            twins = [twin for twin in twins if not isinstance(twin, NestedAxis)]
            if isinstance(axis, NestedAxis) or not twins or stride in (None, ZERO):
                if loosely:
                    continue
                return False
            if matched.setdefault(axis, twins[0]) is not twins[0]:
                return False
    return len(set(matched.values())) == len(matched)


def _name_axes(
    known: list[Axis], rows: frozenset[Axis] | None, statement: Statement, matched: dict[Axis, Axis]
) -> dict[Axis, Axis]:
    """Give each of a statement's axes a name in the group. Equal extents almost always mean the same axis."""
    names = dict(matched)
    added = 0
    for axis in statement.axes + statement.over:
        if axis not in names:
            unused = [other for other in known if other.extent is axis.extent and other not in names.values()]
            unused.sort(key=lambda other: (other in (rows or ())) == (axis in statement.over))
            if not unused:
                unused, added = [Axis(f"a{len(known) + added}", axis.extent)], added + 1
            names[axis] = unused[0]
    return names
