"""Block COO functions and StaticSparseMatrix, against dense products in float64."""

import copy
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sparse.matrices import TOLERANCE, assembled, assert_close, assert_same_with_gradients, coo, dense_of, random_sparse

import opwright as ow
from opwright.sparse import (
    StaticSparseMatrix,
    block_coo_spmm,
    block_coo_spmm_gs,
    block_coo_to_dense,
    block_coo_transpose,
)

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")


def test_the_input_gradient_is_the_column_sums():
    sparse = coo(torch.tensor([[0, 1], [0, 1]]), torch.arange(1.0, 9).view(2, 2, 2), (2, 2))
    x = torch.ones(4, 1, requires_grad=True)
    (StaticSparseMatrix(sparse) @ x).sum().backward()
    assert x.grad.flatten().tolist() == [4, 6, 12, 14]


@settings(max_examples=12, deadline=None, derandomize=True, database=None)
@given(
    grid=st.tuples(st.integers(1, 5), st.integers(1, 5)),
    block=st.sampled_from([(1, 1), (2, 2), (3, 2), (1, 4), (16, 16)]),
    count=st.integers(0, 12),
    batch=st.sampled_from([1, 3, 17]),
    dtype=st.sampled_from(list(TOLERANCE)),
    mode=st.sampled_from(["sparse_dense", "dense_sparse"]),
    step=st.integers(1, 2),
)
def test_unsorted_and_repeated_blocks_give_the_dense_product(grid, block, count, batch, dtype, mode, step):
    torch.manual_seed(count)
    indices = torch.stack([torch.randint(size, (count,)) for size in grid])
    values = torch.randn(count, *block).to(dtype).requires_grad_()
    rows, columns = grid[0] * block[0], grid[1] * block[1]
    height, width = (columns, batch) if mode == "sparse_dense" else (batch, rows)
    x = torch.randn(height, width * step).to(dtype)[:, ::step].requires_grad_()
    for product in block_coo_spmm, block_coo_spmm_gs:
        dense = assembled(indices, values, (rows, columns))
        expected = dense @ x.double() if mode == "sparse_dense" else x.double() @ dense
        actual = product(coo(indices, values, grid), x, mode)
        assert actual.dtype is dtype
        assert_same_with_gradients(actual, expected, [values, x])


@pytest.mark.parametrize("shape", [(12,), (2, 12, 5), (2, 3, 12, 1), (12, 0), (0, 12, 2)])
def test_the_right_operand_has_any_rank(shape):
    matrix, x = StaticSparseMatrix(random_sparse()), torch.randn(shape, dtype=torch.float64, requires_grad=True)
    values = matrix.values.requires_grad_()
    assert_same_with_gradients(matrix @ x, assembled(matrix.indices, values, (6, 12)) @ x, [values, x])


@pytest.mark.parametrize("shape", [(6,), (2, 5, 6), (0, 6), (2, 0, 6)])
def test_the_left_operand_has_any_rank(shape):
    matrix, x = StaticSparseMatrix(random_sparse()), torch.randn(shape, dtype=torch.float64, requires_grad=True)
    values = matrix.values.requires_grad_()
    assert_same_with_gradients(x @ matrix, x @ assembled(matrix.indices, values, (6, 12)), [values, x])


@pytest.mark.parametrize("layout", ["coo", "csr", "csc", "bsr", "bsc"])
def test_pytorch_layouts_are_accepted(layout):
    dense, x = dense_of(random_sparse()), torch.randn(12, 5, dtype=torch.float64)
    sparse = dense.to_sparse(layout=getattr(torch, f"sparse_{layout}"), blocksize=(2, 3) if "b" in layout else None)
    result = StaticSparseMatrix(sparse.requires_grad_()) @ x
    assert_close(result, dense @ x)
    (gradient,) = torch.autograd.grad(result.sum(), sparse)
    assert_close(gradient.to_dense(), x.sum(1) * (dense != 0))


def test_conversions_and_transposes_keep_the_matrix():
    sparse = random_sparse()
    dense, matrix = dense_of(sparse), StaticSparseMatrix(sparse)
    assert torch.equal(block_coo_to_dense(sparse), dense) and torch.equal(matrix.to_dense(), dense)
    for transpose in block_coo_transpose(sparse), matrix.T.matrix:
        assert transpose.is_coalesced() and transpose.shape == (4, 3, 3, 2)
        assert torch.equal(dense_of(transpose), dense.T)
    x = torch.randn(6, 5, dtype=torch.float64)
    assert_close(matrix.T @ x, dense.T @ x)


def test_a_matrix_converts_copies_and_pickles():
    matrix, x = StaticSparseMatrix(random_sparse()), torch.randn(12, 5)
    single = matrix.to(torch.float32)
    assert (matrix.dtype, single.dtype, single.indices.dtype) == (torch.float64, torch.float32, torch.int64)
    for other in single, copy.deepcopy(single), pickle.loads(pickle.dumps(single)):
        assert_close(other @ x, matrix.to_dense() @ x.double())


def test_the_dense_operand_picks_the_device():
    sparse, x = random_sparse(), torch.empty(12, 6, dtype=torch.float64, device="meta")
    assert block_coo_spmm(sparse, x, "sparse_dense").is_meta and (x @ StaticSparseMatrix(sparse)).is_meta
    assert StaticSparseMatrix(sparse).to("meta").indices.is_meta


def test_absent_blocks_do_not_spread_nan():
    matrix = StaticSparseMatrix(coo(torch.tensor([[0], [1]]), torch.ones(1, 1, 1), (2, 2)))
    assert (matrix @ torch.tensor([torch.nan, 2])).tolist() == [2, 0]


@pytest.mark.cpu_only
def test_many_patterns_share_their_kernels():
    def step(count):
        matrix = StaticSparseMatrix(random_sparse((8, 8), (4, 4), count, torch.float32))
        matrix.values.requires_grad_()
        (matrix @ torch.randn(32, 16, requires_grad=True)).sum().backward()
        return ow.cache_info().compiles

    assert len({step(count) for count in (20, 20, 21, 25, 30)}) == 1


@pytest.mark.parametrize("index", [(3, 0), (0, 4), (-1, 0)])
def test_an_index_out_of_range_is_named(index):
    sparse = coo(torch.tensor([(1, 0), index]).T, torch.ones(2, 2, 2), (3, 4))
    with pytest.raises(IndexError, match=rf"\({index[0]}, {index[1]}\).*3 x 4"):
        StaticSparseMatrix(sparse)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda s: StaticSparseMatrix(s) @ torch.ones(11, 2), RuntimeError, r"be 12.*\(11, 2\)"),
        (lambda s: torch.ones(2, 7) @ StaticSparseMatrix(s), RuntimeError, r"be 6.*\(2, 7\)"),
        (lambda s: StaticSparseMatrix(s) @ torch.ones(()), RuntimeError, r"be 12.*\(\)"),
        (lambda s: StaticSparseMatrix(s) @ torch.ones(12), RuntimeError, "float64.*float32"),
        (lambda s: StaticSparseMatrix(s) @ StaticSparseMatrix(s), TypeError, "unsupported operand"),
        (lambda s: StaticSparseMatrix(s) @ torch.eye(12).to_sparse(), TypeError, "must be dense"),
        (lambda s: block_coo_spmm_gs(s, torch.ones(11, 2), "sparse_dense"), RuntimeError, r"\(6, 12\) and \(11, 2\)"),
        (lambda s: block_coo_spmm(s, torch.ones(12, 2), "left"), ValueError, "'left'"),
        (lambda s: StaticSparseMatrix(torch.ones(2, 2)), TypeError, "magnitude_prune"),
        (lambda s: StaticSparseMatrix(s.long()), TypeError, "int64"),
        (lambda s: StaticSparseMatrix(torch.ones(2, 2, 2).to_sparse()), ValueError, "3 sparse"),
        (lambda s: StaticSparseMatrix(torch.sparse_csr_tensor([0, 2], [0], [1.0], (1, 2))), ValueError, "offsets"),
    ],
)
def test_bad_arguments_are_explained(call, error, message):
    with pytest.raises(error, match=message):
        call(random_sparse())
