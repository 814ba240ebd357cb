"""Which definitions get statements of their own. The others are computed inside their consumers."""

from collections import defaultdict
from collections.abc import Container, Sequence

from opwright.ir.definitions import (
    Define,
    Definition,
    Input,
    Load,
    Opaque,
    Program,
    RuleResult,
    Scan,
    Scatter,
    Workspace,
    domain_of,
    idle_lookups,
    local_nodes,
)
from opwright.ir.dtypes import BOOL
from opwright.ir.expressions import TRUE, Apply, operands_of
from opwright.ir.index import ONE, ZERO, Index, axes_of, volume
from opwright.ir.kernel.buckets import COSTLY, LONGEST_KERNEL, TINY
from opwright.ir.kernel.products import fits_in
from opwright.ir.loops import LoopResult
from opwright.ir.node import postorder
from opwright.ir.primitives import row_major
from opwright.ir.recurrences import RecurrenceResult
from opwright.ir.reductions import Reduce
from opwright.ir.sizes import Sizes
from opwright.plan.draft import Draft
from opwright.plan.library_calls import factors_of
from opwright.plan.statements import is_tiny_reduction
from opwright.plan.summands import summed_products
from opwright.target import Target

_LONG_CHAIN = 80
_MOST_COPIES = 12  # of one expression at different indices in the code; chains of stencils would multiply them
_MOST_CONSUMERS = 4
_WIDE_TILE = 64
_MOST_FOR_BLAS = 1 << 26  # elements
_MUCH_WORK = 1 << 18  # elements, below which another kernel costs more than it saves
_LITTLE_WORK = 8  # the same for another loop inside a kernel


def choose_storage(draft: Draft) -> None:
    # A sum in a sweep's step may be one that another kernel nests.
    draft.never_read = summed_products(draft.program, draft.sizes, draft.target.is_inside_kernel)
    draft.stored = stored_definitions(draft.program, draft.never_read, draft.sizes, draft.target)


def stored_definitions(program: Program, never_read: set[Definition], sizes: Sizes, target: Target) -> list[Definition]:
    """In order of computation. Outputs, scans, scatters, and what is opaque or read by it, are stored at any size.

    The consumers of what is `never_read` compute it for themselves, so it is stored only as an output.
    """
    costs = _inlined_costs(program, sizes)
    outputs, cuts = set(program.outputs), _cuts(program, never_read, sizes)
    outputs.update(operand for tensor in program.definitions for operand in _operands_in_memory(tensor))
    # Where each definition would be inlined: the statement, and a fingerprint of the views on the way to it.
    uses: dict[Definition, set[tuple[Definition, int]]] = defaultdict(set)
    evaluations: dict[Definition, Index] = {}  # how often it would be computed, if more than once for each element
    stored = []
    for_blas = _products_and_factors(program, sizes) if target.calls_blas else set()
    much_work = _LITTLE_WORK if target.is_inside_kernel else _MUCH_WORK
    spares = target.has_shared_memory and program.memory.limit is None
    wanted_in_memory = for_blas if target.has_shared_memory else _broadcast_operands(program, sizes, target)
    for tensor in reversed(program.definitions):
        if tensor in outputs or isinstance(tensor, Scan | Scatter | Opaque):
            store = not isinstance(tensor, Input)
        elif isinstance(tensor, Define) and not isinstance(tensor.body, Load) and tensor not in never_read:
            is_long = tensor.is_reduction and not is_tiny_reduction(tensor, sizes)
            cost = COSTLY if tensor in wanted_in_memory and 0 < costs[tensor] < COSTLY else costs[tensor]
            useful = is_long or tensor in cuts or _saves_work(tensor, cost, uses[tensor], evaluations, much_work, sizes)
            # A store and a load in the first cache cost no more than two operations, and nothing if the readers fuse.
            # But a GPU keeps a condition in a predicate register, and would have to convert it both ways.
            is_near = target.is_inside_kernel and (tensor.dtype is not BOOL or target.has_simd_registers)
            useful |= is_near and cost > 1 and len(uses[tensor]) > 1 and tensor.numel is not ONE
            is_spared = tensor in for_blas and spares and sizes.at_least(_MOST_FOR_BLAS, tensor.numel)
            is_spared |= isinstance(tensor, Workspace)
            store = useful and (is_spared or sizes.at_least(program.memory.allowance, tensor.numel))
        else:
            store = False
        if store:
            stored.append(tensor)
            if tensor not in never_read:
                uses[tensor].clear()
                evaluations.pop(tensor, None)
            uses[tensor].add((tensor, 0))
        _pass_to_sources(tensor, uses, evaluations, much_work, sizes)
    return stored[::-1]


def is_spared_for_blas(tensor: Definition, program: Program, sizes: Sizes, target: Target) -> bool:
    """Whether it is a product that is stored for a BLAS's sake, even beyond the allowance."""
    body = tensor.body if isinstance(tensor, Define) else None
    if not (target.calls_blas and program.memory.limit is None and isinstance(body, Reduce)):
        return False
    return bool(factors_of(body.reducer, body.over, body.body, sizes)) and sizes.at_least(_MOST_FOR_BLAS, tensor.numel)


def in_outputs(program: Program) -> set[Definition]:
    """The outputs, and what needs no memory beyond theirs: what they only rearrange, or start a scatter from."""

    def sharing(tensor: Definition) -> list[Definition]:
        if isinstance(tensor, Define) and isinstance(tensor.body, Load) and tensor.body.source.numel is tensor.numel:
            return [tensor.body.source] if isinstance(tensor.body.source, Define | Scatter | LoopResult) else []
        return [tensor.initial] if isinstance(tensor, Scatter) else []

    return set(postorder(program.outputs, sharing))


def stored_sources(tensor: Definition, stored: Container[Definition]) -> list[Definition]:
    """The inputs and the stored definitions that its statement reads."""
    reached = postorder(tensor.sources, lambda source: () if source in stored else source.sources)
    return [source for source in reached if source in stored or isinstance(source, Input)]


def _operands_in_memory(tensor: Definition) -> Sequence[Definition]:
    if isinstance(tensor, LoopResult):
        return tensor.loop.invariants
    if isinstance(tensor, Opaque):
        return () if isinstance(tensor, RecurrenceResult) else tensor.sources  # its sweep will say
    # Inlining would drop an index into a dimension of 1, and with it the check that the index is in range.
    return [load.source for load in tensor.loads if idle_lookups(load.source, load.indices)]


def _products_and_factors(program: Program, sizes: Sizes) -> set[Definition]:
    """A BLAS works on memory alone, and is so much faster that it is given some even beyond the allowance."""
    found: set[Definition] = set()
    for tensor in reversed(program.definitions):
        body = tensor.body if isinstance(tensor, Define) else None
        is_product = isinstance(body, Reduce) and factors_of(body.reducer, body.over, body.body, sizes)
        if is_product or (tensor in found and isinstance(body, Load)):
            found.update((tensor, *tensor.sources))
    return found


def _broadcast_operands(program: Program, sizes: Sizes, target: Target) -> set[Definition]:
    """A tile broadcasts these from memory for nothing, but would do any arithmetic on them one scalar at a time.

    A matrix instruction wants them as they were before they were widened.
    """
    found: set[Definition] = set()
    for tensor in reversed(program.definitions):
        if tensor in found and isinstance(tensor, Define) and isinstance(tensor.body, Load):
            found.update(tensor.sources)
        elif isinstance(tensor, Define) and isinstance(tensor.body, Reduce) and len(tensor.shape) > 1:
            *rows, across = axes_of(tensor.shape)
            sources = [
                load.source
                for load in tensor.loads
                if across not in load.axes and load.axes.intersection(rows) and load.axes.intersection(tensor.body.over)
            ]
            if sources and sizes.at_least(across.extent, _WIDE_TILE):
                found.update(sources)
    kinds = {kind for each in target.matrix_instructions for kind in (each.left, each.right)}
    return {t for t in found if not (isinstance(t, Define) and any(fits_in(t.body, kind) for kind in kinds))}


def _saves_work(
    tensor: Define,
    cost: int,
    uses: set[tuple[Definition, int]],
    evaluations: dict[Definition, Index],
    much_work: int,
    sizes: Sizes,
) -> bool:
    if tensor.numel is ONE:
        return False
    copies, consumers = len({path for _, path in uses}), len({root for root, _ in uses})
    if cost and (copies > _MOST_COPIES or (cost >= _LONG_CHAIN and max(copies, consumers) > _MOST_CONSUMERS)):
        return True
    padded = any(load.mask is not TRUE for load in tensor.loads)
    is_packed = any(operands_of(node, row_major) for node in local_nodes([tensor.body]))  # the body asked for a copy
    # Index arithmetic is cheap beside the loads that it steers, and a sparse product computes few of its elements.
    if tensor not in evaluations or not tensor.dtype.is_float or not (cost >= COSTLY or padded or is_packed):
        return False
    work = evaluations[tensor]
    return sizes.at_least(work, much_work) and sizes.at_least(work, tensor.numel * (3 if cost >= COSTLY else 12))


def _pass_to_sources(
    tensor: Definition,
    uses: dict[Definition, set[tuple[Definition, int]]],
    evaluations: dict[Definition, Index],
    much_work: int,
    sizes: Sizes,
) -> None:
    mine = uses[tensor] if len(uses[tensor]) < 64 else set(sorted(uses[tensor], key=_fingerprint)[:64])
    if isinstance(tensor, Scatter | RuleResult):
        uses[tensor.sources[0]] |= mine
    if isinstance(tensor, Opaque):
        for source in tensor.sources:
            uses[source] |= mine
    domain = domain_of(tensor)
    work = volume(domain)
    if tensor in evaluations and sizes.at_least(evaluations[tensor], work):
        work = evaluations[tensor]
    for load in tensor.loads:
        source = load.source
        if source.shape == tensor.shape and load is source.element:
            uses[source] |= mine
        else:
            view = hash(tuple(position.digest for position in (*load.indices, load.mask)))
            copies = range(2 if is_tiny_reduction(tensor, sizes) else 1)
            uses[source] |= {(root, hash((path, view, copy))) for root, path in mine for copy in copies}
        if work is not source.numel and not isinstance(source, Input):
            # What does not vary along the innermost loop is hoisted out of it, and so costs little if it is small.
            innermost = next((axis for axis in reversed(domain) if not sizes.at_least(TINY, axis.extent)), None)
            is_repeated = innermost in load.axes or sizes.at_least(source.numel, much_work)
            if is_repeated and sizes.at_least(work, evaluations.get(source, ZERO)):
                evaluations[source] = work


def _fingerprint(use: tuple[Definition, int]) -> tuple[int, int]:
    return use[1], use[0].digest


def _cuts(program: Program, never_read: set[Definition], sizes: Sizes) -> set[Definition]:
    """Where to break a long body, because LLVM's time grows faster than a kernel's length."""
    cuts: set[Definition] = set()
    inlined: dict[Definition, dict[Definition, int]] = {}  # what each would bring with it, and at what cost
    for tensor in program.definitions:
        below = inlined[tensor] = {}
        if isinstance(tensor, Define) and (not tensor.is_reduction or is_tiny_reduction(tensor, sizes)):
            for source in tensor.sources:
                below.update(inlined[source])
            if cost := _own_cost(tensor):
                below[tensor] = cost
            can_cut = (cost or tensor.is_reduction) and tensor not in never_read
            if can_cut and sum(below.values()) > LONGEST_KERNEL // 2:
                cuts.add(tensor)
                below.clear()
    return cuts


def _own_cost(tensor: Define) -> int:
    return sum(node.primitive.cost for node in local_nodes([tensor.body]) if isinstance(node, Apply))


def _inlined_costs(program: Program, sizes: Sizes) -> dict[Definition, int]:
    """The operations on the costliest path from memory to each element."""
    costs: dict[Definition, int] = {}
    for tensor in program.definitions:
        above = max((costs[source] for source in tensor.sources), default=0)
        if isinstance(tensor, Define) and not tensor.is_reduction:
            costs[tensor] = above + _own_cost(tensor)
        elif isinstance(tensor, Define) and is_tiny_reduction(tensor, sizes):
            costs[tensor] = (above + max(1, _own_cost(tensor))) * 2
        else:
            costs[tensor] = above if isinstance(tensor, RuleResult) else 0
    return costs
