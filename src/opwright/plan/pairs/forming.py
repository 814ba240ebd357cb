"""Choosing the pairwise formulas that are computed in blocks.

Blocks pay where a mask empties some, and where one product of pairs feeds reductions along both sides, as in
attention's backward: nested in each of them, it would be computed once for each.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import permutations

from opwright.ir.definitions import (
    Define,
    Definition,
    Load,
    Program,
    RuleResult,
    defined,
    domain_of,
    loads_in,
    local_nodes,
)
from opwright.ir.dtypes import BOOL
from opwright.ir.expressions import Apply, operands_of
from opwright.ir.index import ONE, Axis, Index, total, volume
from opwright.ir.kernel.buckets import COSTLY
from opwright.ir.node import Node, postorder, rewrite
from opwright.ir.primitives import detach, eq
from opwright.ir.reductions import MAX, MIN, Reduce
from opwright.ir.sizes import Sizes
from opwright.plan.cost import BYTE_PRICE, WORKING_BYTES, cost_of_element
from opwright.plan.draft import Draft
from opwright.plan.pairs.classes import parts_for_each_pair
from opwright.plan.pairs.masks import Mask, Masks
from opwright.plan.pairs.nests import BLOCK, in_blocks
from opwright.plan.pairs.region import PairRegion, region_from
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
    if not target.has_simd_registers or target.is_inside_kernel or not has_room or not any(_seeds(program, sizes)):
        return program, blocked
    given, originals = program, {tensor: tensor for tensor in program.definitions}
    passed_over: set[Definition] = set()

    def rewritten(rule: Callable[[Node, Node], Node] | None, results: Mapping[Definition, Definition]) -> Program:
        nonlocal originals
        new = rewrite(program.outputs, rule, results, lambda node: not isinstance(node, Program))
        originals = {new[tensor]: original for tensor, original in originals.items() if tensor in new}
        return program.rewritten(rule, results)

    program = rewritten(partial(_named, sizes=sizes), {})
    while seed := next((tensor for tensor in _seeds(program, sizes) if tensor not in passed_over), None):
        passed_over.add(seed)
        if (region := _widest_region([seed], program, sizes)) is None:
            continue
        region = _widest_region([seed, *region.products], program, sizes) or region
        passed_over.update(region.pairs)
        if not _can_block(region, program, sizes):
            continue
        masks = Masks(region)
        used = [mask for mask in masks.found if _repays(mask, masks, region, sizes)]
        if used or _shares_products(region, program, sizes):
            blocked.update(originals.get(tensor, tensor) for tensor in region.pairs)
            program = rewritten(None, in_blocks(region, masks, used, Footprint(program, sizes, target)))
    return program if blocked else given, blocked


def _named(original: Node, node: Node, sizes: Sizes) -> Node:
    """A costly function of a pair gets a definition, so that it can be kept. A gradient has it in a longer formula."""
    if isinstance(node, RuleResult):
        return node.sources[0]
    if type(node) is Define:
        return defined(node.shape, node.body)
    if not (isinstance(node, Apply) and node.primitive.cost >= COSTLY and len(node.operands) == 1):
        return node
    (load,) = node.operands
    if not (isinstance(load, Load) and _has_long_sides(load.source, sizes)):
        return node
    return Define(load.source.shape, node.primitive(load.source.element)).at(load.indices, load.mask)


def _widest_region(seeds: list[Definition], program: Program, sizes: Sizes) -> PairRegion | None:
    """Either side may be the rows."""
    starts = [seed for seed in dict.fromkeys(seeds) if _has_long_sides(seed, sizes)]
    regions = (region_from(seed, *sides, program, sizes) for seed in starts for sides in permutations(_sides(seed), 2))
    return max(filter(None, regions), key=lambda region: len(region.roots), default=None)


def _has_long_sides(tensor: Definition, sizes: Sizes) -> bool:
    return len(sides := _sides(tensor)) == 2 and all(sizes.at_least(tensor.shape[dim], _SHORTEST_SIDE) for dim in sides)


def _sides(tensor: Definition) -> list[int]:
    return [dim for dim, extent in enumerate(tensor.shape) if extent is not ONE][-2:]


def _seeds(program: Program, sizes: Sizes) -> Iterator[Definition]:
    """The products of pairs, and then the choices between pairs, which may be masks."""
    tensors = [t for t in program.definitions if isinstance(t, Define) and t.dtype.is_float]
    read = {source for tensor in tensors if tensor.is_reduction for source in tensor.sources}
    reduced = set(
        postorder(read, lambda tensor: tensor.sources if isinstance(tensor, Define) and not tensor.is_reduction else ())
    )
    products, choices = ([t for t in tensors if t in reduced and test(t)] for test in (_is_product, _tests_a_condition))
    return (tensor for tensor in (*products, *choices) if _has_long_sides(tensor, sizes))


def _is_product(tensor: Define) -> bool:
    return tensor.is_reduction and len(_sides(tensor)) == 2


def _tests_a_condition(tensor: Define) -> bool:
    return any(isinstance(node, Apply) and node.operands[0].dtype is BOOL for node in local_nodes([tensor.body]))


def _can_block(region: PairRegion, program: Program, sizes: Sizes) -> bool:
    reductions = [t.body for t in region.roots if isinstance(t, Define) and isinstance(t.body, Reduce)]
    if not reductions or any(not sizes.at_least(_WIDEST, volume(_own_axes(t, region))) for t in region.pairs):
        return False
    # A pair is compared with a saved extreme, so both must come from the same kind of kernel.
    compares = any(
        operands_of(node, eq) and node.operands[0].dtype.is_float
        for t in region.pairs
        for node in local_nodes(t.children[-1:])
    )
    extremes = [body for body in reductions if body.reducer in (MAX, MIN) and body.dtype.is_float]
    has_gradient = not all(map(_is_detached, extremes))
    if region.products and (compares or has_gradient):
        return False
    # What every block of rows reads whole must be in memory, or cheap.
    read = {source for tensor in region.tensors for source in tensor.sources if source not in region.rows.axes}
    cones = postorder(
        read,
        lambda t: t.sources if isinstance(t, Define) and not sizes.at_least(program.memory.allowance, t.numel) else (),
    )
    return not any(
        isinstance(t, Define) and t.is_reduction and not sizes.at_least(program.memory.allowance, t.numel)
        for t in cones
    )


def _is_detached(extreme: Reduce) -> bool:
    source = extreme.body.source if isinstance(extreme.body, Load) else None
    return isinstance(source, Define) and bool(operands_of(source.body, detach))


def _own_axes(tensor: Definition, region: PairRegion) -> list[Axis]:
    """Those that a block has whole."""
    labelled = {label.axes.get(tensor) for label in (region.rows, region.columns, *region.batches)}
    return [axis for axis in domain_of(tensor) if axis not in labelled]


def _cost_of_pair(tensors: list[Definition], region: PairRegion) -> Index:
    return total(volume(_own_axes(tensor, region)) * cost_of_element(tensor) for tensor in tensors)


def _repays(mask: Mask, masks: Masks, region: PairRegion, sizes: Sizes) -> bool:
    cost = _cost_of_pair([*region.pairs, *region.roots], region)
    parts = parts_for_each_pair(mask.removes, masks.axes[region.rows], masks.axes[region.columns])
    if not parts:
        return sizes.at_least(cost, COSTLY)
    # It may empty no block, as that of dropout or of pruned weights does not. So blocks must be no worse even then.
    behind = postorder([load.source for load in loads_in(parts)], lambda t: t.sources if t in region.rows.axes else ())
    own = sum(node.primitive.cost for node in local_nodes(parts) if isinstance(node, Apply))
    classing = _cost_of_pair([tensor for tensor in behind if tensor in region.rows.axes], region) + own + 1
    is_computed = sizes.at_least(_cost_of_pair(region.pairs, region), COSTLY)
    return is_computed and _is_narrow(region, sizes) and sizes.at_least(cost, classing * _MASK_SHARE)


def _is_narrow(region: PairRegion, sizes: Sizes) -> bool:
    return all(sizes.at_least(_WIDEST, volume(_own_axes(root, region))) for root in region.roots)


def _shares_products(region: PairRegion, program: Program, sizes: Sizes) -> bool:
    has_both = any(map(region.rows.is_reduced_by, region.roots)) and any(
        map(region.columns.is_reduced_by, region.roots)
    )
    is_large = sizes.at_least(region.seed.numel * 2, program.memory.allowance)
    storing = len(region.products) * region.seed.dtype.size * BYTE_PRICE  # in place of computing one of them again
    is_cheap = all(sizes.at_least(storing, _cost_of_pair([tensor], region)) for tensor in region.products)
    return bool(region.products) and has_both and is_large and is_cheap and _is_narrow(region, sizes)
