"""`view(dtype)`, between types of any widths."""

import itertools

import pytest
import torch

import opwright as ow

DTYPES = (torch.uint8, torch.int16, torch.bfloat16, torch.float32, torch.int64, torch.float64)


@pytest.mark.parametrize("source", DTYPES, ids=str)
def test_the_bytes_are_pytorchs(source):
    x = torch.randint(256, (3, 48), dtype=torch.uint8).view(source)
    views = ow.op(lambda x: [x.view(target) for target in DTYPES])(x)
    for view, target in itertools.zip_longest(views, DTYPES):
        assert view.dtype is target and torch.equal(view.view(torch.uint8), x.view(torch.uint8))


def test_booleans_are_bytes_of_zero_and_one():
    flags = torch.tensor([True, False, True, True])
    assert ow.op(lambda x: x.view(torch.int32))(flags).tolist() == [0x01010001]


def test_a_row_that_does_not_divide_is_refused():
    with pytest.raises(RuntimeError, match="cannot be viewed as"):
        ow.op(lambda x: x.view(torch.float64))(torch.ones(3))
