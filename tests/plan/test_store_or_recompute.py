"""Store, nest or chunk: what the planner chooses, and that each choice gives PyTorch's numbers."""

import pytest
import torch
import torch.nn.functional as F
from small_programs import small
from torch.testing import assert_close

import opwright as ow
from opwright.autodiff.transforms import backward_program
from opwright.ir.kernel.nodes import Kernel, is_nested
from opwright.ir.kernel.steps import Repeat
from opwright.plan.residuals import choose_residuals


def mlp(x, a, b, c):
    return ((x @ a).relu() @ b).relu() @ c


def attention(q, k, v):
    return (q @ k.mT).softmax(-1) @ v


def linear_cross_entropy(x, w, target):
    return F.cross_entropy((x @ w.T).flatten(0, -2), target)


def training_steps(body, *args):
    """The steps of forward and backward."""
    case = small(body, *args)
    program, wanted = case.program, [tensor.dtype.is_float for tensor in case.program.inputs]
    residuals = choose_residuals(program, wanted, case.sizes)
    backward = residuals.scaling or backward_program(
        program.with_memory(residuals.rule), wanted, [True], residuals.saved
    )
    return residuals, [step for p in (residuals.forward, backward.program) for step in case.of(p).plan().steps]


def nested_sums(steps):
    return sum(is_nested(reduction) for step in steps if isinstance(step, Kernel) for reduction in step.reductions)


@pytest.mark.parametrize("batch", [256, 512, 4096, 30_000])
def test_the_products_of_a_narrow_network_are_never_nested(batch):
    assert not nested_sums(training_steps(mlp, (batch, 8), (8, 64), (64, 64), (64, 8))[1])


def test_a_product_of_two_pairwise_matrices_is_stored():
    def body(x, y):
        return ((x @ y.T).tanh() @ (y @ x.T).tanh()).sum(1)

    assert not nested_sums(training_steps(body, (512, 16), (512, 16))[1])


@pytest.mark.parametrize("width", [8, 128])
def test_sums_over_pairs_that_beat_eager_stay_nested(width):
    residuals, steps = training_steps(lambda a, b: (a[:, None] - b).abs().sum(-1).amin(1), (4096, width), (4000, width))
    assert (
        nested_sums(steps) and not residuals.rule.in_chunks and all(len(saved.shape) == 1 for saved in residuals.saved)
    )


@pytest.mark.parametrize("rows", [(8192,), (4, 2048)])
def test_a_loss_over_huge_logits_takes_its_gradients_in_the_one_loop_of_forward(rows):
    target = torch.empty(8192, dtype=torch.int64, device="meta")
    residuals, steps = training_steps(linear_cross_entropy, (*rows, 4096), (128_256, 4096), target)
    (loop,) = (step for step in steps if isinstance(step, Repeat))
    assert residuals.scaling and not nested_sums(steps) and loop.step.constant == 256


def limited(body, args, limit):
    """The op, and how it is trained on these arguments."""
    f = ow.op(body, memory_limit=limit)
    return f, f._resolve(args, {}).instance.training((True,) * len(args)).residuals


def convolutions(x, a, b):
    return F.conv2d(F.max_pool2d(F.conv2d(x, a, padding=1).relu(), 3, 2, 1), b, stride=2).mean((2, 3))


CHUNKED = {
    "carried and stacked": (mlp, [(1001, 8), (8, 70), (70, 90), (90, 5)]),
    "weights larger than the activations": (mlp, [(200, 8), (8, 400), (400, 500), (500, 5)]),
    "flattened rows": (lambda x, a, b: (x @ a).tanh().flatten(0, 1) @ b, [(3, 331, 8), (8, 200), (200, 20)]),
    "rows in the middle": (lambda x, a, b: F.gelu(a @ x).transpose(0, 1) @ b, [(9, 1003), (150, 9), (150, 20)]),
    "a loss": (lambda x, w, y: ((x @ w).logsumexp(1) - y).square().mean(), [(700, 40), (40, 400), (700,)]),
    "a loss with a gather": (
        lambda x, w, y: linear_cross_entropy(x, w, (y.detach().abs() * 99).long() % 50) + y.sum(),
        [(5, 140, 40), (400, 40), (700,)],
    ),
    "maxima": (lambda x, a, b: ((x @ a).relu() @ b).amax(1), [(37, 60, 6), (6, 40), (40, 50)]),
    "positions of rows": (
        lambda q, k, v: ((q @ k.T).tril().tanh() @ (k @ v.T).sin()).sum(1),
        [(3000, 60), (100, 60), (110, 60)],
    ),
    "a scan": (lambda x, a, b: (x @ a).cumsum(1).sin() @ b, [(900, 6), (6, 200), (200, 20)]),
    "a scatter": (
        lambda x, a, b: (b * 1).index_add(0, (x[:, 0].detach().abs() * 99).long() % 9, (x @ a).relu() @ a.T @ a),
        [(2000, 20), (20, 100), (9, 100)],
    ),
    "convolutions": (convolutions, [(37, 3, 12, 12), (24, 3, 3, 3), (8, 24, 3, 3)]),
}


@pytest.mark.parametrize("name", CHUNKED)
def test_a_limit_is_kept_by_chunks(name):
    body, shapes = CHUNKED[name]
    args = [(torch.randn(shape) / 3).requires_grad_() for shape in shapes]
    (f, residuals), exact = limited(body, args, 400_000), [arg.detach().double().requires_grad_() for arg in args]
    assert residuals.rule.in_chunks
    found, expected = f(*args), body(*exact)
    cotangent = torch.randn_like(found)
    gradients = torch.autograd.grad(found, args, cotangent), torch.autograd.grad(expected, exact, cotangent.double())
    assert_close((found, gradients[0]), (expected, gradients[1]), check_dtype=False, rtol=2e-3, atol=2e-3)
    with torch.no_grad():
        assert_close(f(*args), expected, check_dtype=False, rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("limit", [1_800_000, 2_100_000])
def test_a_limit_leaves_room_for_the_sorted_rows_of_a_grouped_product(limit):
    def experts(x, a, b, choice):
        hidden = F.gelu(torch.einsum("td,tkdf->tkf", x, a[choice]))
        return torch.einsum("tkf,tkfd->td", hidden, b[choice])

    args = [torch.randn(shape, requires_grad=True) for shape in [(701, 40), (7, 40, 72), (7, 72, 40)]]
    assert "peak memory" in ow.op(experts, memory_limit=limit).explain(*args, torch.randint(7, (701, 2)))


def test_a_limit_that_cannot_be_kept_says_what_is_needed():
    x = torch.randn(300, 300)
    with pytest.raises(ow.OpwrightError, match=r"need [\d,]+ bytes.*memory_limit"):
        ow.op(lambda x: x.cumsum(0).cumsum(1), memory_limit=1000)(x)


def test_gradients_taken_in_forward_survive_a_retained_graph_and_a_second_derivative():
    body, shapes = CHUNKED["a loss"]
    args = [(torch.randn(shape, dtype=torch.float64) / 3).requires_grad_() for shape in shapes]

    def derivatives(loss):
        graph = torch.autograd.grad(loss, args, create_graph=True)
        firsts = [torch.autograd.grad(loss * 3, args, retain_graph=True) for _ in range(2)]
        second = torch.autograd.grad(graph[0].square().sum(), args, retain_graph=True)
        return firsts, second, torch.autograd.grad(loss * 5, args)

    f, residuals = limited(body, args, 1_500_000)
    assert residuals.scaling
    assert_close(derivatives(f(*args)), derivatives(body(*args)))


def test_an_activation_between_narrow_layers_is_stored_for_the_tile_that_broadcasts_it():
    _, steps = training_steps(lambda x, a, b: F.silu(x @ a) @ b, (12288, 3), (3, 100), (100, 16))
    assert not steps[0].reductions


def test_a_short_sum_of_costly_terms_is_stored_for_a_window():
    def body(x, grid):
        return F.avg_pool2d(F.grid_sample(x, grid, align_corners=False), 3, 1, 1)

    assert small(body, (4, 32, 41, 43), (4, 41, 43, 2)).temporaries()
