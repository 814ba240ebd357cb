"""Each op's values and gradients, against PyTorch in float64 or NumPy."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from graph.programs import assert_all_close, evaluate, in_pytorch, normal, with_gradients

import opwright as ow
import opwright.graph as popxl
from opwright.graph import ops

LABELS = np.array([2, 0, 4, 2], np.uint32)
WEIGHT = torch.arange(5.0)


def labels():
    return popxl.constant(LABELS)


def torch_labels():
    return torch.tensor(LABELS.astype(np.int64))


@ow.op
def weighted(x, power=2.0):
    return {"sum": (x.abs() ** power * WEIGHT).sum(1), "first": x[0]}


def loss_and_gradient(logits, scale, **options):
    loss = F.cross_entropy(logits, torch_labels(), **options)
    return loss, torch.autograd.grad(loss * scale, logits, create_graph=True)[0]


# The shapes of the inputs, the ops, and the same in PyTorch.
CASES = {
    "arithmetic": (
        [(4, 5), (5,)],
        lambda a, b: (2 - a) * b / (1 + abs(b)) - a**2 + 2**b + -a % 0.7,
        lambda a, b: (2 - a) * b / (1 + abs(b)) - a**2 + 2**b + (-a).fmod(0.7),
    ),
    "host operands": (
        [(4, 5)],
        lambda a: np.arange(5) * a + np.ones((4, 4)) @ a,
        lambda a: torch.arange(5) * a + a.sum(0),
    ),
    "elementary": (
        [(7,)],
        lambda a: [
            ops.sqrt(ops.exp(a)),
            ops.log(2 + ops.sin(a)),
            ops.cos(a) * ops.tanh(a),
            ops.floor(a) + ops.ceil(a) * ops.sign(a),
        ],
        lambda a: [a.exp().sqrt(), (2 + a.sin()).log(), a.cos() * a.tanh(), a.floor() + a.ceil() * a.sign()],
    ),
    "activations": (
        [(19,)],
        lambda a: [ops.relu(a), ops.gelu(a), ops.geluerf(a), ops.swish(a), ops.sigmoid(a)],
        lambda a: [a.relu(), F.gelu(a, approximate="tanh"), F.gelu(a), F.silu(a), a.sigmoid()],
    ),
    "choices": (
        [(9,), (9,)],
        lambda a, b: [
            ops.where((a > b) & ~(a <= 0) | (b >= 1), a, 3.0),
            ops.maximum(a, b, 0.5),
            ops.minimum(a, b),
            ops.clip(a, max=0.2),
        ],
        lambda a, b: [
            torch.where((a > b) & (a > 0) | (b >= 1), a, 3.0),
            a.maximum(b).clamp(min=0.5),
            a.minimum(b),
            a.clamp(max=0.2),
        ],
    ),
    "matmul": ([(2, 3, 9), (9, 4)], ops.matmul, torch.matmul),
    "softmax": (
        [(3, 6)],
        lambda a: [ops.softmax(a, 0), ops.log_softmax(a)],
        lambda a: [a.softmax(0), a.log_softmax(1)],
    ),
    "layer norm": ([(2, 3, 6), (6,), (6,)], ops.layer_norm, lambda x, w, b: F.layer_norm(x, (6,), w, b)),
    "group norm": (
        [(2, 6, 3), (6,), (6,)],
        lambda x, w, b: ops.group_norm(x, w, b, 2),
        lambda x, w, b: F.group_norm(x, 2, w, b),
    ),
    "batch norm": (
        [(4, 3), (3,), (3,)],
        lambda x, w, b: ops.batch_norm_inference(x, w, b, b, w * w),
        lambda x, w, b: (x - b) / (w * w + 1e-5).sqrt() * w + b,
    ),
    "conv": (
        [(2, 4, 7, 6), (6, 2, 3, 2)],
        lambda x, w: ops.conv(x, w, (2, 1), (1, 0, 2, 3), (1, 2), 2),
        lambda x, w: F.conv2d(F.pad(x, (0, 3, 1, 2)), w, None, (2, 1), 0, (1, 2), 2),
    ),
    "same conv": (
        [(1, 2, 7), (3, 2, 4)],
        lambda x, w: [ops.conv(x, w, 2, pad_type=kind) for kind in ("same_upper", "same_lower")],
        lambda x, w: [F.conv1d(F.pad(x, widths), w, stride=2) for widths in ((1, 2), (2, 1))],
    ),
    "max pool": (
        [(2, 2, 6, 7)],
        lambda x: [ops.max_pool(x, (2, 2)), ops.max_pool(x, (3, 3), (2, 2), (1, 1, 1, 1), ceil_mode=True)],
        lambda x: [F.max_pool2d(x, 2, 1), F.max_pool2d(x, 3, 2, 1, ceil_mode=True)],
    ),
    "average pool": (
        [(2, 2, 6, 7)],
        lambda x: ops.average_pool(x, (3, 3), (2, 2), (1, 1, 1, 1), ceil_mode=True),
        lambda x: F.avg_pool2d(x, 3, 2, 1, True, False),
    ),
    "reductions": (
        [(3, 4, 5)],
        lambda a: [ops.sum(a), ops.mean(a, (0, 2)), ops.max(a, 1, True), ops.min(a, -1), ops.prod(a, [0, 1])],
        lambda a: [a.sum(), a.mean((0, 2)), a.amax(1, True), a.amin(-1), a.prod(0).prod(0)],
    ),
    "norms": (
        [(3, 5)],
        lambda a: [ops.l1(a, 0), ops.l2(a), ops.sumsquare(a, 1), ops.logsumexp(a, 1), ops.logsum(a * a)],
        lambda a: [a.abs().sum(0), a.norm(), (a * a).sum(1), a.logsumexp(1), (a * a).sum().log()],
    ),
    "shapes": (
        [(2, 1, 6)],
        lambda a: [
            a.T,
            a.reshape((-1, 4)),
            ops.squeeze(a),
            ops.concat([a, a.detach()], 1),
            *ops.split(a, 2, 2),
            *ops.split(a.flatten(), [5, 7]),
        ],
        lambda a: [
            a.permute(2, 1, 0),
            a.reshape(3, 4),
            a[:, 0],
            torch.cat([a, a.detach()], 1),
            *a.chunk(2, 2),
            *a.flatten().split([5, 7]),
        ],
    ),
    "gather": (
        [(5, 3)],
        lambda a: [ops.gather(a, labels()), ops.gather(a.T, [[0, 7], [-1, 4]], 1, zero_OOR=True)],
        lambda a: [a[torch_labels()], a.T[:, [[0, 0], [0, 4]]] * torch.eye(2)],
    ),
    "scatter": (
        [(3, 2), (1, 2)],
        lambda a, b: ops.scatter(a, [[2, 0]], b),
        lambda a, b: a.scatter(0, torch.tensor([[2, 0]]), b),
    ),
    "dynamic": (
        [(5, 6), (2, 3)],
        lambda a, b: [ops.dynamic_slice(a, [1, 2], [0, 1], [2, 3]), ops.dynamic_update(a, [3, 1], b, [0, 1], [2, 3])],
        lambda a, b: [a[1:3, 2:5], a.slice_scatter(a[3:].slice_scatter(b, 1, 1, 4), 0, 3)],
    ),
    "losses": (
        [(4, 5)],
        lambda a: [
            ops.cross_entropy(a, labels(), 2),
            ops.nll_loss(ops.softmax(a), labels(), reduction="none"),
            ops.mse_loss(a, a * a, "sum"),
        ],
        lambda a: [
            F.cross_entropy(a, torch_labels(), ignore_index=2),
            F.cross_entropy(a, torch_labels(), reduction="none"),
            F.mse_loss(a, a * a, reduction="sum"),
        ],
    ),
    "losses with gradients": (
        [(4, 5)],
        lambda a: [
            *ops.cross_entropy_with_grad(a, labels(), 3.0, 4),
            *ops.nll_loss_with_softmax_grad(ops.softmax(a), labels(), reduction="sum"),
        ],
        lambda a: [*loss_and_gradient(a, 3, ignore_index=4), *loss_and_gradient(a, 1, reduction="sum")],
    ),
    "an op with state": (
        [(4, 5)],
        lambda a: weighted(a, power=3.0).values(),
        lambda a: weighted.reference(a, 3.0).values(),
    ),
    "a pairwise op": ([(9, 3), (11, 3)], ow.chamfer_distance, ow.chamfer_distance.reference),
    "a registered backward": (
        [(6,)],
        lambda a: ow.autograd_proxy(ops.floor(a), a * a),
        lambda a: a * a + (a.floor() - a * a).detach(),
    ),
    "PyTorch's functions": (
        [(3, 4)],
        lambda a: F.softplus(torch.einsum("ij,kj->ik", a, a)),
        lambda a: F.softplus(a @ a.T),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(name):
    shapes, function, reference = CASES[name]
    arrays = [normal(*shape) for shape in shapes]
    assert_all_close(evaluate(with_gradients(function), *arrays), in_pytorch(reference, *arrays), 1e-4)


def test_an_untaken_branch_adds_nothing_to_the_gradient():
    function = with_gradients(lambda x: ops.sum(ops.where(x > 0, ops.sqrt(x), x)))
    assert evaluate(function, np.float32([-1, -4, 4]))[1].tolist() == [1, 1, 0.25]


def test_subscripts_and_slices_are_numpys():
    x = np.arange(60, dtype=np.int32).reshape(3, 4, 5)
    keys = np.s_[
        1, -1, ::-1, (..., None, slice(3, 0, -2)), 5:, (slice(None), [3, 0]), (0, slice(-9, None, -1)), ([0, 2], 1)
    ]
    keys += ((-1, slice(None), [1, 2]),)
    assert_all_close(evaluate(lambda t: [t[key] for key in keys], x), [x[key] for key in keys], 0)
    sliced = evaluate(lambda t: [ops.slice(t, [None, 1], step=[-2, 1], axis=[2, 0]), ops.subsample(t, [2, 3])], x)
    assert_all_close(sliced, [x[1:, :, ::-2], x[::2, ::3]], 0)


def test_integers_keep_their_dtypes():
    def function(a, b):
        return [a / 2, ops.sum(a), ops.argmax(a), ops.argmin(a), b + 1, ops.increment_mod(b, 2, 3)]

    results = evaluate(function, np.int32([-7, 9, 3]), np.uint32([2**32 - 3, 1]))
    assert [r.tolist() for r in results] == [[-3, 4, 1], 5, 1, 0, [2**32 - 2, 2], [0, 0]]
    assert [r.dtype.name for r in results] == [*["int32"] * 4, "uint32", "uint32"]


def test_a_number_has_the_dtype_and_the_precision_of_the_tensor_beside_it():
    def function(double, half, count):
        return [
            ops.maximum(double, 0.1),
            double % 0.1,
            ow.op(lambda a, b: a + b)(double, np.array(0.1)),
            ops.minimum(half, 1.0),
            count % 3,
        ]

    results = evaluate(function, np.float64(-1), np.float16(2), np.int32(7))
    assert_all_close(results, [0.1, np.fmod(-1, 0.1), -0.9, 1, 1], 1e-15)
    assert [r.dtype.name for r in results] == [*["float64"] * 3, "float16", "int32"]


def test_unsigned_integers_do_not_wrap_early():
    def function(word, signed, byte):
        return [word + signed, word + np.int64(1), ops.increment_mod(byte, 10, 255)]

    results = evaluate(function, np.uint32([7]), np.int32([-9]), np.uint8([250]))
    assert [(r.dtype.name, r.item()) for r in results] == [("int64", -2), ("uint32", 8), ("uint8", 5)]


def test_sizes_may_be_numpys_integers():
    def function(x):
        one = np.int64(1)
        return [
            *ops.split(x, 2 * one),
            ops.slice(x, one),
            ops.init(one, "int32"),
            ops.max_pool(x[None, None], np.array([2])),
        ]

    assert_all_close(evaluate(function, np.float32([4, 5])), [[4], [5], [5], [0], [[[5]]]])


def test_a_running_sum_and_its_gradient():
    x = normal(3, 9)
    assert_all_close(evaluate(with_gradients(lambda t: ops.cumsum(t, 1)), x), in_pytorch(lambda t: t.cumsum(1), x))


def test_tests_of_values_and_one_hot():
    def function(x):
        return [ops.isnan(x), ops.isinf(x), ops.isfinite(x), ops.equal(x, 1), ops.onehot([2, 0], 3, [5, 7], 0)]

    results = evaluate(function, np.float16([np.nan, -np.inf, 1]))
    assert [r.tolist() for r in results] == [[1, 0, 0], [0, 1, 0], [0, 0, 1], [0, 0, 1], [[5, 7], [5, 5], [7, 5]]]


def test_an_empty_tensor_sums_to_zero():
    assert_all_close(evaluate(lambda x: [x + 1, ops.sum(x, 0)], normal(0, 3)), [np.zeros((0, 3)), np.zeros(3)])


def test_an_index_out_of_range_is_an_error():
    with pytest.raises(IndexError):
        evaluate(ops.gather, normal(3), np.int32([3]))


def test_random_numbers_follow_their_seed():
    def function(seed):
        a, b = ops.split_random_seed(seed)
        return [ops.random_normal(key, (4000,), 3, 2) for key in (a, a, b)] + [ops.random_uniform(b, (4000,), -1, 3)]

    first, again, other, uniform = evaluate(function, popxl.create_seeds(1))
    assert (first == again).all() and abs(np.corrcoef(first, other)[0, 1]) < 0.06
    assert_all_close([first.mean(), first.std(), uniform.mean(), uniform.min(), uniform.max()], [3, 2, 1, -1, 3], 0.04)
    assert (evaluate(function, popxl.create_seeds(1, offset=1))[0] != first).all()


@pytest.mark.parametrize("recompute", [False, True])
def test_the_gradient_of_dropout_has_the_forward_mask(recompute):
    function = with_gradients(lambda x: ops.dropout(ops.tanh(ops.dropout(x, None, 0.25)), None, 0.5), recompute)
    y, gradient = evaluate(function, np.ones(2000, np.float32))
    assert ((y != 0) == (gradient != 0)).all() and abs((y != 0).mean() - 0.375) < 0.04


def test_the_manual_lists_every_op():
    text = (Path(__file__).parents[2] / "docs" / "graph.md").read_text(encoding="utf-8")
    names = [name.rstrip("_") for name in (*ops.__all__, *ops.var_updates.__all__, *ops.collectives.__all__)]
    assert [name for name in names if name.removesuffix("_with_info") not in text] == ["CallSiteInfo"]
