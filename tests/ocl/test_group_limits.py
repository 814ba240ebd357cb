"""A driver that allows a kernel fewer work-items than the device has, as it does one that needs many registers.

The checks run in a process of their own, since the kind of schedule is chosen when the device is opened.
"""

import pytest
import torch
from graph.programs import assert_all_close, evaluate, in_pytorch, normal, with_gradients
from ocl.processes import run_script
from oracle import formula

import opwright as ow
from opwright.backends.opencl import programs
from opwright.backends.selection import back_end_for
from opwright.graph import ops
from opwright.ops import profile


class LimitedDriver:
    def __init__(self):
        self.limit, self.launched = None, []
        self.back_end = back_end_for(torch.device("ocl", 0))
        most_items, enqueuer = programs.most_items, self.back_end._enqueuer

        def checked(kernel, groups):
            assert kernel.items <= (self.limit or kernel.items)
            self.launched.append(kernel.items)
            return enqueuer(kernel, groups)

        programs.most_items = lambda device, kernel: self.limit or most_items(device, kernel)
        self.back_end._enqueuer = checked

    def widest_group(self, limit, run):
        self.limit, self.launched = limit, []
        run()
        return max(self.launched)


def conforms(text, *shapes, **options):
    def run():
        op, tensors = ow.op(formula(text), **options), [torch.randn(shape, requires_grad=True) for shape in shapes]
        exact = op.reference(*(tensor.double() for tensor in tensors))
        found = op(*(tensor.to("ocl") for tensor in tensors)).cpu()
        results = [(out.float(), *torch.autograd.grad(out.sum(), tensors)) for out in (found, exact)]
        torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)

    return run


def check_ops():
    driver, product = LimitedDriver(), conforms("(x @ y / 4).tanh()", (70, 19), (19, 67))
    assert driver.widest_group(None, product) == 256
    assert driver.widest_group(192, product) <= 128
    assert driver.widest_group(16, product) == 16
    assert driver.widest_group(None, product) == 256
    assert driver.widest_group(4, conforms("x.softmax(-1) * y", (9, 1031), (1031,))) == 4
    chunked = conforms("(x @ y.T / 4).tanh() @ y", (200, 8), (150, 8), memory_limit=50_000)
    assert driver.widest_group(64, chunked) == 64


def check_profile_and_graphs():
    driver, x, y = LimitedDriver(), normal(70, 19), normal(19, 67)
    profile.operations_per_second = profile.bytes_per_second = lambda *given: 1e9  # slow to measure
    tensors = [torch.tensor(array).to("ocl") for array in (x, y)]
    assert driver.widest_group(32, lambda: ow.op(formula("(x @ y).exp()")).profile(*tensors)) == 32

    def graph():
        found = evaluate(with_gradients(lambda x, y: ops.softmax(x @ y, 1)), x, y, device="ocl")
        assert_all_close(found, in_pytorch(lambda x, y: (x @ y).softmax(1), x, y), 1e-4)

    assert driver.widest_group(32, graph) == 32


@pytest.mark.thorough
@pytest.mark.parametrize(
    "check",
    [pytest.param(check_ops, marks=pytest.mark.slow), check_profile_and_graphs],
    ids=lambda check: check.__name__,
)
def test_a_program_is_scheduled_again_within_a_kernels_own_limit(check, pytestconfig):
    source = f"""
        import sys, opwright.ocl
        sys.path.insert(0, {str(pytestconfig.rootpath / "tests")!r})
        from ocl import test_group_limits
        test_group_limits.{check.__name__}()
    """
    run_script(source, OPWRIGHT_SCHEDULES="gpu")
