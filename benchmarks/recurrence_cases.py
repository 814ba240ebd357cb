"""Recurrences in plain PyTorch. Time is the first axis.

`CASES[name]` is (body, make). `body(loop, *make())` takes the way to loop first: `python_loop` or `scanned`.
"""

import torch
import torch.nn.functional as F
from torch import rand, randint, randn

import opwright as ow

CASES = {}
FAR = 1e30  # for an infinite cost, whose gradients would be NaN in eager PyTorch and in JAX


def case(make):
    def add(body):
        CASES[body.__name__] = body, make
        return body

    return add


def python_loop(step, state, *sequences):
    out = []
    for row in zip(*(x.unbind() for x in sequences), strict=True):
        state, y = step(state, *row)
        out.append(y)
    return state, None if out[0] is None else torch.stack(out)


def scanned(step, state, *sequences):
    return ow.scan(lambda state, row: step(state, *row), state, sequences)


@case(lambda T=2048: (randn(T, 2, 512), rand(T, 2, 512) / 10, -rand(512, 16) - 0.1, randn(T, 2, 16), randn(T, 2, 16)))
def selective_scan(loop, u, dt, a, b, c):
    def step(h, u, dt, b, c):
        h = (dt[..., None] * a).exp() * h + (dt * u)[..., None] * b[:, None]
        return h, (h * c[:, None]).sum(-1)

    return loop(step, u.new_zeros(u.shape[1], *a.shape), u, dt, b, c)[1]


def _delta_arguments(T=1024):
    return randn(T, 2, 4, 64), F.normalize(randn(T, 2, 4, 64), dim=-1), randn(T, 2, 4, 64), *rand(2, T, 2, 4, 1)


@case(_delta_arguments)
def gated_delta_rule(loop, q, k, v, decay, rate):
    def step(s, q, k, v, decay, rate):
        s = s * decay[..., None]
        s = s + k[..., None] * ((v - (s * k[..., None]).sum(-2)) * rate)[..., None, :]
        return s, (s * q[..., None]).sum(-2)

    return loop(step, q.new_zeros(*k.shape[1:], v.shape[-1]), q, k, v, decay, rate)[1]


@case(lambda T=512: (randn(T, 16, 128), randn(16, 128), *(randn(2, 128, 384) / 11)))
def gru(loop, x, first, w, u):
    def step(h, x):
        (reset, update, new), (r, z, n) = x.chunk(3, -1), (h @ u).chunk(3, -1)
        h = torch.lerp((new + (reset + r).sigmoid() * n).tanh(), h, (update + z).sigmoid())
        return h, h

    return loop(step, first, x @ w)[1]


@case(lambda T=500: (randn(T, 16, 32), randint(1, 32, (16, 100))))
def ctc(loop, logits, labels):
    symbols = F.pad(torch.stack([torch.zeros_like(labels), labels], -1).flatten(1), (0, 1))
    may_skip = symbols != F.pad(symbols, (2, 0))[:, :-2]
    scores = logits.log_softmax(-1).gather(2, symbols.expand(logits.shape[0], -1, -1))

    def step(alpha, score):
        one, two = (F.pad(alpha, (n, 0), value=-FAR)[:, :-n] for n in (1, 2))
        return torch.stack([alpha, one, two.masked_fill(~may_skip, -FAR)]).logsumexp(0) + score, None

    alpha, _ = loop(step, scores[0].masked_fill(torch.arange(symbols.shape[1]) > 1, -FAR), scores[1:])
    return -alpha[:, -2:].logsumexp(1)


@case(lambda T=16000: (randn(T, 64), torch.tensor([0.2, 0.4, 0.2]), torch.tensor([-0.4, 0.2])))
def biquad(loop, x, b, a):
    def step(state, x):
        y = b[0] * x + state[0]
        return (b[1] * x - a[0] * y + state[1], b[2] * x - a[1] * y), y

    return loop(step, (torch.zeros_like(x[0]),) * 2, x)[1]


@case(lambda T=256: (rand(32, T, 256),))
def soft_dtw(loop, costs):
    """Of a batch of cost matrices: r[i, j] = costs[i, j] + softmin(r[i - 1, j - 1], r[i - 1, j], r[i, j - 1])."""
    edge = torch.full_like(costs[:, 0, 0], FAR)

    def cell(left, cost, diagonal, above):
        value = cost - (-torch.stack([diagonal, above, left])).logsumexp(0)
        return value, value

    def row(above, costs):
        return torch.cat([edge[None], loop(cell, edge, costs, above[:-1], above[1:])[1]]), None

    top = torch.cat([torch.zeros_like(edge)[None], edge.expand(costs.shape[2], -1)])
    return loop(row, top, costs.permute(1, 2, 0))[0][-1]


def pytorchs_gru(x, first, w, u):
    """What `nn.GRU` calls."""
    return torch.gru(x, first[None], [w.T, u.T], False, 1, 0.0, True, False, False)[0]


def pytorchs_ctc(logits, labels):
    (steps, batch, _), length = logits.shape, labels.shape[1]
    lengths = torch.full((batch,), steps), torch.full((batch,), length)
    return F.ctc_loss(logits.log_softmax(-1), labels, *lengths, reduction="none")


BUILT_IN = {"gru": ("nn.GRU", pytorchs_gru), "ctc": ("F.ctc_loss", pytorchs_ctc)}
