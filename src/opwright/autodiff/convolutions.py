"""The cotangents of a convolution's operands, which are two more convolutions.

A library cannot take a mask. So where the cotangent is not live everywhere, it is zeroed there, and so is every element
of the other operand that no live result reads. A NaN that only an untaken branch sees then still adds nothing.
"""

from opwright.autodiff.flows import Flow
from opwright.ir.convolutions import Convolution, Side, Window
from opwright.ir.definitions import Define, Definition, define_reduction, defined
from opwright.ir.expressions import TRUE, Expr, const
from opwright.ir.index import ONE, ZERO, axes_of, indices_of
from opwright.ir.primitives import cast, where
from opwright.ir.reductions import MAX


def operand_flows(convolution: Convolution, flow: Flow) -> list[tuple[Definition, Flow]]:
    sides = list(convolution.sides)
    others = [side for side in Side if side != convolution.side]
    sides[convolution.side] = defined(convolution.shape, flow.masked)
    lives = dict.fromkeys(others, TRUE)
    if flow.live is not TRUE and convolution.side != Side.WEIGHT:
        data = Side.IMAGE if convolution.side == Side.RESPONSE else Side.RESPONSE
        lives[data] = _reached(convolution, data, flow.live)
        sides[data] = defined(sides[data].shape, where(lives[data], cast(sides[data].element, convolution.dtype), 0))

    def gradient(side: Side) -> Flow:
        first, second = (sides[n] for n in Side if n != side)
        return Flow(
            Convolution(side, (first, second), convolution.window, sides[side].shape).element, lives[side], True
        )

    return [(convolution.sides[side], gradient(side)) for side in others]


def _reached(convolution: Convolution, side: Side, live: Expr) -> Expr:
    """Whether a live result reads each element of that side: a convolution of the mask with ones."""
    window, own, theirs = convolution.window, convolution.shape, convolution.sides[side].shape
    groups = window.groups if axes_of(own)[1] in live.axes else ONE
    width, their_width = (window.filters, window.channels)[:: 1 if side == Side.IMAGE else -1]
    mask = defined(own, live)
    any_live = define_reduction(
        MAX,
        (own[0], groups, *own[2:]),
        (ONE if axes_of(own)[1] not in live.axes else width,),
        lambda i, c: mask.at((i[0], i[1] * width + c[0], *i[2:])),
    )
    counted = defined(any_live.shape, cast(any_live.element, convolution.dtype))
    ones = Define((groups, ONE, *window.taps), const(1, convolution.dtype))
    narrow = Window(window.taps, window.stride, window.padding, window.dilation, groups, ONE, ONE)
    operands = (ones, counted) if side == Side.IMAGE else (counted, ones)
    counts = Convolution(side, operands, narrow, (theirs[0], groups, *theirs[2:])).expansion
    sample, channel, *place = indices_of(theirs)
    return counts.at((sample, ZERO if groups is ONE else channel // their_width, *place)) > 0
