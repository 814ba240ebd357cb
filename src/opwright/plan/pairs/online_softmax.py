"""Online softmax: sums that wait for a row's greatest score are taken in the pass that looks for it.

Let a sum's terms be exp(s_j - u) c v_j, where u and c are known only once the row is complete, as the maximum m of the
scores s and the reciprocal of another sum are. Then

    sum_j exp(s_j - u) c v_j  =  exp(m - u) c sum_j exp(s_j - m) v_j.

The last sum is taken with the maximum so far in place of m, and scaled down whenever that rises. No spelling is
matched: how each pair depends on such late values is followed through the formula.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

from opwright.ir.definitions import Define, Definition, Load, local_nodes
from opwright.ir.elementary import exp
from opwright.ir.expressions import TRUE, Apply, Expr
from opwright.ir.index import ZERO
from opwright.ir.node import Node
from opwright.ir.primitives import detach, div, mul, neg, row_major, sub
from opwright.ir.recurrences import dependents
from opwright.ir.reductions import MAX, SUM, Reduce
from opwright.plan.pairs.region import PairRegion


@dataclass(frozen=True)
class Factors:
    """A value is exp(top - shift - sum(less)), times and over some late values, times a part that has no late value."""

    shift: Definition | None = None
    top: Definition | None = None  # the maximum of the scores that the shift is taken from
    less: tuple[Definition, ...] = ()
    times: tuple[Definition, ...] = ()
    over: tuple[Definition, ...] = ()


@dataclass(frozen=True)
class _Late:
    """A late value itself, spread along the columns."""

    tensor: Definition


@dataclass(frozen=True)
class _Shifted:
    """Scores less some late values."""

    shift: Definition
    top: Definition
    less: tuple[Definition, ...] = ()


_Form = Factors | _Late | _Shifted | None  # None is any other function of a late value
_EARLY = Factors()


def online_sums(region: PairRegion) -> list[Mapping[Definition, Factors]]:
    """The roots of the second pass, and of as many after it as can join the first."""
    forms, found = _Forms(region), list[Mapping[Definition, Factors]]()
    for roots in region.passes[1:]:
        sums = {root: factors for root in roots if (factors := forms.of_sum(root))}
        every = [factors for earlier in (*found, sums) for factors in earlier.values()]
        # A late value has one stand-in: either 0, 1, or one running maximum.
        shifts = Counter(shift for shift, _ in {(factors.shift, factors.top) for factors in every})
        shifts.update({tensor for factors in every for tensor in (*factors.times, *factors.over)})
        shifts.update({tensor for factors in every for tensor in factors.less})
        if len(sums) < len(roots) or max(shifts.values(), default=0) > 1:
            break
        found.append(sums)
    return found


class _Forms:
    def __init__(self, region: PairRegion) -> None:
        self._region = region
        late = set(dependents(region.tensors, region.roots.__contains__)).intersection(region.tensors)
        self._forms: dict[Definition, _Form] = {}
        self._tops = {
            self._scores(root.body.body): root
            for root in region.passes[0]
            if isinstance(root, Define) and isinstance(root.body, Reduce) and root.body.reducer is MAX
            if root.dtype.is_float and region.is_of_one_row(root) and not region.own_dims(root)
        }
        for tensor in filter(late.__contains__, region.tensors):
            if not region.is_pair(tensor):
                self._forms[tensor] = None if region.own_dims(tensor) else _Late(tensor)
            elif isinstance(tensor, Define) and not tensor.is_reduction and tensor not in region.roots:
                self._forms[tensor] = self._form(tensor.body)
            else:
                self._forms[tensor] = None

    def of_sum(self, root: Definition) -> Factors | None:
        """Without the exponential, the terms might not be small enough to be added up before they are scaled."""
        if not (isinstance(root, Define) and isinstance(root.body, Reduce) and root.body.reducer is SUM):
            return None
        form = self._form(root.body.body) if self._region.is_of_one_row(root) else None
        return form if isinstance(form, Factors) and form.shift else None

    def _scores(self, expr: Expr) -> Definition | None:
        """The pairs of which it is a copy, unless they have dimensions of their own."""
        found = None
        while True:
            while isinstance(expr, Apply) and expr.primitive in (detach, row_major):
                (expr,) = expr.operands
            if not (isinstance(expr, Load) and expr.mask is TRUE and self._region.is_pair(expr.source)):
                return found
            if self._region.own_dims(found := expr.source) or not isinstance(found, Define):
                return None
            expr = found.body

    def _form(self, expr: Expr) -> _Form:
        forms: dict[Node, _Form] = {}
        for node in local_nodes([expr]):
            if isinstance(node, Load) and node.source in self._forms:
                is_plain = node.mask is TRUE and all(i is ZERO or i.atom in node.axes for i in node.indices)
                forms[node] = self._forms[node.source] if is_plain else None
            elif any(child in forms for child in node.children):
                operands = [forms.get(child, _EARLY) for child in node.operands] if isinstance(node, Apply) else []
                forms[node] = self._applied(node, *operands) if isinstance(node, Apply) else None
        return forms.get(expr, _EARLY)

    def _applied(self, node: Apply, first: _Form, *others: _Form) -> _Form:
        """A choice is not followed, since it may drop the NaNs of a row that has no score."""
        primitive = node.primitive
        if primitive in (detach, row_major):
            return first
        if primitive is sub and first is _EARLY and isinstance(others[0], _Late):
            scores = self._scores(node.operands[0])
            return _Shifted(others[0].tensor, self._tops[scores]) if scores and scores in self._tops else None
        if primitive is sub and isinstance(first, _Shifted) and isinstance(others[0], _Late):
            return replace(first, less=(*first.less, others[0].tensor))
        if primitive is exp and isinstance(first, _Shifted):
            return Factors(first.shift, first.top, first.less)
        forms = [Factors(times=(form.tensor,)) if isinstance(form, _Late) else form for form in (first, *others)]
        a, b = forms[0], forms[-1]
        if not (isinstance(a, Factors) and isinstance(b, Factors)):
            return None
        if primitive is mul and not (a.shift and b.shift):
            return replace(a if a.shift else b, times=a.times + b.times, over=a.over + b.over)
        if primitive is div and not b.shift:
            return replace(a, times=a.times + b.over, over=a.over + b.times)
        return a if primitive is neg else None
