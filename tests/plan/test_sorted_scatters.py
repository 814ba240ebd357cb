"""On a GPU, a scatter of many updates is sorted by place."""

import random
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from oracle import assert_conforms
from small_programs import small
from torch import randint, randn

import opwright as ow
from opwright.backends.cuda import nvrtc
from opwright.backends.cuda.launch import Cuda
from opwright.compiler import launcher
from opwright.ir.definitions import Define, DisjointScatter, Program, Scatter
from opwright.ir.dtypes import INT64
from opwright.ir.expressions import IndexValue
from opwright.ir.index import indices_of, volume
from opwright.ir.interpreter import interpret
from opwright.ir.reductions import MAX, MIN
from opwright.plan import sorted_scatters
from opwright.plan.draft import Draft
from opwright.schedule.pipeline import schedule_kernel
from opwright.target import ANY_CUDA_GPU

pytestmark = pytest.mark.cpu_only

BODIES = {
    "rows": lambda x, i, u: x.index_add(0, i[:, 0], u),
    "columns": lambda x, i, u: x.T.index_add(1, i[:, 0], u.T),
    "each column its own": lambda x, i, u: x.scatter_add(0, i, u),
    "greatest": lambda x, i, u: x.scatter_reduce(0, i, u, "amax"),
    "least rows": lambda x, i, u: x.index_reduce(0, i[:, 0], u, "amin"),
    "two indices": lambda x, i, u: x.index_put((i[:, 0], i[:, 1] % x.shape[1]), u[:, 0], accumulate=True),
    "one column": lambda x, i, u: x[:, 0].index_add(0, i.flatten(), u.flatten()),
}


def _indices(chance, places, *shape):
    """Spread evenly, mostly at one place, or in order already."""
    even = randint(places, shape)
    return chance.choice([even, even.where(torch.rand(shape) < 0.1, places - 1), even.sort(0).values])


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("seed", [*range(7), *(pytest.param(n, marks=pytest.mark.slow) for n in range(7, 140))])
def test_the_result_is_pytorchs_and_no_two_blocks_meet(seed, monkeypatch):
    for name in "_PASS", "_LEVEL":  # then a few hundred updates take two levels of blocks
        monkeypatch.setattr(sorted_scatters, name, 400)
    chance, body = random.Random(seed), list(BODIES.values())[seed % len(BODIES)]
    places, count, width = chance.choice([2, 37, 255, 256, 700]), chance.choice([257, 512, 1025, 1500]), 2 + seed % 2
    arguments = randint(9, (places, width)), _indices(chance, places, count, width), randint(-9, 9, (count, width))
    case = small(body, *arguments, target=ANY_CUDA_GPU)
    draft = Draft(case.program, case.layout, case.sizes, case.target, frozenset())
    sorted_scatters.sort_scatters(draft)

    def block_at_each_place(scatter, reducer):
        nothing, block = Define(scatter.shape, reducer.identity(INT64)), IndexValue.build(indices_of(scatter.domain)[0])
        return Scatter(nothing, reducer, scatter.domain, scatter.indices, block, scatter.mask)

    disjoint = [tensor for tensor in draft.program.definitions if isinstance(tensor, DisjointScatter)]
    outputs = (*draft.program.outputs, *(block_at_each_place(each, r) for each in disjoint for r in (MIN, MAX)))
    program = Program(draft.program.inputs, outputs, draft.program.budget, (None,) * len(outputs))
    found, *blocks = interpret(program, [x.numpy() for x in arguments], case.sizes.values)
    assert np.array_equal(found, body(*arguments).numpy()) and len(disjoint) >= 2
    assert all((first >= last).all() for first, last in zip(blocks[::2], blocks[1::2], strict=True))


@pytest.mark.parametrize(("rows", "width", "count"), [(50_000, 768, 16_384), (100, 2, 10**7), (10**6, 16, 10**5)])
def test_no_work_item_takes_more_than_a_few_thousand_updates(rows, width, count):
    places = torch.empty(count, 1, dtype=torch.int64, device="meta")
    case = small(BODIES["rows"], (rows, width), places, (count, width), target=ANY_CUDA_GPU)
    for kernel in case.kernels():
        kernel, schedule = schedule_kernel(kernel, case.context())
        assert all(case.sizes.hint(volume(schedule.loops(binder))) <= 2000 for binder in kernel.binders)


def test_a_few_updates_are_applied_as_they_come():
    places = torch.empty(500, 1, dtype=torch.int64, device="meta")
    assert len(small(BODIES["rows"], (1000, 64), places, (500, 64), target=ANY_CUDA_GPU).kernels()) == 2


@pytest.fixture
def launches(monkeypatch):
    """On the emulation, where a few hundred updates are enough to be sorted."""
    if not shutil.which("g++"):
        pytest.skip("the emulation needs g++")
    from cuda_emulation import EmulatedGpu

    gpu = EmulatedGpu()
    gpu.target = replace(gpu.target, cpu="a GPU that sorts cheaply")
    back_end = Cuda(gpu)
    monkeypatch.setattr(launcher, "back_end_for", lambda device: back_end)
    monkeypatch.setattr(nvrtc, "architectures", list)
    for name in "_PASS", "_LEVEL":
        monkeypatch.setattr(sorted_scatters, name, 1000)
    return gpu.launches


@pytest.mark.thorough
def test_an_embeddings_gradient(launches):
    assert_conforms(lambda table, i: F.embedding(i, table, padding_idx=3).sin(), randn(300, 5), randint(300, (7, 90)))
    assert len(launches) > 10


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("update", ["index_copy_", "index_add_"])
def test_updates_in_place_keep_their_order(launches, update, dtype):
    x, i, u = randint(9, (90, 3)).to(dtype), randint(80, (700,)), randint(9, (700, 3)).to(dtype)
    expected = x.clone()
    for row in range(len(i)):
        getattr(expected, update)(0, i[row : row + 1], u[row : row + 1])
    ow.op(lambda x, i, u: getattr(x, update)(0, i, u))(x, i, u)
    assert x.equal(expected) and len(launches) > 4


@pytest.mark.thorough
def test_an_index_out_of_range_is_reported(launches):
    i = randint(80, (700, 1))
    i[333] = 80
    with pytest.raises(IndexError, match="out of range"):
        ow.op(BODIES["rows"])(randn(80, 3), i, randn(700, 3))
