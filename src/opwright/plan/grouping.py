"""Handing each statement to the fuser, in the form that suits its reduction."""

from opwright.ir.definitions import Scan
from opwright.plan.draft import Draft
from opwright.plan.fusion import Fuser, Fusibility
from opwright.plan.library_calls import factors_of
from opwright.plan.split_reductions import add_split, wants_split
from opwright.plan.statements import OpaqueStatement, Statement, is_pairwise


def group_statements(draft: Draft) -> None:
    fuser, afterwards = Fuser(draft.sizes, draft.target), Fuser(draft.sizes, draft.target)
    plain = [statement for statement in draft.statements if isinstance(statement, Statement)]
    broadcast = {load.source for s in plain for load in s.loads if load.axes < set(s.axes + s.over)}
    for statement in draft.statements:
        if isinstance(statement, OpaqueStatement):
            fuser.add_opaque(statement)
        elif statement.reducer is None or not statement.over:
            is_ordered = statement.reducer or isinstance(statement.target, Scan)
            fuser.add(statement, Fusibility.SCATTER if is_ordered else Fusibility.PLAIN)
        else:
            _add_reduction(statement, statement.target in broadcast, fuser, draft)
    for copy in draft.last_copies:
        afterwards.add(copy)
    draft.groups = fuser.groups() + afterwards.groups()


def _add_reduction(statement: Statement, is_broadcast: bool, fuser: Fuser, draft: Draft) -> None:
    pairwise = is_pairwise(statement, draft.sizes)
    if draft.target.calls_blas and factors_of(statement.reducer, statement.over, statement.value, draft.sizes):
        fuser.add(statement, Fusibility.APART, pairwise)
        return
    if wants_split(statement, pairwise, is_broadcast, draft):
        add_split(statement, pairwise, fuser, draft)
    else:
        fuser.add(statement, pairwise=pairwise)
