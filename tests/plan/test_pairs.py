"""Which pairwise formulas are computed in blocks, and which blocks their masks empty. No kernel is compiled."""

import random

import numpy as np
import pytest
import torch
from small_programs import small

from opwright.autodiff.transforms import backward_program
from opwright.ir.definitions import program
from opwright.ir.dtypes import UINT8
from opwright.ir.index import product
from opwright.ir.interpreter import interpret
from opwright.ir.kernel.steps import KernelNest
from opwright.ir.loops import LoopResult, leaves
from opwright.plan.pairs.classes import BlockClass
from opwright.plan.pairs.forming import with_blocked_pairs
from opwright.plan.residuals import choose_residuals
from opwright.target import ANY_CUDA_GPU


def attention(q, k, v):
    return (q @ k.mT / 8).softmax(-1) @ v


def causal(q, k, v):
    return (q @ k.mT / 8).masked_fill(torch.ones(q.shape[-2], k.shape[-2]).tril() == 0, -torch.inf).softmax(-1) @ v


def backward_of(body, *shapes):
    case, wanted = small(body, *shapes), (True,) * len(shapes)
    residuals = choose_residuals(case.program, wanted, case.sizes)
    return case.of(backward_program(case.program.with_memory(residuals.rule), wanted, (True,), residuals.saved).program)


def test_the_backward_of_attention_takes_five_products_and_stores_nothing():
    backward = backward_of(attention, *[(4, 2048, 64)] * 3)
    planned = backward.plan()
    (nest,) = planned.steps
    assert sum(len(kernel.reductions) for kernel in leaves(nest.body) if kernel.pairwise) == 5
    assert not planned.temporaries


def test_a_mask_costs_only_tables_of_blocks():
    backward = backward_of(causal, *[(4, 4096, 64)] * 3)
    assert max(backward.sizes.hint(product(t.shape)) for t in backward.plan().temporaries) <= 64 * 64


@pytest.mark.parametrize(
    ("body", "shapes", "options"),
    [
        (causal, [(4, 200, 64)] * 3, {}),
        (causal, [(4, 2048, 64)] * 3, {"target": ANY_CUDA_GPU}),
        (lambda x, w, m: x @ (w * (m > 0)), [(1024, 1024)] * 3, {}),
        (lambda p, q: torch.where(p > 0, p * (p / q).log(), 0).sum(1), [(2048, 2048)] * 2, {}),
        (lambda x, y: (x[:, None] - y).square().sum(-1).neg().exp().sum(1), [(4096, 3)] * 2, {}),
    ],
    ids=["short", "on a GPU", "pruned weights", "a divergence", "no mask"],
)
def test_what_is_not_computed_in_blocks(body, shapes, options):
    assert KernelNest not in map(type, small(body, *shapes, **options).plan().steps)


def random_mask(draw, depth):
    """As text, of the positions i and j and the labels a and b of the rows and the columns."""
    if depth:
        return f"{draw.choice(['', '~'])}({random_mask(draw, depth - 1)} {draw.choice('&|')} {random_mask(draw, 0)})"
    left = draw.choice(
        ["i - j", "(i - j).abs()", "j", "a - b", "torch.maximum(a, b)", "i // 100 - j // 100", "-(i + j) + 400"]
    )
    return f"({left} {draw.choice(['<', '<=', '>', '>=', '==', '!='])} {draw.choice([0, 1, 2, 70, 150])})"


def test_a_block_is_classed_as_empty_or_full_only_if_it_is():
    rows, columns, empty, full = 330, 400, 0, 0
    for seed in range(30):
        draw = random.Random(seed)
        keep = eval(f"lambda i, j, a, b: ({(text := random_mask(draw, seed % 3))}) & (i + j >= 0)")

        def body(x, a, b, keep=keep):
            i, j = torch.arange(a.shape[0])[:, None], torch.arange(b.shape[0])
            return torch.where(keep(i, j, a[:, None], b), (x[:, None] * b).exp(), 0).sum(1)

        a, b = (torch.arange(n) // draw.randint(40, 200) for n in (rows, columns))
        case = small(body, (rows,), a, b)
        blocked, _ = with_blocked_pairs(case.program, case.sizes, case.target)
        (result,) = (tensor for tensor in blocked.definitions if isinstance(tensor, LoopResult))
        (table,) = (tensor for tensor in result.sources if tensor.dtype is UINT8)
        (classes,) = interpret(program(blocked.inputs, [table]), [None, a.numpy(), b.numpy()], case.sizes.values)
        kept = keep(torch.arange(rows)[:, None], torch.arange(columns), a[:, None], b)
        for (row, column), kind in np.ndenumerate(classes):
            block = kept[min(row * 64, rows - 64) :, min(column * 64, columns - 64) :][:64, :64]
            assert {0: not block.any(), BlockClass.FULL: block.all()}.get(kind, True), text
        assert classes.any(1).all(), text
        empty, full = empty + (classes == 0).sum(), full + (classes == BlockClass.FULL).sum()
    assert empty > 200 and full > 200
