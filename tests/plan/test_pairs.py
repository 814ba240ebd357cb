"""Which pairwise formulas are computed in blocks, and which blocks their masks empty. No kernel is compiled."""

import random

import numpy as np
import pytest
import torch
from oracle import formula
from small_programs import AVX2, small

from opwright.autodiff.transforms import backward_program
from opwright.ir.definitions import program
from opwright.ir.dtypes import UINT8
from opwright.ir.index import product
from opwright.ir.interpreter import interpret
from opwright.ir.kernel.steps import KernelNest
from opwright.ir.loops import LoopResult, Trips, leaves
from opwright.plan.pairs.classes import BlockClass
from opwright.plan.pairs.forming import with_blocked_pairs
from opwright.plan.residuals import choose_residuals
from opwright.target import ANY_CUDA_GPU


def attention(q, k, v):
    return (q @ k.mT / 8).softmax(-1) @ v


def causal(q, k, v):
    return (q @ k.mT / 8).masked_fill(torch.ones(q.shape[-2], k.shape[-2]).tril() == 0, -torch.inf).softmax(-1) @ v


def backward_of(body, *shapes, **options):
    case, wanted = small(body, *shapes, **options), (True,) * len(shapes)
    residuals = choose_residuals(case.program, wanted, case.sizes)
    return case.of(backward_program(case.program.with_memory(residuals.rule), wanted, (True,), residuals.saved).program)


def test_the_backward_of_attention_takes_five_products_and_stores_nothing():
    backward = backward_of(attention, *[(4, 2048, 64)] * 3)
    planned = backward.plan()
    (nest,) = planned.steps
    assert sum(len(kernel.reductions) for kernel in leaves(nest.body) if kernel.pairwise) == 5
    assert not planned.temporaries


def nests_of(case):
    return [step for step in case.plan().steps if isinstance(step, KernelNest)]


@pytest.mark.parametrize(("heads", "sweeps"), [(256, 1), (1, 2)])
def test_a_gpu_with_few_heads_sweeps_along_each_side_and_keeps_no_strip(heads, sweeps):
    backward = backward_of(causal, *[(heads, 8192, 64)] * 3, target=ANY_CUDA_GPU)
    nests = nests_of(backward)
    assert len(nests) == sweeps
    assert all(backward.sizes.hint(product(count for _, count in nest.grid)) >= 128 for nest in nests)
    assert all(backward.sizes.hint(product(own.shape)) <= 64 * 64 for nest in nests for own in nest.own)


@pytest.mark.parametrize("target", [AVX2, ANY_CUDA_GPU], ids=["CPU", "GPU"])
@pytest.mark.parametrize(
    ("weights", "is_online"),
    [
        ("s.softmax(-1)", True),
        ("(e := (s - s.amax(-1, keepdim=True)).exp()) / e.sum(-1, keepdim=True)", True),
        ("(s - s.logsumexp(-1, keepdim=True)).exp()", True),
        ("(s - s.max(-1, keepdim=True).values).exp()", True),
        ("s.log_softmax(-1).exp()", True),
        ("s.softmax(-1).square()", False),
        ("s.softmax(-1).bfloat16().float()", False),
        ("s.softmax(-1).tril()", False),
    ],
)
def test_a_softmax_takes_one_pass_if_its_factors_can_wait(weights, is_online, target):
    weigh = formula(weights, "s")

    def body(q, k, v):
        return weigh((q @ k.mT).masked_fill(torch.ones(q.shape[-2], k.shape[-2]).tril() == 0, -torch.inf)) @ v

    (nest,) = nests_of(small(body, *[(4, 8192, 64)] * 3, target=target))
    passes = [step for step in nest.body[-1].body if isinstance(step, Trips)]
    assert (len(passes) == 1) == is_online


def test_a_mask_costs_only_tables_of_blocks():
    backward = backward_of(causal, *[(4, 4096, 64)] * 3)
    assert max(backward.sizes.hint(product(t.shape)) for t in backward.plan().temporaries) <= 64 * 64


@pytest.mark.parametrize(
    ("body", "shapes", "options"),
    [
        (causal, [(4, 200, 64)] * 3, {}),
        (lambda x, a, b: (x @ a).relu() @ b, [(8192, 64), (64, 4096), (4096, 64)], {"target": ANY_CUDA_GPU}),
        (lambda x, w, m: x @ (w * (m > 0)), [(1024, 1024)] * 3, {}),
        (lambda p, q: torch.where(p > 0, p * (p / q).log(), 0).sum(1), [(2048, 2048)] * 2, {}),
        (lambda x, y: (x[:, None] - y).square().sum(-1).neg().exp().sum(1), [(4096, 3)] * 2, {}),
    ],
    ids=["short", "two layers on a GPU", "pruned weights", "a divergence", "no mask"],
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
    for seed in range(15):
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
    assert empty > 80 and full > 80
