"""Loops over time as reference implementations write them. Each takes x (time, 3, 4), h (3, 4) and w (4, 4)."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import opwright as ow
from opwright.ir.interpreter import interpret
from opwright.ir.recurrences import recurrences_in

LOOPS = {}


def program_of(body, *args):
    return ow.op(body)._resolve(args, {}).instance.program


def interpreted(body, *args):
    call = ow.op(body)._resolve(args, {})
    inputs = [np.array(7) if tensor is None else tensor.detach().numpy() for tensor in call.inputs]
    results = interpret(call.instance.program, inputs, call.instance.values, call.floats)
    return [torch.tensor(np.array(result)) for result in results], call.instance.program


def assert_rolls(body, *args, recurrences=1):
    """With `recurrences` None, any number of them will do."""
    results, program = interpreted(body, *args)
    assert_close(results, tree_leaves(body(*args)))
    assert recurrences in (None, len(recurrences_in(program.definitions)))
    return program


def loop(recurrences=1, is_whole=True):
    """`is_whole`: no step is left outside the rolled loop."""

    def add(body):
        LOOPS[body.__name__] = body, recurrences, is_whole
        return body

    return add


@loop()
def indexed(x, h, w):
    ys = []
    for t in range(x.shape[0]):
        h = (h @ w + x[t]).tanh()
        ys.append(h)
    return torch.stack(ys)


@loop()
def batch_first(x, h, w):
    x, ys = x.transpose(0, 1), []
    for t in range(x.size(1)):
        h = h * w[0].sigmoid() + x[:, t]
        ys.append(h.sum(-1))
    return torch.stack(ys, dim=1) + x[..., 0]


@loop()
def time_last(x, h, w):
    x = x.permute(1, 2, 0)
    out = torch.empty_like(x)
    for t in range(x.shape[-1]):
        h = h * 0.5 + x[..., t]
        out[..., t] = h
    return out


@loop()
def iterated(x, h, w):
    for row, gate in zip(x, x.sigmoid().unbind(), strict=True):
        h = torch.lerp(h, row, gate)
    return h


@loop()
def by_len(x, h, w):
    length = len(x)
    out = torch.zeros(length, *h.shape, dtype=x.dtype)
    for t in range(length):
        h = h.sin() + x[t]
        out[t] = h
    return (out + x).reshape(length, -1) / length


@loop()
def backwards(x, h, w):
    out = torch.zeros_like(x)
    for t in reversed(range(x.shape[0])):
        h = x[t] + 0.9 * h
        out[t] = h
    return out


@loop()
def backwards_listed(x, h, w):
    ys = []
    for row in reversed(x.unbind()):
        h = row + 0.9 * h
        ys.insert(0, h)
    return torch.stack(ys), torch.stack(ys[::-1]), h


@loop()
def from_both_ends(x, h, w):
    length = x.shape[0]
    for t in range(length):
        h = h * 0.5 + x[t] * x[length - 1 - t] + x[-1 - t]
    return h


@loop()
def strided(x, h, w):
    ys = []
    for t in range(0, x.shape[0] - 1, 2):
        h = h * x[t].sigmoid() + x[t + 1]
        ys.append(h)
    return torch.stack(ys)


@loop()
def offset(x, h, w):
    ys = []
    for t in range(1, x.shape[0] - 1):
        h = h * 0.5 + x[t + 1] - x[t - 1]
        ys.append(h)
    return torch.stack(ys)


@loop(is_whole=False)
def wraps_around(x, h, w):
    for t in range(x.shape[0]):
        h = h * 0.5 + x[t - 1]
    return h


@loop()
def windows(x, h, w):
    ys = []
    for t in range(x.shape[0] - 3):
        h = h * 0.5 + x[t : t + 4].amax(0)
        ys.append(h[None])
    return torch.cat(ys)


@loop()
def slices_of_one(x, h, w):
    x, h, ys = x.transpose(0, 1), h.unsqueeze(1), []
    for t in range(x.shape[1]):
        h = h * 0.5 + x[:, t : t + 1]
        ys += [h]
    return torch.cat(ys, 1)


@loop()
def grows_its_output(x, h, w):
    out = x.new_empty(3, 0, 4)
    for row in x:
        h = h * 0.5 + row
        out = torch.cat([out, h[:, None]], dim=1)
    return out


@loop()
def split_up(x, h, w):
    ys = []
    for row in x.split(1):
        h = h * 0.5 + row.squeeze(0)
        ys.append(h)
    return torch.vstack([y[None] for y in ys])


@loop()
def in_chunks(x, h, w):
    out = torch.zeros_like(x)
    for start in range(0, x.shape[0], 2):
        part = x[start : start + 2].cumsum(0) + h * 0.5
        out[start : start + 2], h = part, part[-1]
    return out


@loop()
def long_short_term_memory(x, h, w):
    c, hs, cs = torch.zeros_like(h), [], []
    for row in x:
        i, f, g, o = (row + h @ w).chunk(4, -1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
        hs.append(h)
        cs.append(c.mean())
    return torch.stack(hs, 1), torch.stack(cs), h, c


@loop()
def lags_by_two(x, h, w):
    y1, y2, x1, ys = h, h * 2, torch.zeros_like(h), []
    for row in x:
        y = row + 0.3 * x1 + 0.5 * y1 - 0.2 * y2
        y1, y2, x1 = y, y1, row
        ys.append(y)
    return torch.stack(ys), y2


@loop()
def reads_its_output(x, h, w):
    y = torch.zeros_like(x)
    y[0], y[1] = h, x[1]
    for t in range(2, x.shape[0]):
        y[t] = x[t] + 0.5 * y[t - 1].clone() - 0.2 * y[t - 2].clone()
    return y


@loop()
def accumulates_in_place(x, h, w):
    y, h = x.clone(), h.clone()
    for t in range(x.shape[0]):
        h.mul_(0.5).add_(x[t])
        y[t] += h
    return y


@loop()
def state_in_one_tensor(x, h, w):
    z, ys = torch.stack([h, -h]), []
    for row in x:
        y = row + z[0]
        z[0] = z[1] - 0.4 * y
        z[1] = row * 0.2 + 0.1 * y
        ys.append(y)
    return torch.stack(ys), z


@loop()
def shift_register(x, h, w):
    taps, ys = torch.stack([h] * 3), []
    for row in x:
        taps = torch.cat([(row + taps.mean(0) * 0.5)[None], taps[:-1]])
        ys.append(taps[0])
    return torch.stack(ys)


@loop()
def states_before_steps(x, h, w):
    ys = []
    for row in x:
        ys.append(h)
        h = h * 0.5 + row
    return torch.stack(ys)


@loop()
def with_initial_state(x, h, w):
    ys = [h]
    for row in x:
        ys.append(ys[-1] * 0.5 + row)
    return torch.stack(ys)


@loop()
def last_output_alone(x, h, w):
    for row in x:
        before = (h * row).sum(0)
        h = h * 0.5 + row
        after = h @ w
    return before, after


@loop()
def some_steps(x, h, w):
    ys = []
    for row in x:
        h = h * 0.5 + row
        ys.append(h)
    return ys[0] + ys[5], ys[-2], torch.stack(ys[1:]), torch.stack(ys[2:-1])


@loop()
def starts_from_a_number(x, h, w):
    h, total = 0, 0
    for row in x:
        h = w[0].sigmoid() * h + row
        total += h.square().mean()
    return total


@loop()
def starts_from_a_row(x, h, w):
    h, ys = h[0], []
    for row in x:
        h = h * 0.5 + row
        ys.append(h)
    return torch.stack(ys)


@loop()
def makes_its_state(x, h, w):
    h, ys = None, []
    for row in x:
        drive = row @ w
        h = torch.zeros_like(drive) if h is None else h
        h = h * 0.5 + drive
        ys.append(h)
    return torch.stack(ys)


@loop(is_whole=False)
def ends_differ(x, h, w):
    ys = []
    for t in range(x.shape[0]):
        h = x[t].cos() if t == 0 else h.sin() + x[t]
        h = h.exp() if t == x.shape[0] - 1 else h * 0.5
        ys.append(h)
    return torch.stack(ys)


@loop(is_whole=False)
def advantages(x, h, w):
    out, running, length = torch.zeros_like(x), 0, x.shape[0]
    for t in reversed(range(length)):
        following = h if t == length - 1 else x[t + 1]
        out[t] = running = x[t].sin() + 0.9 * following - x[t] + 0.8 * running
    return out


@loop()
def alternates(x, h, w):
    ys = []
    for t, row in enumerate(x):
        h = h * (0.5 if t % 2 else -0.25) + row
        ys.append(h)
    return torch.stack(ys)


@loop(2)
def two_layers(x, h, w):
    rows = x.unbind()
    for weight in (w, w.T):
        state, ys = h, []
        for row in rows:
            state = (state @ weight + row).tanh()
            ys.append(state)
        rows = ys
    return torch.stack(rows)


@loop(2)
def forward_backward(x, h, w):
    alpha, beta, ys = [], h, []
    for row in x:
        h = h * 0.5 + row
        alpha.append(h)
    for t in reversed(range(x.shape[0])):
        beta = beta * 0.25 + alpha[t]
        ys.append(beta * x[t])
    return torch.stack(ys[::-1])


@loop(2)
def summed_afterwards(x, h, w):
    ys = []
    for row in x:
        h = h * 0.5 + row
        ys.append(h.square())
    return sum(ys) / len(x)


@loop(0)
def no_carry(x, h, w):
    return torch.stack([(x[t] @ w).tanh() * h for t in range(x.shape[0])])


@loop()
def no_input(x, h, w):
    for _ in range(100):
        h = (h @ w).tanh()
    return h + x.sum(0)


@loop()
def counts_steps(x, h, w):
    ys = []
    for t, row in enumerate(x):
        h = h + (row - h) / (t + 1)
        ys.append(h * t + (torch.arange(4) == t) + h.roll(1, 0) * (3 - 2 * t))
    return torch.stack(ys)


@loop()
def tells_the_time(x, h, w):
    for t, row in enumerate(x):
        h = h * 0.5 + (row * (t * 0.1)).sin() + row * ((t + 0.5) / len(x)) + (2.0 - 0.03 * t) + row * 0.9**t
    return h


@loop()
def counts_down(x, h, w):
    for t in reversed(range(x.shape[0])):
        h = h * 0.5 + (x[t] * (t * 0.1)).sin() + x[t] * (1 / (t + 1)) + 0.9**t
    return h


@loop()
def looks_up(x, h, w):
    tokens = (x[:, :, 0] > 0).long() + 2 * (x[:, :, 1] > 0)
    best = torch.zeros(3, dtype=torch.long)
    for t in range(x.shape[0]):
        h = torch.where((tokens[t] > 0)[:, None], h * 0.5 + F.embedding(tokens[t], w), h)
        best = best + h.argmax(-1)
    return h, best


@loop()
def rotates(x, h, w):
    x, pole = torch.complex(x, x.cos()), torch.polar(w[0].sigmoid(), w[1])
    h, ys, out = torch.zeros_like(x[0]), [], torch.zeros_like(x)
    for t, row in enumerate(x.unbind()):
        h = pole * h + row
        ys.append(h)
        out[t, ...] = h * 1j
    return torch.stack(ys, -1).real, out.imag


@loop()
def filters_by_taps(x, h, w):
    signal = torch.arange(200).sin()[:, None] * w[0]
    return sum(x[t, 0] * signal[t : t + 100] for t in range(x.shape[0]))


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, v):
        ctx.save_for_backward(v)
        return (v > 0).to(v.dtype)

    @staticmethod
    def backward(ctx, gradient):
        return gradient / (1 + ctx.saved_tensors[0].abs()) ** 2


class Squash(torch.autograd.Function):
    @staticmethod
    def forward(ctx, v):
        ctx.save_for_backward(y := v.tanh())
        return y

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (1 - ctx.saved_tensors[0] ** 2) * 0.5


@loop()
def spikes(x, h, w):
    ys = []
    for row in x:
        h = h * 0.9 + row
        ys.append(Spike.apply(h - 1))
        h = h - ys[-1]
    return torch.stack(ys)


def saves_its_result(x, h, w):
    for row in x:
        h = Squash.apply(h + row)
    return h


@ow.op
def rounded(v):
    return v.round()


@rounded.register_backward
def _(gradient, v):
    return gradient * v.cos()


@loop()
def has_a_registered_backward(x, h, w):
    for row in x:
        h = rounded(h * 0.5 + row) * 0.5 + row
    return h


@loop()
def checkpoints_each_step(x, h, w):
    for row in x:
        h = checkpoint(lambda h, row: (h @ w + row).tanh(), h, row, use_reentrant=False)
    return h


@loop()
def detaches(x, h, w):
    for row in x:
        with torch.no_grad():
            scale = 1 / (1 + h.abs())
        h = h * scale + row + h.detach() * 0.1
    return h


@loop()
def iterates_in_each_step(x, h, w):
    for row in x:
        for _ in range(32):
            h = (h * 0.5 + row).tanh()
        h = h @ w
    return h


@loop(is_whole=False)
def masks_the_future(x, h, w):
    for t in range(x.shape[0] - 2):
        scores = (x * h).sum(-1)
        scores[t + 1 :] = -math.inf
        h = (scores.softmax(0)[..., None] * x).sum(0) @ w
    return h


@loop(is_whole=False)
def rolls_by_the_step(x, h, w):
    for t in range(2, x.shape[0] - 2):
        h = h * 0.5 + x.roll(t, 0)[:5].mean(0)
    return h


@loop()
def decodes_by_a_layer(x, h, w):
    y, h, ys = x[:1], h[None], []
    for row in x:
        y, h = torch.rnn_tanh(y + row, h, [w / 2, w.T / 2], False, 1, 0.0, True, False, False)
        ys.append(y)
    return torch.cat(ys)


@loop(is_whole=False)
def permutes_by_an_array(x, h, w):
    order = np.array([2, 0, 3, 1])
    for row in x:
        h = h[:, order] * 0.5 + row
    return h


@loop()
def feeds_a_scan(x, h, w):
    ys = []
    for row in x:
        h = h * 0.5 + row
        ys.append(h)
    return ow.scan(lambda carry, y: (carry, y * math.pi), (), torch.stack(ys))[1] + h


def soft_minimum(*values):
    return -torch.stack(values).neg().logsumexp(0)


def warping_in_lists(cost):
    """Soft dynamic time warping, of a cost of shape (batch, rows, columns)."""
    far = torch.full_like(cost[:, 0, 0], 1e4)
    above = [torch.zeros_like(far)] + [far] * cost.shape[2]
    for i in range(cost.shape[1]):
        row = [far]
        for j in range(cost.shape[2]):
            row.append(cost[:, i, j] + soft_minimum(above[j], above[j + 1], row[j]))
        above = row
    return above[-1]


def warping_in_a_table(cost):
    batch, rows, columns = cost.shape
    table = cost.new_full((batch, rows + 1, columns + 1), 1e4)
    table[:, 0, 0] = 0
    for i in range(1, rows + 1):
        for j in range(1, columns + 1):
            before = table[:, i - 1, j - 1], table[:, i - 1, j], table[:, i, j - 1]
            table[:, i, j] = cost[:, i - 1, j - 1] + soft_minimum(*before)
    return table[:, -1, -1], table


def grid_row_by_row(cost):
    cost = cost.permute(1, 2, 0)
    table = torch.zeros_like(cost)
    for i in range(1, cost.shape[0]):
        for j in range(1, cost.shape[1]):
            table[i][j] = cost[i][j] + 0.5 * table[i - 1][j] + 0.25 * table[i][j - 1]
    return table
