"""The block COO functions on the dtypes and ranks that only they take."""

import pytest
import torch

from opwright import sparse


def example(dtype):
    """With its dense form. The values of int64 need more bits than a float has."""
    values = torch.arange(18).view(3, 2, 3)
    values = (values + 2**55 if dtype is torch.int64 else values).to(dtype)
    dense = torch.zeros(4, 6, dtype=dtype)
    dense[2:, :3], dense[:2, 3:], dense[2:, 3:] = values
    return torch.sparse_coo_tensor([[1, 0, 1], [0, 1, 1]], values, (2, 2, 2, 3), check_invariants=True), dense


@pytest.mark.parametrize("dtype", [torch.int64, torch.int8, torch.uint8, torch.bool, torch.complex64], ids=str)
def test_any_dtype_is_made_dense_and_transposed(dtype):
    matrix, dense = example(dtype)
    torch.testing.assert_close(sparse.block_coo_to_dense(matrix), dense, rtol=0, atol=0)
    torch.testing.assert_close(sparse.block_coo_to_dense(sparse.block_coo_transpose(matrix)), dense.T, rtol=0, atol=0)


@pytest.mark.parametrize("product", [sparse.block_coo_spmm, sparse.block_coo_spmm_gs])
def test_integers_are_multiplied_exactly(product):
    matrix, dense = example(torch.int64)
    right, left = torch.randint(-3, 4, (6, 5)), torch.randint(-3, 4, (5, 4))
    assert product(matrix, right, "sparse_dense").tolist() == (dense @ right).tolist()
    assert product(matrix, left, "dense_sparse").tolist() == (left @ dense).tolist()


def test_integers_are_pruned():
    pruned = sparse.magnitude_prune(torch.tensor([[1, -9], [7, 2]]), 1, 0.5)
    assert pruned.dtype is torch.int64 and sparse.block_coo_to_dense(pruned).tolist() == [[0, -9], [7, 0]]


def test_blocks_of_any_rank_are_made_dense():
    vector = torch.sparse_coo_tensor([[2, 0]], [[1, 2], [3, 4]], (3, 2), check_invariants=True)
    assert sparse.block_coo_to_dense(vector).tolist() == [3, 4, 0, 0, 1, 2]
    block, dense = torch.randn(2, 3, 4), torch.zeros(4, 3, 8)
    dense[2:, :, :4] = block
    cube = torch.sparse_coo_tensor([[1], [0], [0]], block[None], (2, 1, 2, 2, 3, 4), check_invariants=True)
    assert sparse.block_coo_to_dense(cube).equal(dense)
    with pytest.raises(IndexError, match="out of range"):
        sparse.block_coo_to_dense(torch.sparse_coo_tensor([[3]], [[1, 2]], (3, 2), check_invariants=False))


def test_a_layer_refuses_integers():
    with pytest.raises(TypeError, match="int64"):
        sparse.StaticSparseLinear(example(torch.int64)[0])
