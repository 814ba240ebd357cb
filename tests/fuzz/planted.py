"""Bugs to put into the compiler on purpose, to show that the fuzzer finds them. Each lasts as long as its process."""

from opwright.autodiff import reverse
from opwright.autodiff.flows import Flow
from opwright.compiler import plans
from opwright.ir.definitions import Load
from opwright.ir.expressions import FALSE, TRUE
from opwright.ir.primitives import eq, select
from opwright.ir.reductions import MAX, MIN
from opwright.ir.sizes import Sizes
from opwright.plan.layout import Stride


def ties_each_get_the_whole_gradient():
    right = reverse.term_flow

    def term_flow(reduction, flow):
        if reduction.body.reducer not in (MAX, MIN):
            return right(reduction, flow)
        return Flow(select(eq(reduction.body.body, reduction.element), flow.value, 0), flow.live)

    reverse.term_flow = term_flow


def loads_ignore_their_masks():
    """Every value stays right, since what is read is then discarded. Only a guard page can tell."""
    right = Load.build
    Load.build = lambda source, indices, mask: right(source, indices, FALSE if mask is FALSE else TRUE)


def gaps_between_rows_are_overlooked():
    right = plans.stride_class

    def stride_class(shape, strides):
        classes = enumerate(right(shape, strides))
        return tuple(
            (dim, Stride.DENSE if position and kind is Stride.ANY else kind) for position, (dim, kind) in classes
        )

    plans.stride_class = stride_class


def a_maximum_starts_from_zero():
    object.__setattr__(MAX, "start", lambda dtype: 0)


def a_trace_is_reused_for_any_sizes():
    Sizes.hold_for = lambda self, values: True


BUGS = {
    bug.__name__: bug
    for bug in (
        ties_each_get_the_whole_gradient,
        loads_ignore_their_masks,
        gaps_between_rows_are_overlooked,
        a_maximum_starts_from_zero,
        a_trace_is_reused_for_any_sizes,
    )
}
