"""What `nn.RNN`, `nn.GRU`, `nn.LSTM` and their cells call, with ATen's arguments."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opwright.trace.scanning import scan

State = Sequence[Tensor]  # the hidden state, and then an LSTM's cell state
# The next state, from the projection of the input, the projection of the hidden state, and the state.
Cell = Callable[[Tensor, Tensor, State], State]


def _elman(activation: Callable[[Tensor], Tensor], x: Tensor, hidden: Tensor, state: State) -> State:
    return [activation(x + hidden)]


def _gru(x: Tensor, hidden: Tensor, state: State) -> State:
    own, carried = _gates(x, 3, state), _gates(hidden, 3, state)
    reset, keep = ((own[n] + carried[n]).sigmoid() for n in range(2))
    news = (own[2] + reset * carried[2]).tanh()
    return [news + keep * (state[0] - news)]


def _lstm(x: Tensor, hidden: Tensor, state: State) -> State:
    admit, keep, news, emit = _gates(x + hidden, 4, state)
    cell = keep.sigmoid() * state[1] + admit.sigmoid() * news.tanh()
    return [emit.sigmoid() * cell.tanh(), cell]


def _gates(x: Tensor, count: int, state: State) -> Sequence[Tensor]:
    return x.split([state[-1].shape[-1]] * count, -1)


CELLS: dict[str, Cell] = {
    "rnn_tanh": partial(_elman, torch.tanh),
    "rnn_relu": partial(_elman, torch.relu),
    "gru": _gru,
    "lstm": _lstm,
}


def one_step(
    cell: Cell, input: Tensor, hx: Any, w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None
) -> Tensor | tuple[Tensor, ...]:
    state = _state_of(hx, input.shape[:1])
    state = cell(F.linear(input, w_ih, b_ih), F.linear(state[0], w_hh, b_hh), state)
    return state[0] if isinstance(hx, Tensor) else tuple(state)


def layers(cell: Cell, *args: Any) -> tuple[Tensor, ...]:
    """The two overloads differ in where `has_biases` is."""
    return (_padded if isinstance(args[3], bool) else _packed)(cell, *args)


def _padded(cell: Cell, x: Tensor, hx: Any, *settings: Any) -> tuple[Tensor, ...]:
    time = int(settings[-1])  # which is `batch_first`
    output, *state = _stacked(cell, x.transpose(0, time), None, hx, *settings[:-1])
    return output.transpose(0, time), *state


def _packed(cell: Cell, data: Tensor, batch_sizes: Tensor, hx: Any, *settings: Any) -> tuple[Tensor, ...]:
    """`data` has the first `batch_sizes[t]` members of the batch for each step `t` in turn."""
    members = torch.arange((hx if isinstance(hx, Tensor) else hx[0]).shape[1])
    starts, is_live, count = batch_sizes.cumsum(0) - batch_sizes, members < batch_sizes[:, None], data.shape[0]
    rows = starts[:, None] + members
    output, *state = _stacked(cell, data[rows.where(is_live, 0)], is_live[..., None], hx, *settings)
    packed = output.new_zeros((count + 1, output.shape[-1]))  # what is not live goes to the last row
    return packed.index_put((rows.where(is_live, count),), output, accumulate=True)[:count], *state


def _stacked(
    cell: Cell,
    x: Tensor,
    is_live: Tensor | None,
    hx: Any,
    parameters: Sequence[Tensor],
    has_biases: bool,
    depth: int,
    dropout: float,
    is_training: bool,
    is_bidirectional: bool,
) -> tuple[Tensor, ...]:
    """`x` is (time, batch, features). A member of the batch keeps its state through the steps where it is not live."""
    if x.shape[0] == 0:
        raise RuntimeError("Expected sequence length to be larger than 0 in RNN")
    directions = 1 + is_bidirectional
    initial, count = _state_of(hx, (depth * directions, x.shape[1])), len(parameters) // (depth * directions)
    finals = []
    for layer in range(depth):
        x, outputs = F.dropout(x, dropout, is_training) if layer else x, []
        for n in range(layer * directions, (layer + 1) * directions):
            w_ih, w_hh, *rest = parameters[n * count : (n + 1) * count]
            biases: Sequence[Tensor | None] = rest[:2] if has_biases else (None, None)
            step = partial(_step, cell, w_hh, biases[1], rest[-1] if count % 2 else None)
            start, projected = [part[n] for part in initial], F.linear(x, w_ih, biases[0])
            if x.shape[0] == 1 and is_live is None:  # with no scan in it, a decoder's loop can be rolled up
                final, output = step(start, (projected[0], None))
                output = output[None]
            else:
                final, output = scan(step, start, (projected, is_live), 0, reverse=n % directions == 1)
            finals.append(final)
            outputs.append(output)
        x = torch.cat(outputs, -1) if is_bidirectional else outputs[0]
    return x, *(torch.stack(parts) for parts in zip(*finals, strict=True))


def _step(
    cell: Cell, weight: Tensor, bias: Tensor | None, projection: Tensor | None, state: State, inputs: Any
) -> tuple[State, Tensor]:
    x, is_live = inputs
    hidden, *rest = cell(x, F.linear(state[0], weight, bias), state)
    pairs = zip([hidden if projection is None else F.linear(hidden, projection), *rest], state, strict=True)
    # Under autocast the products are narrower than the state.
    state = [new.to(old.dtype) if is_live is None else new.to(old.dtype).where(is_live, old) for new, old in pairs]
    return state, state[0]


def _state_of(hx: Any, leading: Sequence[int]) -> State:
    state = [hx] if isinstance(hx, Tensor) else list(hx)
    for part in state:
        if tuple(part.shape[:-1]) != tuple(leading):
            raise RuntimeError(f"Expected hidden size {[*leading, part.shape[-1]]}, got {list(part.shape)}")
    return state
