import pytest
import torch
from compiler.random_programs import body_of, random_program
from torch.testing import assert_close

import opwright as ow
from opwright.ir import serialise
from opwright.ir.interpreter import interpret
from opwright.ir.printer import format_program


@pytest.mark.parametrize("seed", range(100))
def test_a_traced_program_and_its_gradient_mean_what_pytorch_computes(seed):
    source, make_arguments = random_program(seed, 500)
    arguments = [argument.requires_grad_() for argument in make_arguments(torch.float64)]
    body = body_of(source)
    instance, expected = ow.op(body)._resolve(arguments, {}).instance, body(*arguments)

    def run(program, tensors):
        assert serialise.loads(serialise.dumps(program)) is program
        assert format_program(program).splitlines()[-1].startswith("return")
        return [
            torch.tensor(a.copy()) for a in interpret(program, [t.detach().numpy() for t in tensors], instance.values)
        ]

    assert_close(run(instance.program, arguments), list(expected))
    backward = instance.backward((True,) * len(arguments), (True,) * len(expected))
    cotangents = [torch.randn_like(result) for result in expected]
    found = backward.spread(run(backward.instance.program, [arguments[slot] for slot in backward.kept] + cotangents))
    found = [
        torch.zeros_like(a) if gradient is None else gradient for a, gradient in zip(arguments, found, strict=True)
    ]
    assert_close(found, list(torch.autograd.grad(expected, arguments, cotangents, materialize_grads=True)))
