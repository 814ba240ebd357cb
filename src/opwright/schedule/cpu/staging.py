"""Deciding what a thread keeps in scratch memory instead of computing or gathering it again."""

from collections import defaultdict
from dataclasses import replace

from opwright.ir.definitions import Load, is_local, loads_in
from opwright.ir.dtypes import BOOL
from opwright.ir.expressions import TRUE, Apply, Expr
from opwright.ir.index import ONE, ZERO, Axis, Index, capacity, index, product, substitute
from opwright.ir.kernel.buckets import SUM_BLOCK
from opwright.ir.kernel.nodes import Kernel, NestedAxis, Stage, StageLoad, Write, is_nested
from opwright.ir.kernel.traits import is_gathered, table_row
from opwright.ir.node import Node, Steps, run_steps
from opwright.ir.reductions import Reduce
from opwright.ir.sizes import Sizes
from opwright.schedule.context import ScheduleContext, Scheduled
from opwright.schedule.record import Schedule, Strategy

_WORTH_KEEPING = 10  # operations
_NESTED = 1000
_CACHED_PANEL = 16 << 10  # bytes


def stage_between_passes(kernel: Kernel, schedule: Schedule, sizes: Sizes) -> Scheduled:
    """Keep a costly value that several passes over a row need, as softmax needs its exponentials twice."""
    if kernel.rows is None or not kernel.reductions or schedule.is_blocked:
        return kernel, schedule
    rows, depth = kernel.rows, _pass_depths(kernel)
    passes: dict[Node, set[object]] = defaultdict(set)
    frontier = set()
    # Writes join the last pass, which is that of the last reduction unless one of them waits for it.
    last = max([*(depth[w] + 1 for w in kernel.writes if not rows.issuperset(w.loops)), *depth.values()])
    for node in reversed(kernel.nodes):
        own = passes[node]
        if isinstance(node, Write):
            own = {(last, frozenset()) if schedule.strategy is Strategy.ROW else "last"}
        elif isinstance(node, Reduce) and not is_nested(node):
            own = {(depth[node], node.axes - rows)}
        for child in node.children:
            if isinstance(child, Expr):
                if passes[child] and passes[child] != own:
                    frontier.add(child)
                passes[child] |= own

    costs: dict[Node, int] = {}

    def keep(original: Node, node: Node) -> Node:
        nonlocal schedule
        over = schedule.sorted(original.axes - rows)
        if not isinstance(node, Expr) or not over:
            return node
        below = sum(costs.get(child, 0) for child in original.children)
        costs[original] = min(below + _own_cost(original, schedule), 10 * _NESTED)
        if (
            original not in frontier
            or costs[original] < _WORTH_KEEPING
            or any(isinstance(axis, NestedAxis) for axis in over)
        ):
            return node
        length = product(map(capacity, over))
        short = SUM_BLOCK * (64 if schedule.vector.intersection(over) else 2)
        if node.dtype is BOOL or (costs[original] < _NESTED and not sizes.at_least(short, length)):
            return node
        stage = Stage(over, node)  # filled by the first pass that needs it
        if costs[original] >= _NESTED and schedule.strategy is Strategy.TILE:
            stage, schedule = _stage_in_own_loops(node, over, schedule)
        costs[original] = 0
        return StageLoad(stage, tuple(map(index, over)))

    kernel = kernel.rewritten(rule=keep)
    return kernel, schedule


def _own_cost(node: Node, schedule: Schedule) -> int:
    if isinstance(node, Load):
        return _WORTH_KEEPING * any(is_gathered(node.indices[0], axis) for axis in schedule.vector & node.axes)
    return node.primitive.cost if isinstance(node, Apply) else _NESTED * isinstance(node, Reduce)


def _pass_depths(kernel: Kernel) -> dict[Node, int]:
    depths: dict[Node, int] = {}
    for node in kernel.nodes:
        below = max((depths.get(child, 0) for child in node.children), default=0)
        depths[node] = below + (isinstance(node, Reduce) and not is_nested(node))
    return depths


def pack_tables(kernel: Kernel, schedule: Schedule, context: ScheduleContext) -> Scheduled:
    """Pack a tile's columns of a matrix whose rows are picked by data, as in a sparse product."""
    if schedule.strategy is not Strategy.TILE or not kernel.reductions or schedule.is_blocked:
        return kernel, schedule
    (vector,), sizes = schedule.vector, context.sizes
    staged = {}
    for load in (node for node in kernel.nodes if isinstance(node, Load) and node.mask is TRUE):
        if (found := table_row(load, vector)) is not None:
            row, count, stride = found
            if sizes.at_least(product(map(capacity, load.axes - {vector})), count * 4):
                rows = Axis("table", count)
                whole = load.source.at([load.indices[0] + (index(rows) - row) * stride])
                stage, schedule = _stage_in_own_loops(whole, (rows,), replace(schedule, order=(*schedule.order, rows)))
                staged[load] = StageLoad(stage, (row,))
    return kernel.rewritten(staged), schedule


def stage_across_loops(kernel: Kernel, schedule: Schedule, context: ScheduleContext) -> Scheduled:
    """Keep what does not depend on some loop around it: a tile's panel, or a nested reduction."""
    if not kernel.reductions:
        return kernel, schedule
    stager = _LoopStager(schedule, context.scratch_elements, context.sizes)
    writes = tuple(run_steps(stager.visit(write, ())) for write in kernel.writes)
    return replace(kernel, writes=writes), stager.schedule


class _LoopStager:
    def __init__(self, schedule: Schedule, most_elements: Index, sizes: Sizes) -> None:
        self.schedule = schedule
        self.most_elements = most_elements
        self.sizes = sizes
        self.done: dict[tuple[Node, tuple[Axis, ...]], Node] = {}

    def visit(self, node: Node, loops: tuple[Axis, ...]) -> Steps[Write]:
        """`loops` are the loops around the node's user. The node itself is computed in the last that it needs."""
        loops = loops[: max((place + 1 for place, axis in enumerate(loops) if axis in node.axes), default=0)]
        if (node, loops) not in self.done:
            over = self._axes_to_stage(node, loops)
            if over:
                assert isinstance(node, Expr)
                stage, self.schedule = _stage_in_own_loops(node, over, self.schedule)
                stage = yield self.visit(stage, loops)
                self.done[node, loops] = StageLoad(stage, tuple(map(index, over)))
            else:
                own = node.loops if isinstance(node, Write | Stage) else node.over if isinstance(node, Reduce) else ()
                inside = loops + self.schedule.sorted(own)
                changed = {}
                for child in node.children:
                    if is_local(child):
                        changed[child] = yield self.visit(child, inside)
                self.done[node, loops] = node.rebuilt(changed)
        return self.done[node, loops]  # type: ignore[return-value]

    def _axes_to_stage(self, node: Node, loops: tuple[Axis, ...]) -> tuple[Axis, ...]:
        skipped = [place for place, axis in enumerate(loops) if axis not in node.axes]
        if not skipped or not isinstance(node, Load | Apply | Reduce) or node.dtype is BOOL:
            return ()
        vector = next((place for place, axis in enumerate(loops) if axis in self.schedule.vector & node.axes), None)
        if self.schedule.strategy is Strategy.TILE and vector is not None and skipped[-1] > vector:
            first = next(place for place in skipped if place > vector)
            over = tuple(axis for axis in loops[first:] if axis in node.axes)
            steps = [(self.schedule.step(loops[place]), capacity(loops[place])) for place in skipped if place > vector]
            is_used_once = isinstance(node, Load) and all(self.sizes.at_least(*pair) for pair in steps)
            is_packed = isinstance(node, Load) and _is_panel(node, loops[vector], over, self.schedule)
            if (
                not (is_used_once or is_packed)
                and loops[-1] not in self.schedule.grid
                and self._fits(over)
                and loads_in([node])
            ):
                return over
        if isinstance(node, Reduce):
            for first in skipped:
                over = tuple(axis for axis in loops[first:] if axis in node.axes)
                if self._fits(over):
                    return over
        return ()

    def _fits(self, over: tuple[Axis, ...]) -> bool:
        if any(axis.extent.axes.intersection(over) for axis in over):
            return False  # a stage's own loops do not depend on each other
        return self.sizes.at_least(self.most_elements, product(map(capacity, over)) * (1 if len(over) == 1 else 16))


def _is_panel(load: Load, vector: Axis, over: tuple[Axis, ...], schedule: Schedule) -> bool:
    """Whether it lies in memory as its stage would, or in so little that the first cache holds it anyway."""
    offset, stride = load.indices[0], load.indices[0].stride(over[0])
    if load.mask is not TRUE or offset.stride(vector) is not ONE or len(over) > 1 or stride is None:
        return False
    span = (stride * over[0].extent * load.dtype.size).constant
    return stride.constant == schedule.step(vector) or (span is not None and 0 < span <= _CACHED_PANEL)


def _stage_in_own_loops(node: Expr, over: tuple[Axis, ...], schedule: Schedule) -> tuple[Stage, Schedule]:
    """The loops that fill the stage get axes of their own, so they can be unrolled in their own way."""
    own = tuple(Axis(f"s{axis.name}", axis.extent) for axis in over)
    renamed = dict(zip(over, map(index, own), strict=True))
    order, unroll = list(schedule.order), dict(schedule.unroll)
    twins = dict(zip(over, own, strict=True))
    # A loop inside whose extent depends on those axes, as a segment's does, becomes a new loop too.
    for axis in schedule.order:
        if axis not in twins and not axis.extent.axes.isdisjoint(over):
            twins[axis] = substitute(axis, renamed)
            unroll[twins[axis]] = unroll.get(axis, 1)
    for axis, twin in twins.items():
        if twin not in order:
            order.insert(order.index(axis), twin)
    body = substitute(node, renamed)
    for load in loads_in([body]):
        offset = load.indices[0]
        crossed = any(offset.stride(axis) is not ZERO and is_gathered(offset, axis) for axis in schedule.vector)
        if crossed and offset.stride(own[-1]) is ONE:
            unroll[own[-1]] = min(8, schedule.lanes)  # loaded along its rows, and transposed in registers
    vector = schedule.vector | {twin for axis, twin in twins.items() if axis in schedule.vector}
    return Stage(own, body), replace(schedule, order=tuple(order), unroll=unroll, vector=vector)
