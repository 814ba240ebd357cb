"""How the blocks of a pairwise formula are shared out: between a CPU's threads, or between a GPU's work-groups."""

from collections.abc import Mapping
from dataclasses import dataclass

from opwright.ir.definitions import Definition, Program
from opwright.ir.index import ONE, Index, ceil_div, index, total
from opwright.ir.kernel.buckets import COSTLY, TASKS_PER_CORE
from opwright.plan.cost import WORKING_BYTES, cost_of_element
from opwright.plan.pairs.online_softmax import Factors, online_sums
from opwright.plan.pairs.region import PairRegion
from opwright.target import Target

BLOCK = 64  # rows and columns. A few such blocks of float32 stay in the first cache.
_FEWEST_ROWS = 16


@dataclass(frozen=True)
class Blocking:
    height: int
    groups: Index  # they take blocks of rows in turn, so that a triangle is shared out evenly
    online: list[Mapping[Definition, Factors]]  # the passes that join the first
    strips: list[list[Definition]]  # for each other pass, the pairs that it keeps for a later one


def blocking_for(region: PairRegion, program: Program, target: Target) -> Blocking:
    return (_for_work_groups if target.has_shared_memory else _for_threads)(region, program, target)


def _for_work_groups(region: PairRegion, program: Program, target: Target) -> Blocking:
    """They are too many to have a strip each."""
    online = online_sums(region)
    groups = index(groups_that_fit(region, program, target)) if region.shared else ceil_div(region.rows.extent, BLOCK)
    return Blocking(BLOCK, groups, online, [[] for _ in region.passes[len(online) :]])


def _for_threads(region: PairRegion, program: Program, target: Target) -> Blocking:
    """A block has fewer rows where its strips would outgrow the thread's share of the working memory."""
    sizes, cores, online = region.sizes, target.cores, online_sums(region)
    online = online if 1 + len(online) == len(region.passes) else []
    strips = [[]] if online else _kept_in_strips(region)
    row_bytes, height = region.columns.extent * sum(tensor.dtype.size for kept in strips for tensor in kept), BLOCK
    most = min(WORKING_BYTES, program.memory.limit or WORKING_BYTES) // 2
    while height > _FEWEST_ROWS and not sizes.at_least(most, row_bytes * height):
        height //= 2
    if any(root in region.rows.dims for root in region.shared) or sizes.at_least(
        region.members, TASKS_PER_CORE * cores
    ):
        return Blocking(height, ONE, online, strips)
    groups = next(n for n in range(1, cores + 1) if sizes.equal(region.members * n % cores, 0))
    return Blocking(height, index(groups), online, strips)


def groups_that_fit(region: PairRegion, program: Program, target: Target) -> int:
    """A power of two that gives a GPU tasks enough, or else the most whose partial results fit the allowance."""
    shared, sizes, groups = region.shared, region.sizes, 1
    while (
        not any(root in region.rows.dims for root in shared)
        and not sizes.at_least(region.members * groups, target.workers)
        and sizes.at_least(region.rows.extent, 2 * groups * BLOCK)
        and sizes.at_least(program.memory.allowance, total(root.numel for root in shared) * 2 * groups)
    ):
        groups *= 2
    return groups


def _kept_in_strips(region: PairRegion) -> list[list[Definition]]:
    """For each pass, the pairs that it computes and a later one would otherwise compute again at some cost."""
    kept: list[list[Definition]] = []
    first: dict[Definition, int] = {}  # the pass that computes each
    for roots in region.passes:
        strips, costs = {tensor for earlier in kept for tensor in earlier}, dict[Definition, int]()
        for tensor in (tensor for tensor in region.pairs if tensor in first):
            below = max((costs.get(source, 0) for source in tensor.sources if source not in strips), default=0)
            costs[tensor] = below + (COSTLY if tensor in region.products else cost_of_element(tensor))
        strips.update(t for t, cost in costs.items() if cost >= COSTLY and cost_of_element(t) and t.dtype.is_float)
        for tensor in filter(region.is_pair, region.read_by(roots, strips)):
            if tensor in strips and tensor not in kept[first[tensor]]:
                kept[first[tensor]].append(tensor)
            first.setdefault(tensor, len(kept))
        kept.append([])
    return kept
