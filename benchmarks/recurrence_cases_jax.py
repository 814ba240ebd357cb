"""The recurrences of recurrence_cases.py, with `lax.scan`."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.nn import log_softmax, logsumexp, sigmoid
from recurrence_cases import FAR


def selective_scan(u, dt, a, b, c):
    def step(h, row):
        u, dt, b, c = row
        h = jnp.exp(dt[..., None] * a) * h + (dt * u)[..., None] * b[:, None]
        return h, (h * c[:, None]).sum(-1)

    return lax.scan(step, jnp.zeros((u.shape[1], *a.shape)), (u, dt, b, c))[1]


def gated_delta_rule(q, k, v, decay, rate):
    def step(s, row):
        q, k, v, decay, rate = row
        s = s * decay[..., None]
        s = s + k[..., None] * ((v - (s * k[..., None]).sum(-2)) * rate)[..., None, :]
        return s, (s * q[..., None]).sum(-2)

    return lax.scan(step, jnp.zeros((*k.shape[1:], v.shape[-1])), (q, k, v, decay, rate))[1]


def gru(x, first, w, u):
    def step(h, x):
        (reset, update, new), (r, z, n) = jnp.split(x, 3, -1), jnp.split(h @ u, 3, -1)
        new = jnp.tanh(new + sigmoid(reset + r) * n)
        h = new + sigmoid(update + z) * (h - new)
        return h, h

    return lax.scan(step, first, x @ w)[1]


def ctc(logits, labels):
    def shifted(x, n, fill):
        return jnp.pad(x, ((0, 0), (n, 0)), constant_values=fill)[:, :-n]

    symbols = jnp.pad(jnp.stack([jnp.zeros_like(labels), labels], -1).reshape(len(labels), -1), ((0, 0), (0, 1)))
    may_skip, scores = symbols != shifted(symbols, 2, 0), jnp.take_along_axis(log_softmax(logits), symbols[None], 2)

    def step(alpha, score):
        paths = [alpha, shifted(alpha, 1, -FAR), jnp.where(may_skip, shifted(alpha, 2, -FAR), -FAR)]
        return logsumexp(jnp.stack(paths), 0) + score, None

    alpha, _ = lax.scan(step, jnp.where(jnp.arange(symbols.shape[1]) > 1, -FAR, scores[0]), scores[1:])
    return -logsumexp(alpha[:, -2:], 1)


def biquad(x, b, a):
    def step(state, x):
        y = b[0] * x + state[0]
        return (b[1] * x - a[0] * y + state[1], b[2] * x - a[1] * y), y

    return lax.scan(step, (jnp.zeros_like(x[0]),) * 2, x)[1]


def soft_dtw(costs):
    edge = jnp.full(len(costs), FAR)

    def cell(left, inputs):
        value = inputs[0] - logsumexp(-jnp.stack([*inputs[1:], left]), 0)
        return value, value

    def row(above, costs):
        return jnp.concatenate([edge[None], lax.scan(cell, edge, (costs, above[:-1], above[1:]))[1]]), None

    top = jnp.full((costs.shape[2] + 1, len(costs)), FAR).at[0].set(0)
    return lax.scan(row, top, costs.transpose(1, 2, 0))[0][-1]


def result_and_gradients(name, arguments, cotangent):
    """A jitted call without arguments. The tensors that are not floats come last."""
    trained = sum(argument.is_floating_point() for argument in arguments)

    @jax.jit
    def both(cotangent, *arrays):
        result, pull_back = jax.vjp(lambda *floats: globals()[name](*floats, *arrays[trained:]), *arrays[:trained])
        return [result, *pull_back(cotangent)]

    arrays = [jnp.array(tensor.detach().numpy()) for tensor in (cotangent, *arguments)]
    return lambda: jax.block_until_ready(both(*arrays))
