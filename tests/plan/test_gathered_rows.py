"""Gradients through gathers of computed tensors."""

import re

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_conforms
from small_programs import small

import opwright as ow
from opwright.autodiff.transforms import gradient_definitions
from opwright.ir.definitions import Scatter, definitions_under
from opwright.ir.index import product


def rows_of_a_wide_layer(x, w, rows):
    return F.layer_norm((x @ w)[rows], w.shape[1:])


def rows_of_a_softmax(x, w, rows):
    return (x @ w).softmax(-1)[rows].sin()


def updates(body, *args):
    """How many updates each scatter of the gradients makes."""
    case = small(body, *args)
    found = definitions_under(gradient_definitions(case.program, [True, True, False]))
    return [case.sizes.fix(product(tensor.domain)) for tensor in found if isinstance(tensor, Scatter)]


def test_many_rows_of_a_wide_layer_scatter_into_its_result():
    assert updates(rows_of_a_wide_layer, (50, 16), (16, 96), torch.randint(50, (70,))) == [70 * 96]


def test_a_few_rows_sum_their_gradients_before_they_scatter_them():
    assert updates(rows_of_a_wide_layer, (500, 16), (16, 96), torch.randint(500, (7,))) == [7 * 16]


@pytest.mark.parametrize("body", [rows_of_a_wide_layer, rows_of_a_softmax])
@pytest.mark.parametrize(("count", "taken"), [(50, 70), (500, 7), (40, 1)])
def test_the_gradients_agree_with_pytorch(body, count, taken):
    assert_conforms(body, torch.randn(count, 16), torch.randn(16, 96) / 4, torch.randint(count, (taken,)))


def test_the_gradient_of_gathered_pixels_is_scattered_in_vectors():
    def pixels(image, rows, columns):
        return image.permute(1, 2, 0)[rows, columns] * 2

    places = torch.randint(20, (2, 300))
    report = str(ow.op(pixels).explain(torch.randn(64, 20, 20, requires_grad=True), *places))
    scatter = re.search(r"Scatter:.*(\n {7}.*)+", report)
    assert "lanes" in scatter[0]
