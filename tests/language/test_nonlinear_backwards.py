"""A backward that clips its gradient must see each cotangent that PyTorch shows it, whole and on its own."""

import pytest
import torch
from language.loops import arguments, assert_scans
from oracle import assert_conforms

import opwright as ow
from opwright.ir.recurrences import recurrences_in


def identity_with(formula):
    class Identity(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return formula(gradient, *ctx.saved_tensors)

    return Identity.apply


clip = identity_with(lambda gradient, x: gradient.clamp(-0.3, 0.3))
registered = ow.op(lambda x: x * 1)
registered.register_backward(lambda gradient, x: gradient.clamp(-0.3, 0.3))


def long_arguments():
    return torch.randn(32, 3, dtype=torch.float64), torch.rand(3, dtype=torch.float64)


@pytest.mark.parametrize("function", [clip, pytest.param(registered, marks=pytest.mark.thorough)])
def test_each_step_of_a_scan_clips_its_own_gradient_of_a_weight(function):
    def body(scan, x, h, w):
        outside = clip(w[1])
        return scan(lambda h, x: ((h * function(w[0]) + x * outside).sin(), h), h, x)

    assert_scans(body, *arguments(dtype=torch.float64))


def test_each_step_of_a_python_loop_clips_its_own_gradient_and_all_of_it():
    def body(x, w):
        h, ys = x[0], []
        for row in x:
            h = (h * clip(w) + row).sin()
            ys.append(clip(h * 2))
        return ys[3], ys[-1], torch.stack(ys)

    assert recurrences_in(ow.op(body)._resolve(long_arguments(), {}).instance.program.definitions)
    assert_conforms(body, *long_arguments())


def read_by_a_scan(x, w):
    ys = [x[0]]
    for row in x:
        ys.append(clip(ys[-1] * w + row))
    ys = torch.stack(ys[1:])
    return ow.scan(lambda total, y: (total + y, None), w, ys)[0], ys


@pytest.mark.thorough
def test_a_loop_that_a_scan_reads_is_not_clipped_in_two_copies():
    assert_conforms(read_by_a_scan, *long_arguments())


def test_the_warning_names_such_a_loop():
    with pytest.warns(UserWarning, match="not linear"):
        ow.op(read_by_a_scan)._resolve((torch.ones(64, 3), torch.ones(3)), {})


@pytest.mark.parametrize(
    ("formula", "is_linear"),
    [
        (lambda g, x: g, True),
        (lambda g, x: torch.zeros_like(g), True),
        (lambda g, x: -g / (1 + x.abs()) ** 2 * 3, True),
        (lambda g, x: g.masked_fill(x > 1, 0) - torch.where(x > 0, g, torch.zeros_like(g)), True),
        (lambda g, x: (g - g.mean(0)).T.contiguous() @ x, True),
        (lambda g, x: g.index_add(0, x.argmax(0), g), True),
        (lambda g, x: g + 0.01 * x, False),
        (lambda g, x: x, False),
        (lambda g, x: g * g, False),
        (lambda g, x: g * (g > 0), False),
        (lambda g, x: x / g, False),
        (lambda g, x: g.masked_fill(x > 1, 1), False),
        (lambda g, x: g.amax(0).expand_as(g), False),
        (lambda g, x: g.long().float(), False),
    ],
)
def test_a_linear_backward_of_a_weight_is_applied_once_for_all_steps(formula, is_linear):
    function = identity_with(formula)
    op = ow.op(lambda xs, w: ow.scan(lambda h, x: (h @ function(w) + x, None), xs[0], xs)[0])
    definitions = op._resolve((torch.ones(5, 3), torch.ones(3, 3)), {}).instance.program.definitions
    assert all(len(tensor.shape) == 2 for tensor in definitions if hasattr(tensor, "rule")) == is_linear
