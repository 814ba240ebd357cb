"""OpenCL promises only 1,024 bytes of a kernel's parameters."""

import re

import pytest
import torch
from torch.testing import assert_close

import opwright as ow


@pytest.mark.parametrize("count", [70, 140])
def test_an_op_on_many_tensors_stays_within_the_limit(count):
    def body(scale, *tensors):
        return sum(tensor * (n + 1) for n, tensor in enumerate(tensors)) * scale

    whole = torch.randn(count, 2, 6)
    exact = [x.double().requires_grad_() for x in whole[:, 1, ::2]]
    tensors = [x.requires_grad_() for x in whole.to("ocl")[:, 1, ::2].unbind()]
    found, expected = ow.op(body)(torch.tensor(0.5), *tensors), body(0.5, *exact)
    gradients = torch.autograd.grad(found.square().sum(), tensors)
    assert_close(
        [x.cpu() for x in (found, *gradients)],
        [expected, *torch.autograd.grad(expected.square().sum(), exact)],
        check_dtype=False,
        rtol=1e-3,
        atol=1e-3,
    )
    source = ow.op(body).source(torch.tensor(0.5), *(x.cpu() for x in tensors), target="opencl")
    for fields, parameters in re.findall(r"typedef struct \{(.*?)\}.*?void kernel_\w+\((.*?)\)", source, re.S):
        by_value = 0 if "restrict numbers" in parameters else len(re.findall(r" (?!after)\w+(?:\[1\])?;", fields)) - 1
        assert 8 * (len(parameters.split(",")) + by_value) <= 1024
    assert "restrict numbers" in source and ("restrict packed" in source) == (count > 125)
