"""Sorting and ranking on the device, against the CPU."""

import pytest
import torch

import opwright as ow

SLOW = pytest.mark.slow


def awkward(*shape):
    """With many ties, zeros of both signs, infinities and NaNs."""
    choices = torch.cat([torch.tensor([0.0, -0.0, torch.inf, -torch.inf, torch.nan]), torch.randn(40)])
    return choices[torch.randint(len(choices), shape)]


def assert_same(got, expected):
    torch.testing.assert_close(tuple(got), tuple(expected), rtol=0, atol=0, equal_nan=True, check_device=False)


@pytest.mark.parametrize("length", [33, 64, 100, 257, *(pytest.param(n, marks=SLOW) for n in (1, 2, 5, 32, 70001))])
@pytest.mark.parametrize("descending", [False, True])
def test_sort_is_stable(length, descending):
    x = awkward(6, length)
    assert_same(x.to("ocl").sort(stable=True, descending=descending), x.sort(stable=True, descending=descending))


def test_a_new_length_compiles_at_most_a_tiles_remainder():
    for length in (300, 600):
        awkward(6, length).to("ocl").sort()
    before = ow.cache_info()
    awkward(6, 450).to("ocl").sort()
    after = ow.cache_info()
    assert after.compiles + after.disk_hits <= before.compiles + before.disk_hits + 1


@pytest.mark.parametrize(("k", "length"), [(1, 257), (7, 257), (32, 257), (33, 257), (150, 257), (5, 1500)])
def test_topk_is_the_start_of_a_sort(k, length):
    x = awkward(6, length)
    assert_same(x.to("ocl").topk(k), [result[:, :k] for result in x.sort(stable=True, descending=True)])


@SLOW
@pytest.mark.parametrize("largest", [False, True])
def test_topk_of_long_rows(largest):
    x = torch.stack([torch.randn(50257), torch.arange(50257.0), torch.full([50257], torch.nan), awkward(50257)])
    expected = [result[:, :50] for result in x.sort(stable=True, descending=largest)]
    assert_same(x.to("ocl").topk(50, largest=largest), expected)


@SLOW
@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.bfloat16, torch.float64], ids=str)
def test_every_dtype_along_any_dimension(dtype):
    x = (torch.randn(3, 40, 2) * (2**62 if dtype is torch.int64 else 50)).clamp(-(2**62), 2**62).long().to(dtype)
    assert_same(x.to("ocl").sort(stable=True, dim=1), x.sort(stable=True, dim=1))


@SLOW
@pytest.mark.parametrize("name", ["median", "nanmedian", "mode", "kthvalue"])
def test_a_rank_gives_pytorchs_value_and_a_place_that_holds_it(name):
    x = awkward(6, 12).nan_to_num() if name == "mode" else awkward(6, 12)
    arguments = (5, 1) if name == "kthvalue" else (1,)
    values, places = getattr(x.to("ocl"), name)(*arguments)
    expected = getattr(x, name)(*arguments).values
    assert_same([values, x[torch.arange(6), places.cpu()]], [expected, expected])


def test_empty_tensors_and_bad_arguments():
    assert torch.empty(0, 3, device="ocl").sort().indices.shape == (0, 3)
    assert torch.empty(2, 3, device="ocl").topk(0).values.shape == (2, 0)
    with pytest.raises(RuntimeError, match="out of range"):
        torch.empty(3, device="ocl").topk(4)
    with pytest.raises(IndexError, match="non-zero size"):
        torch.empty(2, 0, device="ocl").median(1)
    with pytest.raises(IndexError, match="out of range"):
        torch.empty(3, device="ocl").sort(2)
