"""Random sparse matrices, and dense float64 references built without the library."""

import torch

TOLERANCE = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def coo(indices, values, grid):
    return torch.sparse_coo_tensor(indices, values, (*grid, *values.shape[1:]), check_invariants=False)


def random_sparse(grid=(3, 4), block=(2, 3), count=5, dtype=torch.float64):
    """Distinct blocks, in no order."""
    keys = torch.randperm(grid[0] * grid[1])[:count]
    return coo(torch.stack([keys // grid[1], keys % grid[1]]), torch.randn(count, *block).to(dtype), grid)


def assembled(indices, values, shape):
    (_, height, width), dense = values.shape, torch.zeros(shape, dtype=torch.float64)
    for (row, column), block in zip(indices.T.tolist(), values.double(), strict=True):
        dense[row * height : (row + 1) * height, column * width : (column + 1) * width] += block
    return dense + 0 * values.double().sum()  # so that a matrix of no blocks has a gradient too


def dense_of(sparse):
    rows, columns, height, width = sparse.shape
    return assembled(sparse._indices(), sparse._values(), (rows * height, columns * width))


def weight_of(layer):
    return assembled(layer.indices, layer.values, (layer.out_features, layer.in_features))


def assert_close(actual, expected):
    tolerance = TOLERANCE[actual.dtype]
    scale = max(1, float(expected.detach().abs().max())) if expected.numel() else 1
    torch.testing.assert_close(actual.double(), expected.double(), rtol=0, atol=tolerance * scale)


def assert_same_with_gradients(actual, expected, inputs):
    assert_close(actual, expected)
    gradient = torch.randn_like(actual)
    wanted = torch.autograd.grad(expected, inputs, gradient.to(expected.dtype))
    for got, want in zip(torch.autograd.grad(actual, inputs, gradient), wanted, strict=True):
        assert_close(got, want)
