"""Long windows that slide by a step, as the taps of a filter read `x[t : t + n]`.

The gradient of overlapping windows is a sum over the last of their axes. Time comes first in a rolled loop, so that
would be a sum over the window, at every element. Where there are fewer steps than that, time is put last:

    x[t + i]  ->  w[i, t],  where w[i, t] = x[t + i]
"""

from collections.abc import Sequence
from typing import Any

from opwright.ir.definitions import Define, Load, Program, define
from opwright.ir.index import Dimension, Index, Size, index
from opwright.ir.node import postorder, rewrite
from opwright.trace.context import TraceContext
from opwright.trace.value import Value


def with_time_last(context: TraceContext, results: Sequence[Value], symbol: Size, length: Index) -> list[Value]:
    """For the results of the innermost open step, whose position is `symbol` - 1."""
    variables = context.steps[-1].variables

    def is_long_window(place: Index) -> bool:
        return symbol in place.children and any(context.hint(a.extent) > context.hint(length) for a in place.axes)

    def turned(original: Any, tensor: Any) -> Any:
        load = tensor.body if type(tensor) is Define else None
        if not isinstance(load, Load) or not any(map(is_long_window, load.indices)):
            return tensor
        if not variables.isdisjoint(postorder([load.source])):
            return tensor
        time = index(Dimension.at(len(tensor.shape), length))
        windows = Define((*tensor.shape, length), rewrite([load], given={symbol: time + 1})[load])
        return define(tensor.shape, lambda i: windows.at((*i, index(symbol) - 1)))

    roots = [result.definition for result in results]
    new = rewrite(roots, turned, enter=lambda node: not isinstance(node, Program))
    return [Value(context, new[result.definition], result.dtype) for result in results]
