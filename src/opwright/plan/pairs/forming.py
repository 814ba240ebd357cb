"""Choosing the pairwise formulas that are computed in blocks.

Blocks pay where a mask empties some, and where one product of pairs feeds reductions along both sides, as in
attention's backward: nested in each of them, it would be computed once for each.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, permutations

from opwright.ir.definitions import (
    Define,
    Definition,
    Load,
    Program,
    RuleResult,
    defined,
    loads_in,
    local_nodes,
)
from opwright.ir.dtypes import BOOL
from opwright.ir.expressions import Apply, Expr
from opwright.ir.index import ONE, Index, total, volume
from opwright.ir.kernel.buckets import COSTLY, REUSE
from opwright.ir.node import Node, postorder, rewrite
from opwright.ir.reductions import SUM, Reduce
from opwright.ir.sizes import Sizes
from opwright.plan.cost import BYTE_PRICE, WORKING_BYTES, cost_of_element
from opwright.plan.draft import Draft
from opwright.plan.pairs.blocking import BLOCK, groups_that_fit
from opwright.plan.pairs.classes import parts_for_each_pair
from opwright.plan.pairs.masks import Masks
from opwright.plan.pairs.nests import in_blocks
from opwright.plan.pairs.online_softmax import online_sums
from opwright.plan.pairs.positions import as_plain_reductions
from opwright.plan.pairs.region import PairRegion, region_from
from opwright.plan.pairs.ties import looks_for_ties
from opwright.plan.storage import is_spared_for_blas
from opwright.plan.sweeps.footprint import Footprint
from opwright.target import Target

_SHORTEST_SIDE = 4 * BLOCK
_WIDEST = 256  # terms of a product of pairs. Past it the product is better stored than computed again for backward.
_MASK_SHARE = 4  # how many times more a pair must cost than classing it does


def block_pairs(draft: Draft) -> None:
    draft.program = with_blocked_pairs(draft.program, draft.sizes, draft.target)[0]


def with_blocked_pairs(program: Program, sizes: Sizes, target: Target) -> tuple[Program, set[Definition]]:
    """And the pairwise tensors, of the program as it was given, that are now computed in blocks."""
    blocked: set[Definition] = set()
    has_room = program.memory.limit is None or program.memory.limit >= WORKING_BYTES // 2  # for the threads' strips
    if not target.can_nest_kernels or target.is_inside_kernel or not has_room or not any(_seeds(program, sizes)):
        return program, blocked
    given, originals = program, {tensor: tensor for tensor in program.definitions}
    passed_over: set[Definition] = set()
    half_done: set[Definition] = set()  # swept along one side

    def rewritten(rule: Callable[[Node, Node], Node] | None, results: Mapping[Definition, Definition]) -> Program:
        nonlocal originals
        new = rewrite(program.outputs, rule, results, lambda node: not isinstance(node, Program))
        originals = {new[tensor]: original for tensor, original in originals.items() if tensor in new}
        return program.rewritten(rule, results)

    while plain := as_plain_reductions(program, lambda tensor: bool(_sides(tensor, sizes))):
        program = rewritten(None, plain)
    program = rewritten(partial(_named, sizes=sizes), {})
    while seed := next((tensor for tensor in _seeds(program, sizes) if tensor not in passed_over), None):
        passed_over.add(seed)
        if (region := _widest_region([seed], program, sizes)) is None:
            continue
        region = _widest_region([seed, *region.products], program, sizes) or region
        one_sided = None
        if not _fills_device(region, program, target):
            one_sided = _widest_region([seed, *region.products], program, sizes, reduces_rows=False)
        region = one_sided or region
        passed_over.update(region.pairs)
        if not _can_block(region, program, sizes):
            continue
        masks = Masks(region)
        repays = partial(_repays, masks=masks, region=region, sizes=sizes)
        used = [mask for mask in masks.found if repays(mask.removes)]
        # A part of a mask that costs too much as a whole can still empty blocks.
        removals = [
            part for mask in masks.found for part in ([mask.removes] if mask in used else filter(repays, mask.cases))
        ]
        pays = bool(removals) or seed in half_done or _shares_products(region, program, target)
        if any(is_spared_for_blas(tensor, program, sizes, target) for tensor in region.products):
            # Only skipping repays giving that up. And a BLAS has other bits, so it must serve both sides of a tie.
            pays = bool(removals) and not region.has_ties
        if pays and _fills_device(region, program, target):
            if one_sided:
                half_done.update([seed, *region.pairs])
                passed_over.difference_update([seed, *region.pairs])
            blocked.update(originals.get(tensor, tensor) for tensor in region.pairs)
            program = rewritten(None, in_blocks(region, masks, used, removals, Footprint(program, sizes, target)))
    return program if blocked else given, blocked


def stores_tied_products(draft: Draft) -> bool:
    """Whether it looks for ties in a stored product that its forward, or its backward, may compute in another way."""

    def parts(tensor: Definition) -> Sequence[Definition]:
        return tensor.sources if isinstance(tensor, Define) and not tensor.is_reduction else ()

    program, sizes = draft.program, draft.sizes
    tied = set(postorder([s for t in filter(looks_for_ties, program.definitions) for s in t.sources], parts))
    return any(
        not is_spared_for_blas(tensor, program, sizes, draft.target)
        for tensor in draft.stored
        if tensor in tied and isinstance(tensor, Define) and isinstance(tensor.body, Reduce)
        if tensor.body.reducer is SUM
    )


def _named(original: Node, node: Node, sizes: Sizes) -> Node:
    """A costly function of a pair gets a definition, so that it can be kept. A gradient has it in a longer formula."""
    if isinstance(node, RuleResult):
        return node.sources[0]
    if type(node) is Define:
        return defined(node.shape, node.body)
    if not (isinstance(node, Apply) and node.primitive.cost >= COSTLY and len(node.operands) == 1):
        return node
    (load,) = node.operands
    if not (isinstance(load, Load) and _sides(load.source, sizes)):
        return node
    return Define(load.source.shape, node.primitive(load.source.element)).at(load.indices, load.mask)


def _widest_region(
    seeds: list[Definition], program: Program, sizes: Sizes, reduces_rows: bool = True
) -> PairRegion | None:
    """Either side may be the rows."""
    starts = ((seed, sides) for seed in dict.fromkeys(seeds) for sides in permutations(_sides(seed, sizes), 2))
    regions = (region_from(seed, sides, program, sizes, reduces_rows) for seed, sides in starts)
    return max(filter(None, regions), key=lambda region: len(region.roots), default=None)


def _sides(tensor: Definition, sizes: Sizes) -> list[int]:
    """Its last two long dimensions, if it has so many."""
    if sum(extent is not ONE for extent in tensor.shape) < 2:
        return []
    long = [dim for dim, extent in enumerate(tensor.shape) if sizes.at_least(extent, _SHORTEST_SIDE)]
    return long[-2:] if len(long) > 1 else []


def _seeds(program: Program, sizes: Sizes) -> Iterator[Definition]:
    """The products of pairs, and then the choices between pairs, which may be masks."""
    tensors = [t for t in program.definitions if isinstance(t, Define) and t.dtype.is_float]
    read = {source for tensor in tensors if tensor.is_reduction for source in tensor.sources}
    reduced = set(
        postorder(read, lambda tensor: tensor.sources if isinstance(tensor, Define) and not tensor.is_reduction else ())
    )
    tensors = [tensor for tensor in tensors if tensor in reduced]
    products, choices = (tensor for tensor in tensors if tensor.is_reduction), filter(_tests_a_condition, tensors)
    return (tensor for tensor in chain(products, choices) if _sides(tensor, sizes))


def _tests_a_condition(tensor: Define) -> bool:
    return any(isinstance(node, Apply) and node.operands[0].dtype is BOOL for node in local_nodes([tensor.body]))


def _can_block(region: PairRegion, program: Program, sizes: Sizes) -> bool:
    def fits(tensor: Definition) -> bool:
        return sizes.at_least(program.memory.allowance, tensor.numel)

    if not any(isinstance(root, Define) and root.is_reduction for root in region.roots):
        return False
    if not all(sizes.at_least(_WIDEST, volume(region.own_axes(tensor))) for tensor in region.pairs):
        return False
    # What every block of rows reads must be in memory, or cheap.
    cones = postorder(region.operands, lambda t: t.sources if isinstance(t, Define) and not fits(t) else ())
    return all(map(fits, region.earlier)) and all(fits(t) for t in cones if isinstance(t, Define) and t.is_reduction)


def _cost_of_pair(tensors: list[Definition], region: PairRegion) -> Index:
    return total(volume(region.own_axes(tensor)) * cost_of_element(tensor) for tensor in tensors)


def _repays(removes: Expr, masks: Masks, region: PairRegion, sizes: Sizes) -> bool:
    cost, sides = (
        _cost_of_pair([*region.pairs, *region.roots], region),
        [masks.axes[region.rows], masks.axes[region.columns]],
    )
    if not region.products and not removes.axes.issuperset(sides):
        return False  # it is the padding of a loss, as a rule, and there is little to save
    if not region.products and _streams_pairs(region):
        # Blocks read memory more slowly than rows do, which only a product with a triangle or a band repays.
        is_product = any(sizes.at_least(volume(region.own_axes(root)), REUSE) for root in region.roots)
        return is_product and not loads_in([removes])
    parts = parts_for_each_pair(removes, *sides)
    if not parts:
        return sizes.at_least(cost, COSTLY)
    # It may empty no block, as that of dropout or of pruned weights does not. So blocks must be no worse even then.
    behind = postorder([load.source for load in loads_in(parts)], lambda t: t.sources if t in region.rows.axes else ())
    own = sum(node.primitive.cost for node in local_nodes(parts) if isinstance(node, Apply))
    classing = _cost_of_pair([tensor for tensor in behind if tensor in region.rows.axes], region) + own + 1
    is_computed = sizes.at_least(_cost_of_pair(region.pairs, region), COSTLY)
    return is_computed and _is_narrow(region, sizes) and sizes.at_least(cost, classing * _MASK_SHARE)


def _streams_pairs(region: PairRegion) -> bool:
    """Whether it reads a float from memory for each pair."""
    return any(
        load.dtype.is_float
        and load.source in region.operands
        and load.axes >= {region.rows.axes[t], region.columns.axes[t]}
        for t in region.tensors
        if t in region.columns.axes
        for load in t.loads
    )


def _is_narrow(region: PairRegion, sizes: Sizes) -> bool:
    return all(sizes.at_least(_WIDEST, volume(region.own_axes(root))) for root in region.roots)


def _fills_device(region: PairRegion, program: Program, target: Target) -> bool:
    """A GPU does better with two sweeps, one along each side, than with one that leaves a quarter of it idle."""
    if target.has_simd_registers or not region.shared:
        return True
    return region.sizes.at_least(region.members * groups_that_fit(region, program, target) * 4, target.workers * 3)


def _shares_products(region: PairRegion, program: Program, target: Target) -> bool:
    """A CPU's tile can feed several reductions along one side too, but reads every column for each few rows."""
    sizes = region.sizes
    is_large = sizes.at_least(region.seed.numel * 2, program.memory.allowance)
    if not (region.products and len(region.roots) > 1 and is_large and _is_narrow(region, sizes)):
        return False
    if len(online_sums(region)) == len(region.passes) - 1 > 0 and target.has_simd_registers:
        return not sizes.at_least(target.caches.second, region.column_bytes * region.columns.extent)
    has_both = all(any(map(side.is_reduced_by, region.roots)) for side in (region.rows, region.columns))
    storing = len(region.products) * region.seed.dtype.size * BYTE_PRICE  # in place of computing one of them again
    is_cheap = all(sizes.at_least(storing, _cost_of_pair([tensor], region)) for tensor in region.products)
    return (is_cheap and has_both) or not target.has_simd_registers
