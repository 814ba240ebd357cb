"""A plain loop to compare `ow.scan` with, and bodies that take either."""

import functools

import torch
from oracle import assert_conforms
from torch.utils._pytree import tree_leaves, tree_map

import opwright as ow


def loop(step, carry, xs, *, dim=0, reverse=False):
    """What `ow.scan` must equal."""
    length = tree_leaves(xs)[0].shape[dim]
    ys = [None] * length
    for t in reversed(range(length)) if reverse else range(length):
        carry, ys[t] = step(carry, tree_map(lambda x, t=t: x.select(dim, t), xs))
    return carry, tree_map(lambda *column: None if column[0] is None else torch.stack(column, dim), *ys)


def assert_scans(body, *args, order=1):
    """`body` takes the scan to use first."""

    def results(scan, *given):
        return [leaf for leaf in tree_leaves(body(scan, *given)) if leaf is not None]

    assert_conforms(functools.partial(results, ow.scan), *args, order=order, reference=functools.partial(results, loop))


def arguments(length=5, dtype=torch.float32):
    return [torch.randn(shape).to(dtype) for shape in ((length, 3, 4), (3, 4), (4, 4))]


def recurrent_layer(scan, x, h, w):
    return scan(lambda h, x: ((h @ w + x).tanh(), h.sum(-1)), h, x)


def nested(scan, x, h, w):
    def row(above, x):
        def cell(left, inputs):
            value = torch.logaddexp(left, inputs[0]) * w[0] + inputs[1]
            return value, value

        last, below = scan(cell, above[0].sin(), (above, x), reverse=True)
        return below, last

    return scan(row, h, x)
