"""Choosing a kernel's schedule from its strides and its reuse."""

from collections import Counter
from dataclasses import replace
from math import prod

from opwright.ir.definitions import Load
from opwright.ir.expressions import Apply
from opwright.ir.index import Axis, Index, ceil_div, product, total
from opwright.ir.reductions import SUM, Reduce
from opwright.ir.sizes import Sizes
from opwright.schedule.choices import Choose
from opwright.schedule.gpu import gpu_schedule
from opwright.schedule.kernel import Kernel, Write
from opwright.schedule.limits import LONG_GPU_SUM, SUM_BLOCK
from opwright.schedule.online_softmax import stream_softmax
from opwright.schedule.parts import cut_into_parts
from opwright.schedule.record import Schedule, SumBlock
from opwright.schedule.rows import scatter_schedule, streaming_schedule
from opwright.schedule.segments import end_loops_at_counts
from opwright.schedule.staging import capacity, stage_across_loops, stage_between_passes, stage_tables
from opwright.schedule.statements import is_nested_axis
from opwright.schedule.target import Target
from opwright.schedule.tiles import nested_rows, tile_schedule

_SHORT_BLOCK = 16
_MOST_COPIES = 6000  # of nodes in the generated code


def schedule_kernel(
    kernel: Kernel, budget: Index, sizes: Sizes, target: Target, choose: Choose
) -> tuple[Kernel, Schedule]:
    """The schedule of a normalised kernel, and the kernel rewritten to have the loops and stages that it speaks of."""
    searched = [r.over[0] for r in kernel.reductions if r.reducer.finds_position]
    wide_positions = any(sizes.at_least(axis.extent, 2**30) for axis in searched)
    if target.groups:
        kernel, schedule = gpu_schedule(kernel, sizes, target, choose)
    else:
        kernel, schedule = _cpu_schedule(kernel, budget, sizes, target, choose)
    blocks = _sum_blocks(kernel, schedule, sizes, target)
    return kernel, replace(schedule, blocks=blocks, wide_positions=wide_positions)


def _cpu_schedule(
    kernel: Kernel, budget: Index, sizes: Sizes, target: Target, choose: Choose
) -> tuple[Kernel, Schedule]:
    if kernel.scatters:
        schedule = scatter_schedule(kernel, sizes, target)
    else:
        tiled = (
            tile_schedule(kernel, sizes, target) if kernel.pairwise and (kernel.reductions or kernel.summed) else None
        )
        schedule = tiled or streaming_schedule(kernel, sizes, target)
    schedule = _with_chosen_unrolling(schedule, choose)
    if kernel.summed:
        kernel, schedule = cut_into_parts(kernel, schedule, sizes)
    if kernel.reductions:
        kernel, schedule = end_loops_at_counts(kernel, schedule)
        if schedule.strategy == "Tile":
            kernel, schedule = stage_tables(kernel, schedule, sizes)
        streamed = stream_softmax(kernel, schedule, sizes) if schedule.strategy == "Tile" else None
        kernel, schedule = streamed or stage_between_passes(kernel, schedule, sizes)
        kernel, schedule = stage_across_loops(kernel, schedule, budget, sizes)
    if schedule.strategy == "Tile":
        schedule = _tile_nested_reductions(kernel, schedule, target)
    schedule = _within_code_limit(kernel, schedule)
    return kernel, _without_idle_loops(kernel, schedule, sizes) if target.language != "llvm" else schedule


def _without_idle_loops(kernel: Kernel, schedule: Schedule, sizes: Sizes) -> Schedule:
    """Where compiling is slow, a tile leaves out the loops that these sizes never enter.

    Not for its rows, which are what varies from call to call, as the tokens of a text do. Any other kernel leaves out
    only the unrolled loop of a narrow image.
    """
    axes = [axis for axis in kernel.axes if schedule.step(axis) > 1 and not axis.extent.axes]
    even: frozenset[Axis] = frozenset()
    if schedule.strategy == "Tile":
        axes = [axis for axis in axes if axis in schedule.vector or schedule.step(axis) in (8, schedule.lanes)]
        even = frozenset(axis for axis in axes if sizes.equal(axis.extent % schedule.step(axis), 0))
    else:
        axes = [axis for axis in axes if axis in schedule.vector and len(kernel.axes) > 3]
    short = frozenset(axis for axis in axes if not sizes.at_least(axis.extent, schedule.step(axis)))
    return replace(schedule, even=even, short=short)


def _with_chosen_unrolling(schedule: Schedule, choose: Choose) -> Schedule:
    lanes = choose("lanes", schedule.lanes, sorted({schedule.lanes, max(2, schedule.lanes // 2)}))
    unroll = {}
    for n, axis in enumerate(schedule.sorted(schedule.unroll)):
        options = (1, 2, 3, 4) if axis in schedule.vector else (1, 2, 3, 4, 6, 8, 12)
        unroll[axis] = choose(f"unroll{n}", schedule.unroll[axis], options)
    return replace(schedule, lanes=lanes, unroll=unroll)


def work_of(kernel: Kernel) -> Index:
    """Roughly how many operations on single elements the kernel does. A memory access counts as several."""
    counts: Counter[frozenset[Axis]] = Counter()
    for node in kernel.nodes:
        if isinstance(node, Write):
            counts[frozenset(node.loops)] += 4
        elif isinstance(node, Reduce):
            counts[node.axes.union(node.over)] += 1
        elif isinstance(node, Apply | Load):
            counts[node.axes] += node.primitive.cost if isinstance(node, Apply) else 2
    return total(product(map(capacity, axes)) * count for axes, count in counts.items())


def _tile_nested_reductions(kernel: Kernel, schedule: Schedule, target: Target) -> Schedule:
    unroll = dict(schedule.unroll)
    for reduction in kernel.reductions:
        if is_nested_axis(reduction.over[0]) and reduction.axes:
            home = schedule.sorted(reduction.axes)[-1]
            if home not in schedule.grid and all(
                unroll.get(a, 1) == 1 for a in reduction.axes - schedule.vector - {home}
            ):
                siblings = sum(home in other.axes for other in kernel.reductions if other.over == reduction.over)
                unroll[home] = max(1, nested_rows(schedule, target) // siblings)
    return replace(schedule, unroll=unroll)


def _within_code_limit(kernel: Kernel, schedule: Schedule) -> Schedule:
    """Each unrolled loop around a node multiplies its copies, by its own count and one more for the remainder."""
    counts = Counter(node.axes for node in kernel.nodes if isinstance(node, Apply | Load | Reduce))
    unroll = dict(schedule.unroll)

    def copies(axis: Axis) -> int:
        return unroll.get(axis, 1) + (unroll.get(axis, 1) > 1 or axis in schedule.vector)

    while sum(count * prod(map(copies, axes)) for axes, count in counts.items()) > _MOST_COPIES:
        widest = max(schedule.sorted(unroll), key=unroll.__getitem__, default=None)
        if widest is None or unroll[widest] == 1:
            break
        unroll[widest] //= 2
    return replace(schedule, unroll=unroll)


def _sum_blocks(kernel: Kernel, schedule: Schedule, sizes: Sizes, target: Target) -> dict[Axis, SumBlock]:
    """The error of a running sum grows with its length, so a long one is taken in two levels."""
    blocks = {}
    for reduction in kernel.reductions:
        if reduction.reducer is not SUM or not reduction.dtype.is_float:
            continue
        if not (over := schedule.loops(reduction.over)):
            continue
        vectorised = schedule.vector.isdisjoint(reduction.axes)
        steps = {axis: schedule.step(axis) if vectorised and axis in schedule.vector else 1 for axis in over}
        trips = [ceil_div(capacity(axis), steps[axis]) for axis in over]
        # A tile has too many accumulators to empty them often. A nested sum is blocked alike under every strategy.
        is_tiled = schedule.strategy == "Tile" or is_nested_axis(over[0]) or schedule.on_gpu
        longest, block = (2 * SUM_BLOCK,) * 2 if is_tiled else (SUM_BLOCK, _SHORT_BLOCK)
        if schedule.on_gpu and not is_nested_axis(over[0]):
            longest, block = (LONG_GPU_SUM,) * 2 if schedule.strategy == "Tile" else (SUM_BLOCK // 2, _SHORT_BLOCK)
        for place in reversed(range(len(over))):
            if not sizes.at_least(longest, product(trips[place:])):
                wide = not is_tiled or not sizes.at_least(longest * SUM_BLOCK, product(trips))
                unrolled = schedule.unroll.get(over[place], 1) if steps[over[place]] == 1 else 1
                blocks[over[place]] = SumBlock(
                    ceil_div(ceil_div(block, unrolled), product(trips[place + 1 :])), wide and target.has_float64
                )
                break
    return blocks
