"""What a sweep stores and how it is shared out, and its results under every plan that the planner could choose."""

import pytest
import torch
import torch.nn.functional as F
from small_programs import AVX2, small

import opwright as ow
from opwright.autodiff.transforms import backward_program
from opwright.compiler import plans
from opwright.compiler.executable import compile_program
from opwright.compiler.tuning.policy import Policy
from opwright.compiler.workload import kernels_in
from opwright.ir.index import product, volume
from opwright.ir.kernel.steps import KernelNest
from opwright.ir.loops import Trips
from opwright.ir.recurrences import Checkpoints, History
from opwright.plan.residuals import choose_residuals
from opwright.plan.sweeps import nests
from opwright.runtime import memo
from opwright.target import ANY_CUDA_GPU


def state_space(u, dt, a, b, scan=ow.scan):
    def step(h, x):
        u, dt, b = x
        h = (dt[..., None] * a).sigmoid() * h + u[..., None] * b[:, None]
        return h, (h * b[:, None]).sum(-1)

    return scan(step, u.new_zeros(u.shape[1], *a.shape), (u, dt, b))[1]


def state_space_shapes(steps, batch=2, channels=512, state=16):
    return (steps, batch, channels), (steps, batch, channels), (channels, state), (steps, batch, state)


def dense(x, w, scan=ow.scan):
    return scan(lambda h, x: ((F.linear(h, w) + x[0]).tanh(),) * 2, x[0], (x,))[1]


def largest_of_steps(u, dt, a, b, scan=ow.scan):
    """Its backward compares replayed states with a saved maximum, and the step has a sum."""

    def step(h, x):
        h = h * (h.sum(-1, keepdim=True) * x[1][..., None] * a).sigmoid() + x[0][..., None] * x[2][:, None]
        return h, h

    return scan(step, u.new_zeros(u.shape[1], *a.shape), (u, dt, b))[1].amax(0)


def python_scan(step, carry, xs):
    ys = []
    for x in zip(*(x.unbind() for x in xs), strict=True):
        carry, y = step(carry, x)
        ys.append(y)
    return carry, torch.stack(ys)


def composite(points, means, opacity, colours):
    alpha = opacity.sigmoid() * (-(points[:, None] - means).square().sum(-1)).exp()
    return (alpha * F.pad((1 - alpha).cumprod(1)[:, :-1], (1, 0), value=1.0)) @ colours


def composite_with_leading_one(points, means, opacity, colours):
    alpha = opacity.sigmoid() * (-(points[:, None] - means).square().sum(-1)).exp()
    return (alpha * torch.cat([torch.ones_like(alpha[:, :1]), 1 - alpha], 1).cumprod(1)[:, :-1]) @ colours


def composite_by_sums(points, means, opacity, colours):
    density = opacity.sigmoid() * (-(points[:, None] - means).square().sum(-1)).exp() / 50
    before = torch.cat([torch.zeros_like(density[:, :1]), density[:, :-1].cumsum(1)], 1)
    return ((1 - (-density).exp()) * (-before).exp()) @ colours


def training(body, *shapes):
    case = small(body, *shapes, device="cpu")
    wanted = (True,) * len(shapes)
    residuals = choose_residuals(case.program, wanted, case.sizes)
    backward = backward_program(case.program.with_memory(residuals.rule), wanted, (True,), residuals.saved)
    return case, residuals, case.of(residuals.forward), case.of(backward.program)


def elements(case, tensors):
    return max((case.sizes.hint(tensor.numel) for tensor in tensors), default=0)


def largest_temporary(case):
    temporaries = compile_program(case.program, case.layout, case.sizes, case.target, Policy()).temporaries
    return max((case.sizes.hint(product(tensor.shape)) for tensor in temporaries), default=0)


def agrees(body, reference, *shapes, device="cpu"):
    args = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    expected, found = reference(*args), ow.op(body)(*(x.to(device) for x in args)).cpu()
    torch.testing.assert_close(found, expected)
    cotangent = torch.randn_like(expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, args, cotangent) for y in (found, expected)))


def test_a_large_state_is_saved_as_checkpoints_and_never_stored_whole():
    case, residuals, forward, backward = training(state_space, *state_space_shapes(2048))
    assert [type(tensor) for tensor in residuals.saved] == [Checkpoints]
    assert elements(case, residuals.saved) == 64 * 2 * 512 * 16
    assert [type(step) for step in forward.plan().steps] == [KernelNest]
    assert largest_temporary(backward) <= 2048 * 2 * 512


def test_a_state_that_is_costly_to_replay_is_saved_whole():
    _, residuals, _, _ = training(dense, (100, 16, 256), (256, 256))
    assert History in map(type, residuals.saved) and Checkpoints not in map(type, residuals.saved)


def test_one_plan_serves_every_length():
    case = small(state_space, *state_space_shapes(100))
    case.plan()
    for steps in (2, 33, 4096):
        assert case.sizes.hold_for(small(state_space, *state_space_shapes(steps)).sizes.values)


@pytest.mark.parametrize("target", [AVX2, ANY_CUDA_GPU], ids=["CPU", "GPU"])
def test_steps_are_launched_where_there_are_no_lanes_to_share(target):
    assert Trips in map(type, small(dense, (50, 1, 2048), (2048, 2048), target=target).plan().steps)
    assert KernelNest in map(type, small(dense, (50, 16, 128), (128, 128), target=target).plan().steps)


@pytest.mark.parametrize("body", [composite, composite_with_leading_one, composite_by_sums])
def test_a_scan_over_pairs_is_not_stored(body, device):
    case, residuals, *passes = training(body, (8192, 2), (1024, 2), (1024,), (1024, 3))
    assert max(elements(case, residuals.saved), *map(largest_temporary, passes)) <= 8192 * 1024 // 16
    agrees(body, body, (70, 2), (45, 2), (45,), (45, 3), device=device)


@pytest.fixture
def blocks(request, monkeypatch):
    """Takes the planner's choice away from it. A block of 4 leaves most of the lanes below a last one that overlaps."""
    choose = nests.choose_blocks

    def chosen(region, labels, stretch, sizes, target):
        if target.is_inside_kernel or not target.has_simd_registers:
            return choose(region, labels, stretch, sizes, target)
        if request.param is None:
            return None
        return {label: request.param for label in labels if sizes.at_least(label.extent, request.param + 1)}

    monkeypatch.setattr(nests, "choose_blocks", chosen)
    monkeypatch.setattr(memo.sources, "digest", lambda: None)
    plans._launch_plans.cache_clear()
    yield
    plans._launch_plans.cache_clear()


@pytest.mark.parametrize("blocks", [None, 1, 4], indirect=True)
@pytest.mark.parametrize(
    ("body", "shapes"),
    [
        (state_space, state_space_shapes(67, 3, 10, 23)),
        (largest_of_steps, state_space_shapes(40, 3, 10, 23)),
        (dense, ((9, 7, 32), (32, 32))),
    ],
    ids=["state_space", "largest_of_steps", "dense"],
)
def test_every_way_of_sharing_gives_the_same(body, shapes, blocks, device):
    agrees(body, lambda *args: body(*args, scan=python_scan), *shapes, device=device)


def test_time_may_be_innermost_in_memory(device):
    def last(u, dt, a, b, scan=ow.scan):
        return state_space(*(x.movedim(-1, 0) for x in (u, dt)), a, b.movedim(-1, 0), scan).movedim(0, -1) * u

    agrees(
        last, lambda *args: last(*args, scan=python_scan), (2, 9, 35), (2, 9, 35), (9, 16), (2, 16, 35), device=device
    )


def test_a_constant_number_of_steps_may_be_less_than_a_stretch(device):
    def root(x, scan=ow.scan):
        return scan(lambda y, _: (0.5 * (y + x.exp() / y), y.sum()), x.exp() + 1, (torch.arange(20),))[0]

    agrees(root, lambda x: root(x, python_scan), (30, 40), device=device)


@pytest.mark.parametrize("blocks", [4], indirect=True)
def test_a_launched_step_may_hold_a_sweep_in_one_kernel(blocks, device, monkeypatch):
    def layers(x, gains, scan=ow.scan):
        def layer(x, gain):
            y = scan(lambda h, row: (h * gain[0] + row[0], h), x[0], (x,))[1]
            return (y - y.mean()).tanh(), gain[0]

        return scan(layer, x, (gains,))[0]

    choose = nests.choose_blocks
    monkeypatch.setattr(
        nests, "choose_blocks", lambda region, *rest: choose(region, *rest) if region.recurrence.along else None
    )
    agrees(layers, lambda *args: layers(*args, scan=python_scan), (9, 32), (3, 32), device=device)


def delay_line(line, x, gain, scan=ow.scan):
    """Its position is carried, and it reads what it has just written."""

    def step(carry, row):
        line, position = carry
        y = row[0] + gain * line[:, position % line.shape[1]]
        line = line.clone()
        line[:, position % line.shape[1]] = y.tanh()
        return (line, position + 3), y + line[:, 1]

    (line, _), y = scan(step, (line, torch.tensor(2)), (x,))
    return torch.cat([line.flatten(), y.flatten()])


def cache_of_steps(cache, x, gain, scan=ow.scan):
    """The last steps are past its end, and write nothing."""

    def step(cache, row):
        t, x = row
        y = (cache[:, t // 3] * gain + x).tanh()
        return torch.where(torch.arange(cache.shape[1]) == t, y[:, None], cache), y

    cache, y = scan(step, cache, (torch.arange(x.shape[0]), x))
    return torch.cat([cache.flatten(), y.flatten()])


@pytest.mark.parametrize("body", [delay_line, cache_of_steps])
def test_a_step_writes_only_the_slice_that_it_changes(body, device):
    case = small(body, (8, 100_000), (300, 8), (8,), device="cpu")
    runs = [(kernel, case.sizes.hint(times)) for step in case.plan().steps for kernel, times in kernels_in(step)]
    assert sum(case.sizes.hint(volume(kernel.axes)) * times for kernel, times in runs) < 10 * 8 * 100_000
    agrees(body, lambda *args: body(*args, scan=python_scan), (5, 31), (70, 5), (5,), device=device)
