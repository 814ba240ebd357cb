"""One call of hand-written kernels, and the opaque operators that stand for it while PyTorch traces."""

import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from opwright.errors import OpwrightError
from opwright.ops.calls.autograd import Gradients
from opwright.ops.calls.execution import LIBRARY
from opwright.ops.calls.instance import Flags, Tensors
from opwright.ops.kernel_pair import KernelPair, memory_of, unshared
from opwright.trace.trees import Structure, tensors_of, tree_map, unflatten

Layouts = Sequence[tuple[Sequence[Any], torch.dtype]]


@dataclass(frozen=True, eq=False)
class Invocation:
    """A call without its tensors. Those are the arguments', and then any others that get a gradient."""

    pair: KernelPair
    structure: Structure  # of (args, kwargs)
    floats: tuple[float, ...]
    device: torch.device
    layouts: Callable[[Tensors], Layouts]  # the outputs' shapes and dtypes
    accept: Callable[[Any, Tensors], Tensors]  # checks what forward returned, and flattens it
    derive: Callable[[Tensors, Flags, Tensors], Gradients] | None  # gradients that can be differentiated in their turn

    def forward(self, tensors: Tensors) -> tuple[Tensors, tuple[Any, ...]]:
        result, extras = self.pair.run_forward(*unflatten(self.structure, iter(tensors), iter(self.floats)))
        return self.accept(result, tensors), extras

    def backward(self, tensors: Tensors, cotangents: Tensors, extras: tuple[Any, ...]) -> list[torch.Tensor | None]:
        args, kwargs = unflatten(self.structure, iter(tensors), iter(self.floats))
        return self.pair.run_backward(cotangents, args, kwargs, extras)


_SITES: dict[str, Invocation] = {}

# Nobody can tell the extras' shapes before forward has run. So they ride on the storage of a last output, the token.
LIBRARY.define("handwritten(str site, Tensor[] tensors) -> Tensor[]")
LIBRARY.define(
    "handwritten_backward(str site, Tensor[] tensors, bool[] wanted, Tensor[] cotangents, Tensor token) -> Tensor[]"
)


def new_site(invocation: Invocation) -> str:
    """The name is never used again, so a graph that another process cached cannot be mistaken for this one."""
    _SITES[name := uuid.uuid4().hex] = replace(invocation, derive=None)
    return name


def _invocation_at(site: str) -> Invocation:
    if site not in _SITES:
        raise OpwrightError("this graph calls a hand-written kernel of another process. Trace or compile it again.")
    return _SITES[site]


def _forward(site: str, tensors: Tensors) -> list[torch.Tensor]:
    outputs, extras = _invocation_at(site).forward(tensors)
    outputs = [output.contiguous() for output in outputs]
    reusable = set(map(memory_of, outputs))  # a compiler may write over an output once the graph is done with it

    def kept(item: Any) -> Any:
        return item.clone() if isinstance(item, torch.Tensor) and memory_of(item) in reusable else item

    token = _token()
    token.untyped_storage().extras = tree_map(kept, extras)  # type: ignore[attr-defined]
    return [*outputs, token]


def _forward_without_data(site: str, tensors: Tensors) -> list[torch.Tensor]:
    invocation = _invocation_at(site)
    layouts = invocation.layouts(tensors)
    return [*(torch.empty(shape, dtype=dtype, device=invocation.device) for shape, dtype in layouts), _token()]


def _token() -> torch.Tensor:
    return torch.empty(1, dtype=torch.uint8, device="cpu")


def _backward(site: str, tensors: Tensors, wanted: Flags, cotangents: Tensors, token: torch.Tensor) -> Tensors:
    invocation, extras = _invocation_at(site), getattr(token.untyped_storage(), "extras", None)
    if extras is None:
        raise OpwrightError(
            f"a hook has copied what {invocation.pair.name} saved for its hand-written backward. "
            "Call it outside the compiled code, or without saved-tensor hooks."
        )
    gradients = [
        torch.zeros_like(like) if gradient is None else gradient.sum_to_size(like.shape).to(like.dtype)
        for gradient, like, flag in zip(invocation.backward(tensors, cotangents, extras), tensors, wanted, strict=False)
        if flag
    ]
    return unshared([gradient.contiguous() for gradient in gradients], [*tensors, *cotangents, *tensors_of(extras)])


def _backward_without_data(site: str, tensors: Tensors, wanted: Flags, cotangents: Any, token: Any) -> Tensors:
    return [like.new_empty(like.shape) for like, flag in zip(tensors, wanted, strict=False) if flag]


LIBRARY.impl("handwritten", _forward, "CompositeExplicitAutograd")
torch.library.register_fake("opwright::handwritten", _forward_without_data, lib=LIBRARY)
LIBRARY.impl("handwritten_backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake("opwright::handwritten_backward", _backward_without_data, lib=LIBRARY)
