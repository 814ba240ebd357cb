"""The pointwise part of an LSTM or a GRU step, which PyTorch asks of an accelerator after the matrix products."""

from opwright.ir import elementary as el
from opwright.ir.expressions import Expr
from opwright.trace.lowerings.pullbacks import zeros
from opwright.trace.lowerings.reductions.aggregates import sum_over
from opwright.trace.lowerings.shapes.joins import cat
from opwright.trace.lowerings.shapes.slices import split
from opwright.trace.table import lowers
from opwright.trace.value import Value

Optional = Value | None


def _gates(x: Value, bias: Optional, state: Value, count: int) -> tuple[Value, ...]:
    return split(x if bias is None else x + bias, [state.shape[1]] * count, 1)


def _sigmoid_slope(y: Expr) -> Expr:
    return y * (1 - y)


def _tanh_slope(y: Expr) -> Expr:
    return 1 - y * y


@lowers("_thnn_fused_lstm_cell", kinds="f")
def lstm_cell(x: Value, hidden: Value, cell: Value, x_bias: Optional, hidden_bias: Optional) -> tuple[Value, ...]:
    """The new hidden and cell states, and the activated gates."""
    sums = [a + b for a, b in zip(_gates(x, x_bias, cell, 4), _gates(hidden, hidden_bias, cell, 4), strict=True)]
    admit, keep, news, emit = gates = [gate.map(el.tanh if n == 2 else el.sigmoid) for n, gate in enumerate(sums)]
    cell = keep * cell + admit * news
    return emit * cell.map(el.tanh), cell, cat(gates, 1)


@lowers("_thnn_fused_lstm_cell_backward_impl", kinds="f")
def lstm_cell_backward(
    grad_hidden: Optional, grad_cell: Optional, before: Value, after: Value, gates: Value, has_bias: bool
) -> tuple[Optional, ...]:
    grad_hidden, grad_cell = (grad or zeros(after, after.shape) for grad in (grad_hidden, grad_cell))
    (admit, keep, news, emit), squashed = _gates(gates, None, before, 4), after.map(el.tanh)
    total = grad_cell + grad_hidden * emit * squashed.map(_tanh_slope)
    parts = [
        total * news * admit.map(_sigmoid_slope),
        total * before * keep.map(_sigmoid_slope),
        total * admit * news.map(_tanh_slope),
        grad_hidden * squashed * emit.map(_sigmoid_slope),
    ]
    grad_gates = cat(parts, 1)
    return grad_gates, total * keep, sum_over(grad_gates, 0) if has_bias else None


@lowers("_thnn_fused_gru_cell", kinds="f")
def gru_cell(x: Value, hidden: Value, state: Value, x_bias: Optional, hidden_bias: Optional) -> tuple[Value, Value]:
    """The new state, and five things for backward side by side."""
    own, carried = _gates(x, x_bias, state, 3), _gates(hidden, hidden_bias, state, 3)
    reset, keep = ((own[n] + carried[n]).map(el.sigmoid) for n in range(2))
    news = (own[2] + reset * carried[2]).map(el.tanh)
    return news + keep * (state - news), cat([reset, keep, news, state, carried[2]], 1)


@lowers("_thnn_fused_gru_cell_backward", kinds="f")
def gru_cell_backward(grad: Value, saved: Value, has_bias: bool) -> tuple[Optional, ...]:
    reset, keep, news, state, carried = _gates(saved, None, grad, 5)
    for_news = (grad - grad * keep) * news.map(_tanh_slope)
    shared = [for_news * carried * reset.map(_sigmoid_slope), grad * (state - news) * keep.map(_sigmoid_slope)]
    gates = cat([*shared, for_news], 1), cat([*shared, for_news * reset], 1)
    return *gates, grad * keep, *(sum_over(gate, 0) if has_bias else None for gate in gates)
