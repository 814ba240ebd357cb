"""The Map, Row and Scatter strategies on a GPU.

Each row is given to a team of work-items, which share the loops inside it and combine what they reduce. Neighbouring
work-items take neighbouring elements, whether those lie along a row or across the rows. A team keeps a row of moderate
length in registers between its passes. A Map is the case of teams of one.
"""

from dataclasses import replace

from opwright.ir.definitions import Load
from opwright.ir.expressions import NotNegative
from opwright.ir.index import ONE, Axis, Index, Least, capacity, ceil_div, flatten, index, product, substitute
from opwright.ir.kernel.nodes import SPLIT, Kernel, NestedAxis, Write
from opwright.ir.kernel.traits import best_vector_axis, cost, memory_order
from opwright.ir.node import Node
from opwright.ir.primitives import select
from opwright.ir.reductions import Reduce, bound_axes
from opwright.ir.sizes import Sizes
from opwright.schedule.context import Choose, Scheduled
from opwright.schedule.gpu.digits import Spread, count_of, power_to_cover, powers, spread
from opwright.schedule.record import Schedule, Strategy
from opwright.target import Target

_MOST_COPIED = 1600  # operations in a work-item's unrolled body
_MOST_HELD = 4  # vectors of a row in one work-item
_WAVES = 4  # work-groups for each compute unit, where their number is ours to choose


def team_schedule(kernel: Kernel, sizes: Sizes, target: Target, choose: Choose) -> Scheduled:
    return _Teams(kernel, sizes, target, choose).schedule()


class _Teams:
    def __init__(self, kernel: Kernel, sizes: Sizes, target: Target, choose: Choose) -> None:
        assert target.work_groups is not None
        self.kernel, self.sizes, self.target, self.choose = kernel, sizes, target, choose
        self.most_items = min(target.work_groups.items, 512)
        own = memory_order(kernel, [axis for axis in kernel.axes if not isinstance(axis, NestedAxis)], sizes)
        self.best = best_vector_axis(kernel, kernel.outer if kernel.scatters else own, sizes)
        self.own = sorted(own, key=lambda axis: axis is self.best)
        # Partial sums over the very rows are taken as a team goes from row to row. Any others are its own reductions.
        self.sums_rows = bool(kernel.summed) and kernel.summed == kernel.rows
        self.rows = [a for a in self.own if a in kernel.outer and (self.sums_rows or a not in kernel.summed)]
        self.is_across = self.best in self.rows
        self.is_ragged = any(axis.extent.axes for axis in own)
        self.cost = max(1, cost(kernel.nodes))
        self.lane = self._lane()
        self.inners = {inner for binder in kernel.binders if (inner := self._inner(binder))}
        self.most_held = self._most_held() if self.inners else 1
        self.held: dict[Axis, None] = {}
        self.serial: dict[Axis, None] = {}

    def schedule(self) -> Scheduled:
        kernel, choose = self.kernel, self.choose
        row_lane = self.lane if self.is_across else None
        rows = count_of(self.rows, row_lane)
        team = self._team_size(rows)
        group = self.most_items
        if not self.target.is_inside_kernel:
            group = choose("group", min(256 if self.is_across else 128, group), powers(32, group))
        self.member = Axis("member", index(team))
        teams = self.teams = Axis("team", index(max(1, group // team)))
        together = Axis("together", index(self._rows_together(rows)))
        self.held[together] = None
        batches = ceil_div(rows, teams.extent * together.extent)
        self.split: Axis | None = None
        waves = choose("waves", _WAVES, (1, 2, 3, 4, 6, 8, 16)) if kernel.summed else 1
        self.wanted_splits = ceil_div(waves * self.target.cores, ONE if self.sums_rows else batches)
        if self.sums_rows:
            turn = Axis("turn", ceil_div(batches, self.wanted_splits))
            self.serial[turn] = None
            grid = Axis("group", ceil_div(batches, turn.extent))
            across = spread(self.rows, (grid, turn, teams), row_lane)
        else:
            grid = Axis("group", batches)
            across = spread(self.rows, (grid, together, teams), row_lane)

        def spread_reduction(original: Node, node: Node) -> Node:
            is_shared = isinstance(node, Reduce) and self._inner(node.over)
            return self._along(node.over).reduced(node.reducer, node.body) if is_shared else node  # type: ignore[attr-defined]

        updated = kernel.updated
        writes, counted = [], [grid]
        is_long = self.sums_rows and any(self._trips(self._inner(w.loops))[0] is not ONE for w in kernel.writes)
        for write in kernel.rewritten(rule=spread_reduction).writes:
            along = self._along(write.loops)
            if write.reducer is None or kernel.scatters:
                writes.append(across.written(along.written(write, updated), updated))
            elif self.sums_rows:
                writes.append(self._over_rows(along.written(write), across, grid, is_long))
                counted = [grid, *(d for d in across.digits if d is not grid and d not in self.serial and is_long)]
            else:
                assert self.split is not None
                counted, along = (
                    [self.split],
                    replace(along, digits=tuple(d for d in along.digits if d is not self.split)),
                )
                total = along.reduced(write.reducer, write.value)
                whole = write.changed(loops=(*self.rows, self.split), value=total, reducer=None)
                writes.append(across.written(self._along(()).written(whole)))
        kernel = replace(kernel, writes=tuple(writes))
        if kernel.summed:
            kernel = kernel.rewritten({SPLIT: flatten(map(index, counted), (axis.extent for axis in counted))})

        grid_axes = bound_axes([self.split, grid] if self.split else [grid])
        items = bound_axes((self.member, teams) if self.is_across else (teams, self.member))
        vector = [self.lane] if self.lane in kernel.axes else []
        held = (*bound_axes(self.held), *vector)
        ambient = (*grid_axes, *items, *held)
        rest = sorted((a for a in kernel.axes if a not in ambient), key=self._depth)
        schedule = Schedule(
            Strategy.untiled(kernel), (*ambient, *rest), grid_axes, frozenset(vector), _count(self.lane)
        )
        unroll = {axis: _count(axis) for axis in held if axis is not self.lane}
        parts = product(axis.extent for axis in counted)
        return kernel, replace(schedule, items=items, held=held, unroll=unroll, splits=parts, grid_is_launched=True)

    def _depth(self, axis: Axis) -> tuple[bool, bool, int]:
        names = [] if self.kernel.scatters else [other.name for other in self.own]  # updates keep their order
        return (
            isinstance(axis, NestedAxis),
            axis not in self.serial,
            names.index(axis.name) if axis.name in names else 0,
        )

    def _inner(self, binder: tuple[Axis, ...]) -> tuple[Axis, ...]:
        return tuple(axis for axis in self.own if axis in binder and axis not in self.rows)

    def _lane(self) -> Axis | None:
        """Enough elements for the narrowest contiguous access to move 16 bytes."""
        kernel, best = self.kernel, self.best
        if best is None or kernel.scatters or self.is_ragged:
            return None
        if self.target.is_inside_kernel and (kernel.reductions or kernel.summed):
            return None  # its operands are in cache, and each lane would be combined across the team on its own
        loads = [(node.source, node.indices[0]) for node in kernel.nodes if isinstance(node, Load)]
        accesses = [*loads, *((write.buffer, write.offset) for write in kernel.writes)]
        widths = [buffer.dtype.size for buffer, offset in accesses if offset.stride(best) is ONE]
        most = min(8, 16 // min(widths), 32 // max(widths)) if widths else 1
        options = [n for n in powers(1, most) if n == 1 or self.sizes.equal(best.extent % n, 0)]
        lanes = self.choose("lanes", max(n for n in options if n == 1 or n * self.cost <= _MOST_COPIED), options)
        return Axis("lane", index(lanes)) if lanes > 1 else None

    def _lane_of(self, inner: tuple[Axis, ...]) -> Axis | None:
        if self.lane is None or self.is_across or not inner:
            return None
        return self.lane if self.sizes.equal(inner[-1].extent % self.lane.extent, 0) else None

    def _team_size(self, rows: Index) -> int:
        if not self.inners or self.kernel.scatters or self.is_ragged:
            return 1
        sizes, filled = self.sizes, self.target.cores * 1024
        most = self.most_items
        if self.is_across:
            side_by_side = 32 if self.kernel.summed or sizes.at_least(rows, 32 * self.target.cores) else 8
            most = max(1, min(256, most) // power_to_cover(rows, side_by_side, sizes))
        elif self.kernel.pairwise:
            most = min(most, 32 if sizes.at_least(rows, 8 * self.target.cores) else 256)
        each = self.most_held if sizes.at_least(rows, 2 * self.target.cores) or self.is_across else 1
        team = max(power_to_cover(count_of(inner, self._lane_of(inner)), most, sizes, each) for inner in self.inners)
        if self.is_across and sizes.at_least(rows, filled):
            team = 1
        return self.choose("team", team, powers(1, self.most_items))

    def _most_held(self) -> int:
        most = min(_MOST_HELD if _count(self.lane) < 8 else 2, _MOST_COPIED // (self.cost * _count(self.lane)))
        return self.choose("held", max(1, most), (1, 2, 4))

    def _rows_together(self, rows: Index) -> int:
        """Several loads in flight hide the memory's latency, and pairwise rows share what they load."""
        kernel, at_least = self.kernel, self.sizes.at_least
        if kernel.scatters or self.is_ragged or self.sums_rows:
            return 1
        count = 1
        if not self.inners and at_least(rows, self.target.cores * 2048):
            count = 2 if self.lane else 4
        elif kernel.pairwise and not self.is_across and at_least(rows, self.target.cores * 32):
            count = 4 if len(kernel.reductions) <= 4 else 2
        while count > 1 and count * self.cost * _count(self.lane) > _MOST_COPIED // 2:
            count //= 2
        return self.choose("together", count, (1, 2, 4))

    def _trips(self, inner: tuple[Axis, ...]) -> tuple[Index, int]:
        """How often a member goes round its loop, and how many vectors it takes each time."""
        if inner and self._is_serial(inner):
            return product(map(capacity, inner)), 1
        count, team, most = count_of(inner, self._lane_of(inner)), _count(self.member), self.most_held
        most = max(1, most // _count(next(iter(self.held))))
        for held in range(1, most + 1):
            if self.sizes.at_least(team * held, count):
                return ONE, held
        return ceil_div(count, team * most), most

    def _is_serial(self, inner: tuple[Axis, ...]) -> bool:
        is_cut = bool(self.kernel.summed) and not self.sums_rows
        return self.member.extent is ONE and not self._lane_of(inner) and not is_cut

    def _along(self, binder: tuple[Axis, ...]) -> Spread:
        inner = self._inner(binder)
        if inner and self._is_serial(inner):
            return Spread(inner, {})
        trips, count = self._trips(inner)
        digits = []
        if inner and self.kernel.summed and not self.sums_rows:
            length = ceil_div(trips, Least.build(self.wanted_splits, ceil_div(trips, 4)))
            self.split = Axis("part", ceil_div(trips, length))
            digits, trips = [self.split], length
        digits += [Axis("trip", trips), Axis("held", index(count)), self.member]
        self.held[digits[-2]] = None
        return spread(inner, digits, self._lane_of(inner))

    def _over_rows(self, write: Write, across: Spread, grid: Axis, is_long: bool) -> Write:
        """The sums stay in registers if the row does. Otherwise each team adds to a part of its own in memory."""
        assert write.reducer is not None
        kept = tuple(axis for axis in write.loops if axis not in self.rows)
        others = tuple(digit for digit in across.digits if digit is not grid)
        if not is_long:
            total = replace(across, digits=others).reduced(write.reducer, write.value)
            teams = [digit for digit in others if digit is self.teams]
            mask = write.mask & NotNegative.build(-index(self.teams)) if teams else write.mask
            return write.changed(loops=(grid, *teams, *kept), value=total, mask=mask, reducer=None)
        value = select(across.inside, substitute(write.value, across.point), write.reducer.identity(write.value.dtype))
        fresh = NotNegative.build(-index(next(iter(self.serial))))
        return write.changed(loops=(*across.digits, *kept), value=value, fresh=fresh)


def _count(axis: Axis | None) -> int:
    return (axis.extent.constant or 1) if axis else 1
