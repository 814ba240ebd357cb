"""PyTorch's OpInfo samples, with every lowered overload that they reach repeated on the CPU back end."""

from contextlib import suppress

import pytest
import torch
from aten.shadowing import Shadowing
from torch.utils._pytree import tree_leaves

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


@pytest.fixture(scope="module")
def opinfos():
    from torch.testing._internal.common_methods_invocations import op_db

    return [info for info in op_db if not any(word in info.name for word in ("jiterator", "sparse"))]


def _differentiable(*trees):
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, torch.Tensor) and leaf.requires_grad]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64, torch.bool], ids=str)
def test_values_dtypes_and_shapes_are_pytorchs(opinfos, dtype):
    shadow = Shadowing()
    for info in (info for info in opinfos if dtype in info.supported_dtypes("cpu")):
        samples = list(info.sample_inputs("cpu", dtype, info.supports_autograd and dtype.is_floating_point))
        for sample in samples[len(samples) // 6 :: len(samples) // 3 + 1]:
            with shadow:
                outputs = _differentiable(info(sample.input, *sample.args, **sample.kwargs))
                if outputs and (inputs := _differentiable(sample.input, sample.args, sample.kwargs)):
                    torch.autograd.grad(outputs, inputs, list(map(torch.randn_like, outputs)), allow_unused=True)
    assert len(shadow.checked) > 100
    assert not shadow.faults, "\n".join(shadow.faults)


def test_what_pytorch_refuses_is_refused(opinfos):
    shadow = Shadowing()
    for info in (info for info in opinfos if info.error_inputs_func):
        for case in info.error_inputs("cpu"):
            with suppress(case.error_type), shadow:
                info(case.sample_input.input, *case.sample_input.args, **case.sample_input.kwargs)
    assert not shadow.accepted, "\n".join(shadow.accepted)
