"""Loops over time for the grammar: `ow.scan` in an op, and a plain loop for the oracle."""

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

import opwright as ow

_WIDEST = 300


def rows(x, dim, most):
    """Finite floats with time first, and few enough steps for the oracle to take many times."""
    return x.nan_to_num(0, 1, -1).movedim(dim, 0)[:most] * 1.0


def looped(step, start, x, reverse):
    """The last carry and the stacked results. `start` makes the first carry from a row of `x`."""
    carry = start(x[-1])
    if type(x) is not torch.Tensor:
        return ow.scan(step, carry, x, reverse=reverse)
    order, ys, kinds = slice(None, None, -1 if reverse else 1), [], _kinds(carry)
    for row in x.unbind()[order]:
        carry, y = step(carry, row)
        ys.append(y)
        if _kinds(carry) != kinds:
            raise RuntimeError("the carry changes")
    return carry, torch.stack(ys[order])


def _kinds(carry):
    return [(tensor.shape, tensor.dtype) for tensor in tree_leaves(carry)]


def twice(h):
    return h, h


def shifted(h, distance):
    return F.pad(h, (distance, -distance))


def corner(h):
    return h[..., :33, :33]


def mixing(h):
    """A square matrix from a row, which shrinks what it multiplies."""
    if h.shape[-1] > _WIDEST:
        raise MemoryError
    line = h.flatten()[: h.shape[-1]]
    return (line[:, None] - 2 * line).sin() / (1 + h.shape[-1])


NAMES = {"rows": rows, "looped": looped, "twice": twice, "shifted": shifted, "corner": corner, "mixing": mixing}
