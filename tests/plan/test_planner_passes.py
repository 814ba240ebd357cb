"""Each of the planner's decisions, on the smallest program that shows it."""

import pytest
import torch
from small_programs import small

from opwright.ir.kernel.nodes import is_nested
from opwright.ir.kernel.printer import format_kernel
from opwright.ir.kernel.steps import Gemm
from opwright.ir.kernel.verifier import verify_kernel
from opwright.ir.reductions import MAX, SUM
from opwright.plan.layout import Stride, stride_class
from opwright.plan.library_calls import as_gemm
from opwright.plan.residuals import choose_residuals
from opwright.target import ANY_CUDA_GPU


def test_pointwise_steps_are_inlined_into_one_write():
    (kernel,) = small(lambda x, y: (x * y).exp() + 1, (30, 40), (40,)).kernels()
    assert format_kernel(kernel).splitlines() == [
        "axes a0 < n0_0, a1 < n0_1",
        "for a0, a1: buffer2[a0*n0_1 + a1] = (exp((buffer0[a0*n0_1 + a1] * buffer1[a1])) + 1.0)",
    ]


def test_the_reductions_of_a_row_share_a_kernel_and_need_no_buffer():
    case = small(lambda x: x.softmax(-1), (300, 400))
    (kernel,) = case.kernels()
    assert [reduction.reducer for reduction in kernel.reductions] == [MAX, SUM] and not case.temporaries()


def test_a_reduction_over_pairs_is_nested_in_its_consumer():
    case = small(lambda a, b: (a[:, None] - b).abs().sum(-1).amin(1), (3000, 8), (2000, 8))
    (kernel,) = case.kernels()
    assert list(map(is_nested, kernel.reductions)) == [True, False] and not case.temporaries()


def test_a_reduction_of_a_few_terms_is_written_out():
    (kernel,) = small(lambda x: x.sum(-1), (1000, 3)).kernels()
    assert not kernel.reductions


@pytest.mark.parametrize(
    ("shape", "dim", "is_split"), [((500_000,), 0, True), ((900, 300), 0, True), ((900, 300), 1, False)]
)
def test_totals_and_column_sums_are_split(shape, dim, is_split):
    kernels = small(lambda x: x.sum(dim), shape).plan().steps
    assert [bool(kernel.summed) for kernel in kernels] == ([True, False] if is_split else [False])


def test_a_result_that_only_a_gradient_reads_is_not_computed():
    (kernel,) = small(lambda x, y: torch.where(torch.tensor(True), x, y.sum(0)), (50,), (9, 50)).kernels()
    assert [buffer.slot for buffer in kernel.sources] == [0]


@pytest.mark.parametrize(("body", "kernels"), [(lambda x: x * 2, 1), (lambda x: x + x.flip(0), 2)])
def test_an_input_is_written_over_directly_only_where_it_is_read_in_step(body, kernels):
    planned = small(body, (100,), into=(0,)).plan()
    assert len(planned.steps) == kernels and len(planned.temporaries) == kernels - 1
    assert planned.steps[-1].writes[0].buffer.slot == planned.outputs[0].slot == 0


def test_a_product_for_a_blas_keeps_its_neighbours_out():
    case = small(lambda x, w: (x @ w.T).relu(), (512, 300), (400, 300), target=ANY_CUDA_GPU)
    product, activation = case.kernels()
    gemm = as_gemm(product, case.sizes)
    assert isinstance(gemm, Gemm) and as_gemm(activation, case.sizes) is None
    assert [case.sizes.hint(stride) for stride in gemm.operands[1].strides[1:]] == [1, 300]


def test_backward_is_saved_the_reductions_and_nothing_pointwise():
    case = small(lambda x: (x - x.mean(-1, keepdim=True)).tanh(), (30, 40))
    (saved,) = choose_residuals(case.program, (True,), case.sizes).saved
    assert saved.is_reduction and case.sizes.hint(saved.numel) == 30


def test_strides_fall_into_classes():
    assert stride_class((5, 6, 7), (100, 14, 2)) == ((2, 2), (1, Stride.DENSE), (0, Stride.ANY))
    assert stride_class((5, 1, 7), (0, 9, 1)) == ((2, 1),)


def test_the_verifier_finds_an_unbound_axis_and_a_wrong_type():
    (kernel,) = small(lambda x: x + 1, (30,)).kernels()
    verify_kernel(kernel)
    (write,) = kernel.writes
    for broken, breach in (
        (write.changed(loops=()), "unbound"),
        (write.changed(value=write.value > 0), "another type"),
    ):
        with pytest.raises(Exception, match=breach):
            verify_kernel(type(kernel)((broken,)))
