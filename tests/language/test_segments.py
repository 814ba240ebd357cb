"""Grouped products, segment reductions and bin counts."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_all_conform, assert_conforms, formula

import opwright as ow

REDUCTIONS = "sum", "mean", "max", "min", "prod"
GROUPED = ow.op(lambda a, b, offs: F.grouped_mm(a, b, offs=offs))


def int32(values):
    return torch.tensor(values, dtype=torch.int32)


def operands(form, groups, length):
    shapes = {
        "rows": [(length, 8), (groups, 8, 24)],
        "columns": [(groups, 16, 8), (8, length)],
        "reduction": [(16, length), (length, 8)],
    }
    return [torch.randn(shape) for shape in shapes[form]]


def group_by_group(a, b, offs):
    """Unlike PyTorch's, it takes float64 and any strides, and defines what is past the last offset."""
    cuts = [slice(*pair) for pair in itertools.pairwise([0, *offs.tolist()])]
    if a.ndim == 3:
        return group_by_group(b.mT, a.mT, offs).mT
    if b.ndim == 2:
        return torch.stack([a[:, cut] @ b[cut] for cut in cuts])
    rows = torch.cat([a[cut] @ matrix for cut, matrix in zip(cuts, b, strict=True)])
    return F.pad(rows, [0, 0, 0, len(a) - len(rows)])


def two_derivatives(function, a, b, offs):
    inputs = [x.detach().requires_grad_() for x in (a, b)]
    result = function(*inputs, offs)
    first = torch.autograd.grad(result.sin().sum(), inputs, create_graph=True)
    return result, first, torch.autograd.grad(sum(gradient.sin().sum() for gradient in first), inputs)


@pytest.mark.parametrize("form", ["rows", "columns", "reduction"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_grouped_mm_is_pytorchs(form, dtype):
    a, b = (x.to(dtype) for x in operands(form, 4, 24))
    offs = int32([8, 8, 16, 24])
    torch.testing.assert_close(GROUPED(a, b, offs), torch._grouped_mm(a, b, offs))


def test_grouped_mm_of_two_batches_needs_no_offsets():
    a, b = torch.randn(3, 4, 8), torch.randn(3, 8, 12)
    torch.testing.assert_close(GROUPED(a, b, None), torch._grouped_mm(a, b))


@pytest.mark.parametrize("form", ["rows", "columns", "reduction"])
def test_grouped_mm_has_two_derivatives_and_ignores_nans_past_the_last_offset(form):
    a, b = (x.double() for x in operands(form, 5, 13))
    for padded in {"rows": [a], "columns": [b.mT], "reduction": [a.mT, b]}[form]:
        padded[11:] = math.nan
    arguments = a, b, int32([0, 3, 3, 4, 11])
    torch.testing.assert_close(two_derivatives(GROUPED, *arguments), two_derivatives(group_by_group, *arguments))


@pytest.mark.parametrize("form", ["rows", "reduction"])
@pytest.mark.parametrize(("ends", "length"), [([0, 0], 0), ([1], 1), ([0, 2, 3], 3), ([100, 100, 690], 700)])
def test_grouped_mm_at_other_sizes(form, ends, length):
    a, b = (x.double() for x in operands(form, len(ends), length))
    torch.testing.assert_close(GROUPED(a, b, int32(ends)), group_by_group(a, b, int32(ends)))


@pytest.mark.parametrize("ends", [[8, 4, 16, 24], [8, 8, 16, 25], [-1, 8, 16, 24]])
def test_bad_group_offsets_are_reported(ends):
    with pytest.raises(IndexError):
        GROUPED(*operands("rows", 4, 24), int32(ends))


@pytest.mark.parametrize("offs", [None, torch.tensor([8, 24]), int32([8, 16, 24]), int32([[8, 24]])])
def test_grouped_mm_refuses_what_pytorch_refuses(offs):
    for function in (torch._grouped_mm, GROUPED):
        with pytest.raises(RuntimeError, match=r"grouped_mm|[oO]ffs|batch"):
            function(*operands("rows", 2, 24), offs)


@pytest.mark.parametrize(
    ("shape", "options", "segments"),
    [
        ((11, 3), "lengths=y", [2, 0, 5, 1, 3, 0]),
        ((11,), "offsets=y.int(), initial=0.5", [1, 1, 4, 9]),
        ((2, 7, 3), "lengths=y, axis=-2, unsafe=True, initial=-1", [[3, 0, 4], [1, 2, 2]]),
        ((0, 3), "lengths=y", [0, 0]),
        ((1,), "lengths=y", [1]),
    ],
)
def test_segment_reduce_and_its_gradient(shape, options, segments):
    formulas = [f"torch.segment_reduce(x, {name!r}, {options})" for name in REDUCTIONS]
    assert_all_conform(formulas, torch.randn(shape).double(), torch.tensor(segments))


def test_many_random_segments():
    lengths = torch.randint(4, (3000,), generator=torch.Generator().manual_seed(0))
    formulas = [f"torch.segment_reduce(x, {name!r}, lengths=y)" for name in ("mean", "max")]
    assert_all_conform(formulas, torch.randn(int(lengths.sum()), 2), lengths)


def test_special_values_stay_in_their_segments():
    x = torch.tensor([math.nan, 0, 2, 3, math.inf, 1, math.nan, 4, math.nan])
    formulas = [f"torch.segment_reduce(x.detach(), {name!r}, offsets=y)" for name in REDUCTIONS]
    assert_all_conform(formulas, x, torch.tensor([1, 4, 6, 8]))
    assert_all_conform([text.replace(".detach()", "") for text in formulas], x, torch.tensor([1, 3, 4]))


def test_tied_maxima_share_the_gradient_but_not_with_initial():
    x = torch.tensor([2.0, 2, 1, 0], requires_grad=True)
    result = ow.op(lambda x, y: torch.segment_reduce(x, "max", lengths=y, initial=1))(x, torch.tensor([2, 1, 1]))
    result.backward(-torch.ones(3))
    assert (result.tolist(), x.grad.tolist()) == ([2, 1, 1], [-0.5, -0.5, -1, 0])


@pytest.mark.parametrize(
    ("keyword", "segments"),
    [("lengths", [2, 2, 2]), ("lengths", [4, 4, 4]), ("lengths", [5, -1, 3]), ("offsets", [0, 3, 8])],
)
def test_segments_that_do_not_fit_are_reported(keyword, segments):
    with pytest.raises(IndexError):
        ow.op(formula(f"torch.segment_reduce(x, 'sum', {keyword}=y)"))(torch.randn(7), torch.tensor(segments))


@pytest.mark.parametrize("length", [0, 3, 500])
def test_bincount_is_pytorchs(length):
    formulas = ["x.bincount(minlength=9)", "torch.bincount(x.byte(), y.detach(), 7)", "x.int().bincount(x, 7)"]
    formulas += ["x.bincount(weights=y.detach().half(), minlength=y.shape[0] + 7)"]
    assert_all_conform(formulas, torch.randint(7, (length,)), torch.randn(length))


def test_bincount_has_a_gradient_for_its_weights():
    x, weights, cotangent = torch.randint(5, (20,)), torch.randn(20, requires_grad=True), torch.randn(5)
    ow.op(lambda x, weights: x.bincount(weights, 5))(x, weights).backward(cotangent)
    assert torch.equal(weights.grad, cotangent[x])


@pytest.mark.parametrize("value", [-1, 5])
def test_a_value_without_a_bin_is_reported(value):
    with pytest.raises(IndexError):
        ow.op(lambda x: x.bincount(minlength=5))(torch.tensor([0, 1, 2, 3, 4, value]))


def test_bincount_asks_for_a_minlength():
    with pytest.raises(ow.TraceError, match="minlength"):
        ow.op(lambda x: x.bincount())(torch.arange(3))


def test_offsets_from_counts():
    def mean_by_label(x, labels):
        return torch.segment_reduce(x, "mean", lengths=labels.bincount(minlength=4), initial=0)

    assert_conforms(mean_by_label, torch.randn(9, 5), torch.tensor([0, 0, 1, 1, 1, 3, 3, 3, 3]))
