"""Residuals: the forward results that are saved for backward, where the others are rematerialised."""

from collections.abc import Container, Sequence
from dataclasses import dataclass

from opwright.autodiff.reverse import depend_on
from opwright.autodiff.transforms import (
    Derived,
    backward_program,
    gradient_definitions,
    with_outputs,
    with_unit_gradients,
)
from opwright.ir.convolutions import Convolution
from opwright.ir.definitions import Define, Definition, MemoryRule, Program, RuleResult, Scan
from opwright.ir.index import ONE, ZERO, total, volume
from opwright.ir.node import postorder
from opwright.ir.recurrences import History, RecurrenceResult, outermost, recurrences_in, resuming
from opwright.ir.reductions import MAX, MIN, Reduce
from opwright.ir.sizes import Sizes
from opwright.plan.cost import bytes_of
from opwright.plan.masked_products import without_masked_products
from opwright.plan.memory import ANY_TARGET, MemoryChoice
from opwright.plan.pairs.forming import with_blocked_pairs
from opwright.plan.sweeps.footprint import Footprint
from opwright.plan.sweeps.forming import with_sweeps

# A reduction of so few terms is cheaper to compute again than to write out and read back.
_RECOMPUTED_TERMS = 4


@dataclass(frozen=True, eq=False)
class Residuals:
    """How an op is trained. `forward` gives the op's outputs and then the `saved` results."""

    forward: Program
    saved: tuple[Definition, ...]
    rule: MemoryRule  # backward's
    scaling: Derived | None = None  # if what is saved is the gradients themselves, the whole of backward


def choose_residuals(forward: Program, wanted: Sequence[bool], sizes: Sizes, may_chunk: bool = True) -> Residuals:
    """Forward and backward are estimated together, so that both nest the same sums, and get the same bits for them."""
    gradients = gradient_definitions(forward, wanted)
    if forward.memory.is_settled:
        return _saving(forward, gradients, forward.memory, sizes)
    both, blocked = with_blocked_pairs(
        with_sweeps(with_outputs(forward, gradients), sizes, ANY_TARGET), sizes, ANY_TARGET
    )
    both = without_masked_products(both, sizes)
    choice = MemoryChoice(both, sizes, len(forward.outputs))
    best = choice.cheapest(choice.whole)
    if not may_chunk or not choice.may_need_chunks:
        return _saving(forward, gradients, best.rule, sizes, blocked)
    is_differentiable = depend_on(forward.outputs, [tensor for tensor in forward.inputs if wanted[tensor.slot]])
    loss = forward.outputs[position := is_differentiable.index(True)]
    is_linear = not any(isinstance(tensor, RuleResult) for tensor in forward.definitions)  # a user's rule need not be
    if sum(is_differentiable) == 1 and loss.numel is ONE and is_linear:
        # The gradients are taken during forward, while each chunk is at hand.
        ahead, scaling = with_unit_gradients(forward, wanted, position)
        units = ahead.outputs[len(forward.outputs) :]
        kept = total(map(bytes_of, units)) if forward.memory.limit is not None else ZERO
        if (chunked := choice.chunked(_as_planned(ahead, sizes), extra_bytes=kept)) and choice.cheapest(
            [best, chunked]
        ) is chunked:
            return Residuals(ahead.with_memory(chunked.rule), units, chunked.rule, scaling)
    again = _saving(forward, gradients, choice.chunk_rule, sizes, blocked)
    backward = _as_planned(backward_program(forward, wanted, is_differentiable, again.saved).program, sizes)
    kept = total(map(bytes_of, again.saved)) if forward.memory.limit is not None else ZERO
    chunked = choice.chunked(_as_planned(again.forward, sizes), backward, extra_bytes=kept)
    return (
        again
        if chunked and choice.cheapest([best, chunked]) is chunked
        else _saving(forward, gradients, best.rule, sizes, blocked)
    )


def _as_planned(program: Program, sizes: Sizes) -> Program:
    """As the planner has it when it comes to choose what to store."""
    return without_masked_products(
        with_blocked_pairs(with_sweeps(program, sizes, ANY_TARGET), sizes, ANY_TARGET)[0], sizes
    )


def _saving(
    forward: Program,
    gradients: Sequence[Definition],
    rule: MemoryRule,
    sizes: Sizes,
    blocked: Container[Definition] = (),
) -> Residuals:
    """The reductions, scans and convolutions that backward reads, within the allowance.

    A recurrence saves its states for all steps, or checkpoints. Pairs that are computed in blocks are never saved.
    """
    computed = set(postorder(forward.outputs, _with_bodies))
    footprint = Footprint(forward.with_memory(rule), sizes, ANY_TARGET)
    lengths = {t: own.length for own in recurrences_in(computed) for t in own.opened_inside}

    def fits(tensor: Definition) -> bool:
        return (
            footprint.fits(tensor, lengths[tensor])
            if tensor in lengths
            else sizes.at_least(rule.allowance, tensor.numel)
        )

    def is_saved(tensor: Definition) -> bool:
        if isinstance(tensor, History) and tensor in computed:
            return footprint.keeps_history(tensor.recurrence)
        if isinstance(tensor, RecurrenceResult):
            return tensor.recurrence.histories[0] in computed
        if tensor not in computed or isinstance(tensor, Scan | Convolution):
            return tensor in computed and fits(tensor)
        if tensor in blocked or not (isinstance(tensor, Define) and isinstance(body := tensor.body, Reduce)):
            return False
        if rule.in_chunks and body.reducer in (MAX, MIN) and not all(map(fits, tensor.sources)):
            return False  # its terms are compared with it, and another loop's may differ in the last bit
        return (body.reducer.finds_position or not sizes.at_least(_RECOMPUTED_TERMS, volume(body.over))) and fits(
            tensor
        )

    def reached(roots: Sequence[Definition]) -> list[Definition]:
        return postorder(roots, lambda tensor: () if is_saved(tensor) else tensor.sources)

    saved = tuple(filter(is_saved, found := reached(gradients)))
    own_sweeps = outermost(recurrences_in(computed))
    unsaved = [own for own in recurrences_in(t for t in found if t not in saved) if own in own_sweeps]
    kept = {*saved, *(tensor for own in unsaved for tensor in footprint.kept_inside(own))}
    if unsaved := [own for own in unsaved if footprint.can_resume(own, kept)]:
        resumed = resuming(gradients, dict.fromkeys(unsaved, footprint.interval(unsaved[0])), kept)
        saved = tuple(filter(is_saved, reached(resumed)))
    if rule.limit is not None:  # what is saved stays alive beside the temporaries
        rule = MemoryRule(rule.allowance, max(0, rule.limit - sizes.fix(total(map(bytes_of, saved)))), *rule.fields[2:])
    settled = forward if rule is forward.memory else forward.with_memory(rule)
    return Residuals(with_outputs(settled, saved), saved, rule)


def _with_bodies(tensor: Definition) -> Sequence[Definition]:
    if not isinstance(tensor, RecurrenceResult):
        return tensor.sources
    return (*tensor.sources, *tensor.recurrence.histories, *tensor.recurrence.opened)
