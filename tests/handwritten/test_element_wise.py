import pytest
import torch
from torch.testing import assert_close

import opwright as ow


class Scale(ow.ElementWiseOpKernel):
    def __init__(self, factor):
        self.factor = factor

    def get_forward_kernel_text(self):
        return f"O = I*({self.factor});"

    def get_backward_kernel_text(self):
        return f"dI = dO*({self.factor});"

    def get_op_name(self):
        return 'scale "*/ \n#error'


class Texts(ow.ElementWiseOpKernel):
    def __init__(self, texts):
        self.texts = texts

    def get_forward_kernel_text(self):
        return self.texts[0]

    def get_backward_kernel_text(self):
        return self.texts[1] if self.texts[1:] else super().get_backward_kernel_text()


GAUSSIAN = ["O = exp(-0.5 * I * I); // a comment", "dI = -dO * I * O;"]


def test_values_and_gradient_with_one_program_for_each_direction(device):
    x = torch.tensor([-3.0, 0, 5], device=device, requires_grad=True)
    y = ow.element_wise_op(Scale, (2.0,), x)
    y.sum().backward()
    assert (y.tolist(), x.grad.tolist()) == ([-6, 0, 10], [2, 2, 2])
    x, before = torch.ones(1001, device=device), ow.cache_info()
    y, after = ow.element_wise_op(Scale, [2.0], x), ow.cache_info()
    assert (after.compiles, after.disk_hits, after.launches) == (before.compiles, before.disk_hits, before.launches + 1)
    assert y.tolist() == [2] * 1001
    assert ow.element_wise_op(Scale, (3,), x).tolist() == [3] * 1001


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_any_shape_layout_and_float_type(device, dtype):
    for x in torch.randn(37, 11).t()[1:], torch.randn(()), torch.randn(0, 3):
        x, weight = x.to(dtype), torch.randn(x.shape).to(dtype)
        ours, exact = x.to(device, copy=True).requires_grad_(), x.to(torch.float64, copy=True).requires_grad_()
        found, expected = ow.element_wise_op(Texts, (GAUSSIAN,), ours), (-0.5 * exact * exact).exp()
        assert_close(found.cpu(), expected.to(dtype))
        found.backward(weight.to(device)), expected.backward(weight.double())
        assert_close(ours.grad.cpu(), exact.grad.to(dtype))


def test_an_output_may_change_in_place_unless_backward_reads_it():
    x = torch.ones(2, requires_grad=True)
    ow.element_wise_op(Scale, (2.0,), x).add_(1).sum().backward()
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        ow.element_wise_op(Texts, (GAUSSIAN,), x).add_(1).sum().backward()


def test_a_derivative_that_is_not_known_raises():
    x = torch.ones(2, requires_grad=True)
    with pytest.raises(NotImplementedError, match="Texts has no gradient"):
        ow.element_wise_op(Texts, (GAUSSIAN[:1],), x).sum().backward()
    (gradient,) = torch.autograd.grad(ow.element_wise_op(Texts, (GAUSSIAN,), x).sum(), x, create_graph=True)
    with pytest.raises(ow.OpwrightError, match="no second derivative"):
        (gradient + x).sum().backward()
    with pytest.raises(ow.OpwrightError, match=r"torch\.func"):
        torch.func.jvp(lambda x: ow.element_wise_op(Scale, (2.0,), x), (x,), (x,))


def test_a_build_failure_shows_the_line_of_the_users_text():
    with pytest.raises(ow.OpwrightError, match=r"get_forward_kernel_text:2:.*\n +2 \| O = J;"):
        ow.element_wise_op(Texts, (["O = I;\nO = J;"],), torch.ones(2))


@pytest.mark.parametrize(
    ("cls", "args", "x", "message"),
    [
        (Scale(2), (), torch.ones(1), "subclass"),
        (Scale, 2.0, torch.ones(1), "as a tuple"),
        (Scale, (2.0,), torch.arange(2), "floating-point"),
        (Scale, (2.0,), [1.0], "floating-point"),
        (Texts, ([None],), torch.ones(1), "must return a str"),
    ],
)
def test_bad_arguments_are_refused(cls, args, x, message):
    with pytest.raises(TypeError, match=message):
        ow.element_wise_op(cls, args, x)


def test_it_is_part_of_a_full_graph(device):
    def twice(x, factor):
        return ow.element_wise_op(Scale, (factor,), x + 1) * 2

    compiled = torch.compile(twice, backend="aot_eager", fullgraph=True)
    x = torch.ones(3, device=device, requires_grad=True)
    compiled(x, 2.0).sum().backward()
    assert x.grad.tolist() == [4] * 3
    assert compiled(x[:2].detach(), 3).tolist() == [12] * 2


def test_a_text_may_return_early(device):
    x = torch.tensor([-3.0, 5], device=device)
    assert ow.element_wise_op(Texts, (["O = 7; if (I < 0) return; O = I;"],), x).tolist() == [7, 5]
