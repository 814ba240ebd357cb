import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from library.comparison import assert_matches, launches, quick, saved_elements

import opwright as ow

OTHER_DTYPES = pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16], ids=str)


def cdist(a, b, p=2.0):
    return torch.cdist(a, b, p, compute_mode="donot_use_mm_for_euclid_dist")


def chamfer(a, b):
    return cdist(a, b).amin(-1).square().mean(-1) + cdist(b, a).amin(-1).square().mean(-1)


def gaussian(x, y, sigma):
    return torch.exp(-(cdist(x, y) ** 2) / (2 * sigma**2))


def points(dtype=torch.float32):
    return torch.randn(19, 3).to(dtype), torch.randn(37, 3).to(dtype)


def compare_distances(a, b, p):
    assert_matches(lambda a, b: ow.distance_matrix(a, b, p), lambda a, b: cdist(a, b, p), a, b)


@pytest.mark.parametrize("p", [1, 2, 1.0, 2.0, 3, 1.5, 0.5, math.inf], ids=repr)
def test_distances_match_cdist(p):
    compare_distances(*points(), p)


@OTHER_DTYPES
def test_distances_keep_the_dtype(dtype):
    compare_distances(*points(dtype), 2)


def test_the_leading_dimensions_of_distances_broadcast():
    compare_distances(torch.randn(2, 1, 5, 9), torch.randn(3, 7, 9), 1)


@quick
@given(st.integers(1, 70), st.integers(1, 70), st.integers(1, 20))
def test_distances_at_any_size(m, n, k):
    a, b = torch.randn(m, k), torch.randn(n, k)
    torch.testing.assert_close(ow.distance_matrix(a, b, 1), cdist(a.double(), b.double(), 1).float())


@pytest.mark.parametrize("p", [2, math.inf])
@pytest.mark.parametrize(("m", "n", "k"), [(0, 4, 3), (4, 0, 3), (4, 5, 0)])
def test_distances_of_empty_sets(m, n, k, p):
    a, b = torch.randn(m, k, requires_grad=True), torch.randn(n, k, requires_grad=True)
    distances = ow.distance_matrix(a, b, p)
    distances.sum().backward()
    assert torch.equal(distances, torch.zeros(m, n)) and not a.grad.any() and not b.grad.any()


def test_a_real_distance_between_large_points_does_not_cancel():
    assert ow.distance_matrix(torch.full((26, 1), 512695.0), torch.tensor([[512804.0]]), 2).tolist() == [[109]] * 26


@pytest.mark.parametrize("p", [1, 2, 1.5, 0.5, math.inf])
def test_a_point_is_exactly_zero_from_itself_with_a_finite_gradient(p):
    x = torch.sin(torch.arange(60) / 7).reshape(30, 2).requires_grad_()
    distances = ow.distance_matrix(x, x, p)
    distances.sum().backward()
    assert not distances.diagonal().any() and x.grad.isfinite().all()


@pytest.mark.parametrize("rows", [2, 26])
def test_float16_does_not_overflow_inside_a_distance(rows):
    a, origin = torch.tensor([[300.0, 400.0]] * rows).half(), torch.zeros(1, 2).half()
    assert ow.distance_matrix(a, origin, 2).flatten().tolist() == [500] * rows
    assert ow.nearest_neighbour(a, origin)[0].tolist() == [500] * rows


@pytest.mark.parametrize("p", [0, -1, -0.5, -math.inf, math.nan])
def test_p_must_be_positive_even_after_a_valid_call(p):
    a, b = points()
    ow.distance_matrix(tensor1=a, tensor2=b, p=1.5)
    with pytest.raises(ValueError, match=f"p={p} "):
        ow.distance_matrix(tensor1=a, tensor2=b, p=p)


@pytest.mark.parametrize("shape", [(3,), (4, 2), (4, 1)])
@pytest.mark.parametrize("f", [lambda a, b: ow.distance_matrix(a, b, 2), ow.nearest_neighbour, ow.chamfer_distance])
def test_points_need_the_same_number_of_coordinates(f, shape):
    with pytest.raises(ValueError, match=r"\(\.\.\., M, K\).*\[5, 3\]"):
        f(torch.randn(5, 3), torch.randn(shape))


@pytest.mark.parametrize("batch", [(), (2,)])
def test_nearest_neighbours_match_a_search_of_cdist(batch):
    a, b = torch.randn(*batch, 19, 3), torch.randn(37, 3)
    assert torch.equal(ow.nearest_neighbour(a, b)[1], cdist(a.double(), b.double()).argmin(-1))
    assert_matches(lambda a, b: ow.nearest_neighbour(a, b)[0], lambda a, b: cdist(a, b).amin(-1), a, b)


@pytest.mark.parametrize("f", [ow.nearest_neighbour, ow.nearest_neighbour.reference], ids=["op", "reference"])
def test_a_coincident_neighbour_is_the_first_and_has_no_gradient(f):
    a = torch.randn(19, 3, requires_grad=True)
    distances, indices = f(a, a.detach().repeat(2, 1))
    distances.sum().backward()
    assert indices.tolist() == list(range(19)) and not distances.any() and not a.grad.any()


def test_an_empty_set_has_no_neighbours_and_is_nobodys():
    assert [t.shape for t in ow.nearest_neighbour(torch.randn(0, 3), torch.randn(4, 3))] == [(0,), (0,)]
    for f in ow.nearest_neighbour, ow.chamfer_distance:
        with pytest.raises(IndexError, match="empty"):
            f(torch.randn(4, 3), torch.randn(0, 3))


@pytest.mark.parametrize(("batch", "dtype"), [((), torch.float32), ((2,), torch.float32), ((), torch.float16)])
def test_chamfer_matches_cdist(batch, dtype):
    assert_matches(ow.chamfer_distance, chamfer, torch.randn(*batch, 19, 3).to(dtype), torch.randn(37, 3).to(dtype))


def test_chamfer_of_known_points():
    a, b = torch.tensor([[0.0], [1.0]]), torch.tensor([[0.0], [3.0], [5.0]])
    assert ow.chamfer_distance(a, b).item() == pytest.approx((0 + 1) / 2 + (0 + 4 + 16) / 3)


@pytest.mark.parametrize("shape", [(37,), (37, 5)])
def test_gaussian_products_match_a_matmul(shape):
    ours, oracle = lambda *t: ow.gaussian_kernel_product(*t, 0.7), lambda x, y, v: gaussian(x, y, 0.7) @ v
    assert_matches(ours, oracle, *points(), torch.randn(shape))


def test_a_gaussian_product_keeps_bfloat16():
    ours, oracle = lambda *t: ow.gaussian_kernel_product(*t, 2), lambda x, y, v: gaussian(x, y, 2) @ v
    assert_matches(ours, oracle, *points(torch.bfloat16), torch.randn(37).bfloat16())


@pytest.mark.parametrize("shape", [(), (37,)])
def test_a_tensor_sigma_has_a_gradient(shape):
    tensors = *points(), torch.randn(37), torch.rand(shape) + 0.5
    assert_matches(ow.gaussian_kernel_product, lambda x, y, v, sigma: gaussian(x, y, sigma) @ v, *tensors)


@pytest.mark.parametrize(("shape", "equation"), [((4, 4), "bmn,bn->bm"), ((4, 4, 4), "bmn,bnd->bmd")])
def test_batched_values_are_told_from_rows_by_their_dimensions(shape, equation):
    x, y, v = torch.randn(4, 5, 3), torch.randn(4, 4, 3), torch.randn(shape)
    expected = torch.einsum(equation, gaussian(x.double(), y.double(), 1.0), v.double())
    torch.testing.assert_close(ow.gaussian_kernel_product(x, y, v, 1.0), expected.float())


def test_a_gaussian_product_over_no_points_is_zero():
    assert ow.gaussian_kernel_product(torch.randn(2, 3), torch.randn(0, 3), torch.randn(0), 1.0).tolist() == [0, 0]


def test_a_gaussian_product_names_a_bad_argument():
    x, y = points()
    ow.gaussian_kernel_product(x, y, torch.randn(37), 1.0)
    for sigma in 0.0, -1.0, math.nan:
        with pytest.raises(ValueError, match=f"sigma={sigma}"):
            ow.gaussian_kernel_product(x, y, torch.randn(37), sigma)
    for shape in (), (1,), (19,), (5, 37):
        with pytest.raises(ValueError, match="v needs"):
            ow.gaussian_kernel_product(x, y, torch.randn(shape), 1.0)


REDUCED = {
    "nearest_neighbour": lambda a, b: ow.nearest_neighbour(a, b)[0],
    "chamfer_distance": ow.chamfer_distance,
    "gaussian_kernel_product": lambda a, b: ow.gaussian_kernel_product(a, b, torch.ones(len(b)), 0.7),
}


@pytest.mark.parametrize("name", REDUCED)
def test_nothing_the_size_of_the_pairs_is_saved(name):
    a, b = (t.requires_grad_() for t in points())
    assert saved_elements(lambda: REDUCED[name](a, b)) <= b.numel()


def test_forward_is_one_kernel():
    a, b = torch.randn(100, 3), torch.randn(200, 3)
    assert launches(lambda: ow.distance_matrix(a, b, 1))[0] == 1
    assert launches(lambda: REDUCED["gaussian_kernel_product"](a, b))[0] == 1


def test_distances_fuse_into_the_op_that_calls_them():
    f = ow.op(lambda a, b: torch.exp(-ow.distance_matrix(a, b, 1)).sum(1))
    a, b = (t.requires_grad_() for t in points())
    assert_matches(f, lambda a, b: torch.exp(-cdist(a, b, 1)).sum(1), a, b)
    assert launches(lambda: f(a, b))[0] == 1
    assert saved_elements(lambda: f(a, b)) <= b.numel()


@pytest.mark.parametrize(("batch", "count", "k"), [((), 700, 5), ((2,), 30, 30)])
def test_knn_matches_a_sort_of_cdist(batch, count, k):
    a, b = torch.randn(*batch, 21, 3), torch.randn(*batch, count, 3)
    assert torch.equal(ow.knn(a, b, k)[1], cdist(a.double(), b.double()).argsort(-1)[..., :k])
    assert_matches(lambda a, b: ow.knn(a, b, k)[0], lambda a, b: cdist(a, b).sort(-1).values[..., :k], a, b)


def test_knn_of_a_set_with_itself_has_a_finite_gradient():
    points = torch.tensor([[0.0], [3], [3], [7]], requires_grad=True)
    distances, indices = ow.knn(points, points, 2)
    distances.sum().backward()
    assert (indices.tolist(), points.grad[:, 0].tolist()) == ([[0, 1], [1, 2], [1, 2], [3, 1]], [-1, 0, 0, 1])
    with pytest.raises(RuntimeError, match="k out of range: 5 of 4"):
        ow.knn(points, points, 5)
