"""Interpolation and grid sampling."""

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_all_conform, table

import opwright as ow


@pytest.mark.parametrize("rank", [1, 2])
@pytest.mark.parametrize(("side", "factor"), [(5, 1.1), (5, 2.1), (3, 41.0), (7, 1.7), (70, 2.01), (20, 0.3)])
def test_nearest_picks_pytorchs_pixels(rank, side, factor):
    x = torch.randn(1, 2, *[side] * rank)
    op = ow.op(lambda x: F.interpolate(x, scale_factor=factor))
    assert torch.equal(op(x), op.reference(x))


def test_filters_and_their_gradients():
    formulas = table("""
        F.interpolate(x, (9, 4), mode="bicubic", align_corners=True) ~ F.interpolate(x, None, 1.5, "bicubic")
        F.interpolate(x, (2, 11), mode="bilinear", antialias=True)
        F.grid_sample(x, y, "bicubic", "border", True) ~ F.grid_sample(x, y, "nearest", "zeros", False)
    """)
    assert_all_conform(formulas, torch.randn(2, 2, 7, 6).double(), torch.randn(2, 3, 4, 2).double())


def test_a_grid_of_wild_values_reads_nothing_outside_the_image():
    grid = torch.tensor([[[[1e30, 0.0], [0.0, -torch.inf], [torch.nan, 0.0], [0.0, 0.0]]]])
    result = ow.op(lambda x, grid: F.grid_sample(x, grid, align_corners=False))(torch.ones(1, 1, 2, 2), grid)
    assert result.flatten().tolist() == [0, 0, 0, 1]


@pytest.mark.parametrize("channels", [3, 19])
def test_a_large_image_is_warped_several_channels_at_a_time(channels):
    def warp(image, grid):
        return F.grid_sample(image, grid, align_corners=False)

    image, grid = torch.randn(2, channels, 20, 21), torch.rand(2, 75, 77, 2) * 2.2 - 1.1
    torch.testing.assert_close(ow.op(warp)(image, grid), warp(image.double(), grid.double()).float(), rtol=0, atol=1e-4)
