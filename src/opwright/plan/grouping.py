"""Handing each statement to the fuser, in the form that suits its reduction."""

from opwright.ir.definitions import Load, Scan, reads_data
from opwright.ir.index import ONE, volume
from opwright.ir.kernel.buckets import REUSE
from opwright.ir.sizes import Sizes
from opwright.plan.draft import Draft
from opwright.plan.fusion import Fuser, Fusibility
from opwright.plan.library_calls import factors_of
from opwright.plan.split_reductions import add_split, wants_split
from opwright.plan.statements import Statement
from opwright.plan.transposes import with_transposed_operand


def group_statements(draft: Draft) -> None:
    fuser, afterwards = Fuser(draft.sizes, draft.target), Fuser(draft.sizes, draft.target)
    broadcast = {load.source for s in draft.statements for load in s.loads if load.axes < set(s.axes + s.over)}
    for statement in draft.statements:
        if statement.reducer is None or not statement.over:
            is_ordered = statement.reducer or isinstance(statement.target, Scan)
            fuser.add(statement, Fusibility.SCATTER if is_ordered else Fusibility.PLAIN)
        else:
            _add_reduction(statement, statement.target in broadcast, fuser, draft)
    for copy in draft.last_copies:
        afterwards.add(copy)
    draft.groups = fuser.groups() + afterwards.groups()


def _add_reduction(statement: Statement, is_broadcast: bool, fuser: Fuser, draft: Draft) -> None:
    pairwise = _is_pairwise(statement, draft.sizes)
    if draft.target.calls_blas and factors_of(statement.reducer, statement.over, statement.value, draft.sizes):
        fuser.add(statement, Fusibility.APART, pairwise)
        return
    if pairwise and not draft.target.has_shared_memory:
        statement = with_transposed_operand(statement, fuser, draft)
    if wants_split(statement, pairwise, is_broadcast, draft):
        add_split(statement, pairwise, fuser, draft)
    else:
        fuser.add(statement, pairwise=pairwise)


def _is_pairwise(statement: Statement, sizes: Sizes) -> bool:
    """Whether the reduction reads every operand many times over."""
    if not statement.axes or not statement.loads:
        return False
    domain = statement.axes + statement.over

    def is_reused(load: Load) -> bool:
        missing = volume(set(domain) - load.axes)
        if any(map(reads_data, load.indices)):  # the same rows of a table come up again and again
            return sizes.at_least(volume(domain), load.source.numel * REUSE)
        if missing is ONE:  # overlapping windows
            return sizes.at_least(volume(domain), load.source.numel * REUSE * 8)
        return bool(statement.nested) or sizes.at_least(missing, REUSE)

    return all(map(is_reused, statement.loads))
