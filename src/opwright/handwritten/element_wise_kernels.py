"""Element-wise operators from a line of OpenCL C for each direction."""

import inspect
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch

from opwright.errors import OpwrightError
from opwright.handwritten.buffers import device_for
from opwright.handwritten.building import FLOAT_LITERALS
from opwright.handwritten.cl_kernel import CLKernel
from opwright.ops.custom.autograd import invoke
from opwright.ops.custom.invocation import Invocation
from opwright.ops.kernel_pair import KernelPair, Saved
from opwright.torch_internals import hide_from_dynamo, is_transforming
from opwright.trace.symbolic import Symbolic
from opwright.trace.trees import flatten

_GROUP = 256  # fixed, because CPU drivers compile a kernel again for each size of group
_ONE_TENSOR = flatten(((torch.empty(0, device="cpu"),), {}), [], [])
_SIGNATURE = inspect.signature(lambda x: None)


class ElementWiseOpKernel:
    """Subclass this to describe an operator to `element_wise_op`. The texts are statements in OpenCL C."""

    def get_forward_kernel_text(self) -> str:
        """Sets the output `O` from the input `I`, as in `"O = I * 2;"`."""
        raise NotImplementedError(f"{type(self).__name__} must define get_forward_kernel_text().")

    def get_backward_kernel_text(self) -> str:
        """Sets the input's gradient `dI` from the output's, `dO`, and from `I` and `O`, as in `"dI = dO * 2;"`."""
        raise NotImplementedError(f"{type(self).__name__} has no gradient: it must define get_backward_kernel_text().")

    def get_op_name(self) -> str:
        """The operator's name in messages."""
        return type(self).__name__


def pair_for(cls: type[ElementWiseOpKernel], args: Sequence[Any]) -> KernelPair:
    if not (isinstance(cls, type) and issubclass(cls, ElementWiseOpKernel)):
        raise TypeError(f"element_wise_op takes a subclass of ElementWiseOpKernel, but got {cls!r}.")
    if not isinstance(args, tuple | list):
        raise TypeError(f"element_wise_op takes the arguments of {cls.__name__} as a tuple, such as () or (2.0,).")
    described = cls(*args)
    try:
        backward = _text(described, "get_backward_kernel_text")
    except NotImplementedError:
        backward = None
    return _pair(str(described.get_op_name()), _text(described, "get_forward_kernel_text"), backward)


def apply(pair: KernelPair, x: torch.Tensor) -> torch.Tensor:
    if isinstance(x, Symbolic) or is_transforming():
        raise OpwrightError(
            f"{pair.name} is OpenCL C, so it cannot be part of an op's body, a torch.func transform or forward-mode "
            "autograd. Write its formula as an @op."
        )
    if not isinstance(x, torch.Tensor) or not x.is_floating_point():
        kind = x.dtype if isinstance(x, torch.Tensor) else type(x).__name__
        raise TypeError(f"{pair.name} takes a floating-point tensor, but got {kind}.")
    invocation = Invocation(pair, _ONE_TENSOR, (), x.device, _like_input, lambda result, _: [result], None)
    return invoke(invocation, [x])[0]


hide_from_dynamo(apply.__code__)


def _like_input(tensors: Sequence[torch.Tensor]) -> Any:
    return [(tensors[0].shape, tensors[0].dtype)]


def _text(described: ElementWiseOpKernel, method: str) -> str:
    text = getattr(described, method)()
    if not isinstance(text, str):
        raise TypeError(f"{type(described).__name__}.{method}() must return a str, but gave {type(text).__name__}.")
    return f'#line 1 "{method}"\n{text}'


@lru_cache(maxsize=1024)
def _pair(name: str, forward_text: str, backward_text: str | None) -> KernelPair:
    """Keyed by the texts, so an operator whose class is redefined, or reads a global, never finds a stale program."""
    reads = [variable for variable in ("I", "O") if re.search(rf"\b{variable}\b", backward_text or "")]

    def forward(x: torch.Tensor) -> Any:
        output = _launch(forward_text, "O", {"I": x})
        return Saved(output, output) if "O" in reads else output

    def backward(grad: torch.Tensor, x: torch.Tensor, *, saved: tuple[torch.Tensor, ...]) -> torch.Tensor:
        if backward_text is None:
            raise NotImplementedError(f"{name} has no gradient: its class must define get_backward_kernel_text().")
        known = dict(zip(("I", "O"), (x, *saved), strict=False))
        return _launch(backward_text, "dI", {"dO": grad, **{variable: known[variable] for variable in reads}})

    return KernelPair(name, _SIGNATURE, forward, backward)


def _launch(text: str, result: str, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
    """16-bit floats are computed in float32 and rounded once."""
    like = next(iter(inputs.values()))
    dtype = torch.float64 if like.dtype is torch.float64 else torch.float32
    kernel, group = _kernel(text, result, tuple(inputs), dtype, like.device)
    output, count = torch.empty(like.shape, dtype=dtype, device=like.device), like.numel()
    operands = [tensor if tensor.dtype is dtype else tensor.to(dtype) for tensor in inputs.values()]
    kernel.run(output, *operands, count, global_shape=(-(-count // group) * group,), local_shape=(group,))
    return output if dtype is like.dtype else output.to(like.dtype)


@lru_cache(maxsize=1024)
def _kernel(
    text: str, result: str, inputs: tuple[str, ...], dtype: torch.dtype, where: torch.device
) -> tuple[CLKernel, int]:
    """With the size of its work-groups."""
    device = device_for([torch.empty(0, device=where)])
    if dtype is torch.float64 and not device.has_float64:
        raise OpwrightError(f"the OpenCL device {device.handle.name} has no float64. Convert the tensor with .float().")
    real = "double" if dtype is torch.float64 else "float"
    lines = [
        "#pragma OPENCL EXTENSION cl_khr_fp64 : enable" * (real == "double"),
        # A function of its own, so that the result is stored even if the text returns early.
        f"void ow_element({real}* ow_value, {', '.join(f'{real} {variable}' for variable in inputs)}) {{",
        f"#define {result} (*ow_value)",
        text,
        ";}",
        f"__kernel void impl(__global {real}* ow_result,",
        *(f"__global const {real}* ow_{variable}," for variable in inputs),
        "ulong ow_count) {",
        "const size_t ow_index = get_global_id(0);",
        "if (ow_index >= ow_count) return;",
        f"{real} ow_value = 0;",
        f"ow_element(&ow_value, {', '.join(f'ow_{variable}[ow_index]' for variable in inputs)});",
        "ow_result[ow_index] = ow_value; }",
    ]
    # Without the option, `2.0` would make the arithmetic double, which most GPUs do slowly or not at all.
    kernel = CLKernel("\n".join(lines), options=[FLOAT_LITERALS] * (real == "float"))
    return kernel, min(_GROUP, kernel._on(device).largest_group)
