"""Views, joins, copies and constructors."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import assert_all_conform, assert_conforms, batches, table

FORMULAS = table("""
    x[1] ~ x[:, -1] ~ x[..., 1:5:2] ~ x[None, :, None, 1:] ~ x[:, 3:1] ~ x[-9:9] ~ x.narrow(2, 1, 3) ~ x.select(1, 2)
    x.reshape(6, 8) ~ x.reshape(-1, 3, 4) ~ x.transpose(0, 2).reshape(4, -1) ~ x.flatten(1) ~ x.unflatten(2, (-1, 3))
    x.permute(2, 0, 1) ~ x.mT ~ x.movedim(0, -1) ~ x[:1].squeeze() ~ x[:1].squeeze(()) ~ x[:, :1].expand(2, -1, 3, -1)
    x.chunk(4, 2) ~ x.split([1, 3], 1) ~ x.unbind() ~ x.tensor_split(4, 2) ~ x.hsplit(2) ~ x.unfold(2, 3, 2)
    x.diagonal(1, 1, 2) ~ torch.linalg.diagonal(x) ~ torch.atleast_3d(x[0], y[0, 0]) ~ torch.atleast_2d(x[0, 0])
    torch.cat([x, y[:1], x]) ~ torch.cat([x, y[..., :0], y], -1) ~ torch.stack([x, y], 2) ~ torch.dstack([x[0], y[0]])
    torch.vstack([x[0], y[0, 0]]) ~ torch.hstack([x, y]) ~ torch.column_stack([x[0], y[0, :, 0]]) ~ x.diff(2)
    x.flip(0, 2) ~ x.roll((1, -2), (1, 2)) ~ x.roll(5) ~ x.rot90(3, (1, 2)) ~ x.repeat(2, 1, 2) ~ x.tile(2)
    x.repeat_interleave(3, 1) ~ F.pixel_shuffle(x.transpose(0, 1), 2) ~ F.pixel_unshuffle(x, 2)
    F.pad(x, (1, 2, -1, 1), value=0.5) ~ F.pad(x, (2, 1, 1, 0), "reflect") ~ F.pad(x, (3, -1), "replicate")
    F.pad(x, (1, 2, 2, 0), "circular") ~ x.tril() ~ x.triu(1) ~ x.diag_embed(-1, 0, 2) ~ x[0, 0].diag(1) ~ x[0].diag()
    x[0].trace() ~ torch.block_diag(x[0], y[0, 0]) ~ x[0].kron(x[1, :2]) ~ x.slice_scatter(y[:, :2], 1, 0, 4, 2)
    torch.meshgrid(x[0, 0], y[0, :, 0], indexing="xy") ~ x.detach() * y ~ x.clone().contiguous()
    F.channel_shuffle(x, 2)
""")
CONSTRUCTORS = table("""
    torch.zeros(2, 3) ~ torch.ones(x.shape, dtype=torch.int32) ~ torch.full((2,), 7) ~ torch.full_like(x, 0.5)
    x.new_zeros(x.shape[0], 2) ~ x.new_full((3,), 2) ~ x.new_tensor([[1, 2], [3, 4]]) ~ torch.tensor([0.5, 2])
    torch.arange(x.shape[1]) ~ torch.arange(9, 0, -2) ~ torch.arange(0, 1, 0.3) ~ torch.arange(0.0, x.shape[1])
    torch.linspace(-1, 1, x.shape[1]) ~ torch.linspace(x.min(), x.max(), 4) ~ torch.logspace(0, 2, 3) ~ torch.eye(2, 3)
""")


@pytest.mark.parametrize("formulas", batches(FORMULAS, 8), ids=lambda formulas: formulas[0])
def test_views_joins_and_copies(formulas):
    assert_all_conform(formulas, torch.randn(2, 4, 6), torch.randn(6, 4, 4).permute(2, 1, 0)[::2])


def test_constructors():
    assert_all_conform(CONSTRUCTORS, torch.randn(2, 5), order=0, parameters="x")


def test_views_of_an_empty_tensor():
    formulas = table("x.reshape(2, 0) ~ x.T ~ x.chunk(2) ~ x.unflatten(1, (2, -1)) ~ torch.cat([x, x], 1) ~ x.roll(1)")
    assert_all_conform([*formulas, "F.pad(x, (0, 0, 1, 1))"], torch.randn(0, 4), parameters="x")


def _step(x, kind, a, b):
    dim = a % x.ndim
    return [
        lambda: x.transpose(dim, b % x.ndim),
        lambda: x[(slice(None),) * dim + (slice(-3 if b % 2 else None, None, 1 + b % 3),)],
        lambda: x.flatten(dim),
        lambda: x.reshape(-1, x.shape[dim]),
        lambda: x.flip(dim),
        lambda: x.roll(b, dim),
        lambda: torch.cat([x, x.narrow(dim, 0, 1) * 2], dim),
        lambda: torch.stack([x, -x], dim),
        lambda: torch.nn.functional.pad(x, (a % 3, b % 2)),
    ][kind]()


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.integers(1, 5), min_size=1, max_size=3),
    st.lists(st.tuples(st.integers(0, 8), st.integers(0, 5), st.integers(0, 5)), min_size=2, max_size=4),
)
def test_any_chain_of_views(shape, steps):
    def chain(x):
        for step in steps:
            x = _step(x, *step)
        return x

    assert_conforms(chain, torch.randn(shape))
