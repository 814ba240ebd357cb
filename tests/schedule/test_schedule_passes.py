"""Each scheduling pass, on the smallest kernel that it changes."""

from dataclasses import replace

import pytest
import torch
from small_programs import AVX2, small

from opwright.ir.dtypes import INT32, INT64
from opwright.ir.index import capacity
from opwright.ir.kernel.nodes import SharedTile, Stage
from opwright.ir.kernel.printer import format_kernel
from opwright.ir.kernel.verifier import verify_kernel
from opwright.schedule.pipeline import passes_for, schedule_kernel
from opwright.schedule.record import Schedule, Strategy
from opwright.target import ANY_CUDA_GPU, ANY_OPENCL_GPU


def attention(q, k, v):
    return (q @ k.T).softmax(-1) @ v


def ragged(table, places, counts):
    return torch.where((torch.arange(places.shape[1]) < counts[:, None])[..., None], table[places], 0).sum(1)


INDICES = torch.zeros(500, 60, dtype=torch.int64)
CASES = {
    "map": (Strategy.MAP, lambda x, y: x * y.T, (300, 200), (200, 300)),
    "row": (Strategy.ROW, lambda x: x.softmax(-1), (300, 200)),
    "total": (Strategy.ROW, lambda x: x.sum(), (300_000,)),
    "product": (Strategy.TILE, torch.mm, (300, 200), (200, 100)),
    "attention": (Strategy.TILE, attention, (90_000, 16), (250, 16), (250, 16)),
    "scan": (Strategy.SCATTER, lambda x: x.cumsum(0), (300, 200)),
}


def scheduled(body, *args, target=AVX2):
    case = small(body, *args, target=target)
    return case, *schedule_kernel(case.kernels()[0], case.context())


def stages(case, kernel):
    found = (node for node in kernel.nodes if isinstance(node, Stage))
    return [[case.sizes.hint(capacity(axis)) for axis in stage.over] for stage in found]


@pytest.mark.parametrize("target", [AVX2, ANY_OPENCL_GPU], ids=["simd", "work-groups"])
@pytest.mark.parametrize("name", CASES)
def test_every_pass_leaves_a_valid_kernel_whose_loops_are_ordered(name, target):
    strategy, *program = CASES[name]
    case = small(*program, target=target)
    kernel = case.kernels()[0]
    schedule = Schedule.serial(kernel)
    for run_pass in passes_for(target):
        kernel, schedule = run_pass(kernel, schedule, case.context())
        verify_kernel(kernel, schedule.ambient)
        assert set(kernel.axes) <= set(schedule.order), run_pass.__name__
    assert schedule.strategy is strategy or (name == "attention" and target.work_groups)


def test_contiguous_axes_merge_and_others_do_not():
    assert len(small(torch.add, (5, 6, 7), (5, 6, 7)).kernels()[0].axes) == 1
    assert len(small(torch.add, (5, 6, 7), (6, 7)).kernels()[0].axes) == 2


def test_each_piece_of_a_concatenation_gets_a_write_without_tests():
    (kernel,) = small(lambda x, y: torch.cat([x, y], 1), (90, 50), (90, 70)).kernels()
    assert len(kernel.writes) == 2 and ">= 0" not in format_kernel(kernel)


def test_a_row_keeps_its_exponentials_between_passes():
    case, kernel, _ = scheduled(lambda x: x.softmax(-1), (300, 200))
    assert stages(case, kernel) == [[200]] and "stage0[a1] = exp(" in format_kernel(kernel)


def test_a_tile_packs_a_panel_of_one_operand():
    case, kernel, schedule = scheduled(torch.mm, (100, 200), (200, 100))
    assert stages(case, kernel) == [[200]] and sorted(schedule.unroll.values()) == [2, 6]


def test_a_large_tile_is_blocked_for_the_caches_and_packs_both_operands():
    case, kernel, schedule = scheduled(torch.mm, (3000, 2000), (2000, 1500))
    rows, panel, results = stages(case, kernel)
    assert schedule.is_blocked and rows[1:] == panel == [256] and results[0] == rows[0]
    assert rows[0] * 256 * 4 <= AVX2.caches.second


def test_the_online_softmax_stages_a_block_and_never_a_row():
    case, kernel, _ = scheduled(attention, *[(1500, 16)] * 3)
    assert [256] in stages(case, kernel) and not any(1500 in extents for extents in stages(case, kernel))


def test_a_segmented_sum_ends_at_its_count():
    _, kernel, _ = scheduled(ragged, (40, 64), INDICES, INDICES[:, 0])
    assert any(reduction.over[0].extent.axes for reduction in kernel.reductions)


@pytest.mark.parametrize(("terms", "blocks"), [(64, 0), (20_000, 1)])
def test_only_a_long_sum_is_taken_in_two_levels(terms, blocks):
    assert len(scheduled(lambda x: x.sum(1), (64, terms))[2].blocks) == blocks


def test_a_choice_overrules_the_default():
    case = small(torch.neg, (5000,))
    context = replace(case.context(), choose=lambda name, default, options: 3 if name == "unroll0" else default)
    assert list(schedule_kernel(case.kernels()[0], context)[1].unroll.values()) == [3]


def test_work_groups_share_a_tile_of_each_operand():
    _, kernel, schedule = scheduled(torch.mm, (300, 200), (200, 100), target=ANY_OPENCL_GPU)
    assert sum(isinstance(node, SharedTile) for node in kernel.nodes) == 2 and len(schedule.items) == 2


@pytest.mark.parametrize(("rows", "dtype"), [(1 << 10, INT32), (1 << 16, INT64)])
def test_offsets_are_32_bit_where_they_fit(rows, dtype):
    assert scheduled(torch.neg, (rows, 1 << 16), target=ANY_CUDA_GPU)[2].index_type is dtype


@pytest.mark.parametrize("join", [torch.stack, torch.cat])
def test_a_product_with_packed_fields_has_no_masks_and_a_register_for_each_sum(join):
    def layer(x, packed):
        groups = packed.unflatten(1, (-1, 32))
        return x @ join([groups & 15, groups >> 4], -1).flatten(1).float().T

    _, kernel, schedule = scheduled(layer, (64, 512), torch.zeros(300, 256, dtype=torch.uint8))
    assert (schedule.strategy, schedule.lanes, len(kernel.reductions)) == (Strategy.TILE, 8, 2)
    assert "select" not in format_kernel(kernel)


@pytest.mark.parametrize("rows", [128, 512, 1024, 4096])
def test_a_tile_takes_no_vectors_across_matrices_that_data_picks(rows):
    def body(x, w, choice):
        return torch.einsum("td,tfd->tf", x, w[choice])

    case = small(body, (rows, 256), (8, 256, 256), torch.zeros(rows, dtype=torch.int64))
    (product,) = (kernel for kernel in case.kernels() if kernel.pairwise and kernel.writes[0].value.dtype.is_float)
    _, schedule = schedule_kernel(product, case.context())
    assert all(offset.stride(axis) is not None for offset in product.offsets for axis in schedule.vector)


@pytest.mark.parametrize("rows", [5, 7])
@pytest.mark.parametrize("body", [torch.mm, torch.nn.functional.linear])
def test_a_few_rows_read_large_weights_once(body, rows):
    case = small(body, (rows, 1024), (1024, 1024))
    kernel, schedule = schedule_kernel(case.plan().steps[0], case.context())
    (few,) = (axis for axis in kernel.axes if case.sizes.hint(capacity(axis)) == rows)
    assert all(axis in schedule.vector for axis in schedule.order[schedule.order.index(few) + 1 :])


def test_channels_share_the_places_that_they_gather_from():
    def warp(image, grid):
        return torch.nn.functional.grid_sample(image, grid, align_corners=False)

    case, _, schedule = scheduled(warp, (2, 24, 64, 64), (2, 64, 64, 2))
    assert {case.sizes.hint(axis.extent): count for axis, count in schedule.unroll.items()} == {24: 8}
