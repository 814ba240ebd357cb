"""Comparing an op with its own body, run by PyTorch in float64."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from opwright.errors import CheckError, OpwrightError
from opwright.ir.expressions import operands_of
from opwright.ir.node import postorder
from opwright.ir.primitives import BITCAST
from opwright.ops import eager
from opwright.ops.method import BoundOp
from opwright.ops.op import Op
from opwright.trace.trees import tensors_of, tree_map

# An element may be off by this many times PyTorch's own error, plus this many epsilons of itself, plus some of
# the typical element, which allows for cancellation.
_EAGER_ERRORS, _OWN_EPSILONS, _TYPICAL_EPSILONS = 4, 8, 16
_SEED = 0x0F3A_7C51  # one that the caller will not have used for the arguments


@dataclass(frozen=True)
class _Results:
    outputs: list[torch.Tensor]
    gradients: list[torch.Tensor | None]


def check(f: Op[..., Any], /, *args: Any, **kwargs: Any) -> None:
    """Raise `CheckError` unless `f`'s values and gradients match its body's, on these and on strided arguments.

    Gradients are checked for the tensors that require one, or for all that could if none does. No `.grad` is touched.
    On a device where `f` has a hand-written kernel, that kernel is what is checked. The body always runs on the CPU.
    """
    if isinstance(f, BoundOp):
        return check(f.__func__, f.__self__, *args, **kwargs)
    if not isinstance(f, Op):
        raise TypeError(f"check() takes an op, but got {type(f).__name__}. Decorate the function with @op.")
    given = tensors_of((args, kwargs))
    call = f._resolve(args, kwargs)
    inputs = call.inputs
    if any(tensor.is_meta for tensor in given):
        raise OpwrightError("meta tensors have no values to check. Use CPU tensors.")
    if any(tensor is None for tensor in inputs):
        raise OpwrightError(f"{f.__name__} draws random numbers, which differ from PyTorch's. Test it statistically.")
    captured = [tensor for tensor in inputs[len(given) :] if tensor.requires_grad]
    bound = f._body.bind(args, kwargs).arguments
    names = [f"`{name}`" for name, value in bound.items() for _ in tensors_of(value)]
    names = names if len(names) == len(given) else [f"tensor {n}" for n in range(len(given))]
    names += ["a captured tensor"] * len(captured)

    trained = [tensor.requires_grad for tensor in given]
    chosen = any(trained)

    def run(function: Callable[..., Any], copy: Callable[[Any], Any], mode: Any = None) -> _Results:
        flags = iter(trained)

        def leaf(item: Any) -> Any:
            return copy(item.detach()).requires_grad_(next(flags)) if isinstance(item, torch.Tensor) else item

        own_args, own_kwargs = tree_map(leaf, (args, kwargs))
        # Copies are saved, so that a body may overwrite a value that PyTorch's backward needs, as an op may.
        with mode or nullcontext(), torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t):
            result = function(*own_args, **own_kwargs)
        return _differentiated(tensors_of(result), tensors_of((own_args, own_kwargs)) + captured, copy)

    def is_differentiable(position: int) -> bool:
        trained[:] = [n == position for n in range(len(given))]
        try:
            run(f.reference, _widened, _Reference(is_wide=True))
        except RuntimeError:  # as for the class weights of a loss
            return False
        return True

    with torch.inference_mode(False), torch.enable_grad():
        with eager.forced():
            if not chosen:
                trained[:] = [t.is_floating_point() and is_differentiable(n) for n, t in enumerate(given)]
            try:
                usual = run(f.reference, lambda tensor: tensor.to("cpu", copy=True), _Reference(is_wide=False))
            except NotImplementedError:  # PyTorch lacks the operator at this dtype
                usual = None
            is_bitwise = any(operands_of(node, BITCAST) for node in postorder([call.trace.program]))
            exact = usual if is_bitwise and usual else run(f.reference, _widened, _Reference(is_wide=True))
        derived = run(Op(f.reference), _as_given) if f._body.backward or f._kernels.pairs else None
        for layout, copy in (("", _as_given), (" on non-contiguous arguments", _strided)):
            ours = run(f, copy)
            for n, output in enumerate(ours.outputs):
                _compare(f"{f.__name__}: output {n}{layout}", output, exact.outputs[n], usual and usual.outputs[n])
            for n, (found, expected) in enumerate(zip(ours.gradients, exact.gradients, strict=True)):
                if found is not None or expected is not None:
                    like = (given + captured)[n]
                    found, expected = (
                        torch.zeros_like(like, device="cpu") if g is None else g for g in (found, expected)
                    )
                    # An untaken branch, or a norm at zero, is NaN in PyTorch. There the derived gradient is the rule.
                    rule: Any = found if derived is None or derived.gradients[n] is None else derived.gradients[n]
                    expected = expected.where(~expected.isnan() | ~rule.isfinite(), rule)
                    _compare(
                        f"{f.__name__}: the gradient of {names[n]}{layout}",
                        found,
                        expected,
                        usual and usual.gradients[n],
                    )


class _Reference(TorchFunctionMode):
    """Moves to the CPU, and may widen, what the arguments do not reach: captured tensors, and those that it makes."""

    def __init__(self, is_wide: bool) -> None:
        super().__init__()
        self._is_wide = is_wide

    def __torch_function__(self, func: Any, kinds: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        def widen(item: Any) -> Any:
            if not isinstance(item, torch.Tensor):
                return item
            return item.cpu().double() if self._is_wide and item.dtype is torch.float32 else item.cpu()

        name = getattr(func, "__name__", "")
        if name in ("view", "__get__", "__setitem__") or (name.endswith("_") and not name.endswith("__")):
            return func(*args, **(kwargs or {}))
        args, kwargs = tree_map(widen, (tuple(args), kwargs or {}))
        try:
            return widen(func(*args, **kwargs))
        except RuntimeError:  # a product of a 16-bit tensor and a widened one
            if not self._is_wide:
                raise
            return func(*tree_map(_widened, args), **tree_map(_widened, kwargs))


def _widened(item: Any) -> Any:
    if not isinstance(item, torch.Tensor):
        return item
    return item.cpu().to(torch.float64, copy=True) if item.is_floating_point() else item.cpu()


def _as_given(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone() if tensor.is_inference() else tensor


def _strided(tensor: torch.Tensor) -> torch.Tensor:
    """The same values at an offset, with gaps, and with the dimensions in reverse order."""
    if not tensor.ndim:
        return _as_given(tensor)
    backwards = list(reversed(range(tensor.ndim)))
    room = tensor.new_zeros((*tensor.shape[:0:-1], 2 * len(tensor) + 1))
    return room[..., 1::2].permute(backwards).copy_(tensor)


def _differentiated(outputs: list[torch.Tensor], inputs: list[torch.Tensor], copy: Callable[..., Any]) -> _Results:
    live, wanted = [out for out in outputs if out.requires_grad], [t for t in inputs if t.requires_grad]
    found: Sequence[torch.Tensor | None] = [None] * len(wanted)
    if live and wanted:
        # The weights are exact in every float type, and the same for an output whichever others have gradients.
        weights = [
            torch.randn(out.shape, generator=torch.Generator().manual_seed(_SEED + n)).bfloat16().to(out)
            for n, out in enumerate(outputs)
            if out.requires_grad
        ]
        weights = [copy(weight).to(weight) for weight in weights]
        found = torch.autograd.grad(live, wanted, weights, allow_unused=True)
    remaining = (None if gradient is None else gradient.cpu() for gradient in found)
    return _Results(
        [out.detach().cpu() for out in outputs], [next(remaining) if t.requires_grad else None for t in inputs]
    )


def _compare(subject: str, ours: torch.Tensor, exact: torch.Tensor, usual: Any) -> None:
    usual = usual if isinstance(usual, torch.Tensor) else exact.to(ours.dtype)
    if (ours.shape, ours.dtype) != (usual.shape, usual.dtype):
        raise CheckError(
            f"{subject} is {ours.dtype}{list(ours.shape)}, but PyTorch gives {usual.dtype}{list(usual.shape)}"
        )
    # Overflow, casts and near-ties depend on the dtype, so PyTorch's answer at that dtype is right too.
    excess = _excess(ours, exact, usual) if ours.is_floating_point() else ((ours != exact) & (ours != usual)).double()
    if wrong := int(excess.count_nonzero()):
        worst = tuple(int(i) for i in torch.unravel_index(excess.argmax(), excess.shape)) if excess.ndim else ()
        raise CheckError(
            f"{subject} is wrong in {wrong} of {excess.numel()} elements. The worst is at index {list(worst)}: "
            f"got {ours[worst].item()!r}, where the float64 reference gives {exact[worst].item()!r} "
            f"and PyTorch gives {usual[worst].item()!r}."
        )


def _excess(ours: torch.Tensor, exact: torch.Tensor, usual: torch.Tensor) -> torch.Tensor:
    """By how many tolerances each element is off, or zero where it is within one."""
    info = torch.finfo(ours.dtype)
    rounded, (ours, exact, usual) = exact.to(ours.dtype).double(), (t.double() for t in (ours, exact, usual))
    finite = exact.nan_to_num(0, 0, 0).abs()
    errors = (usual - exact).abs().nan_to_num(0, 0, 0)
    # The bulk sets the scale, so that a few huge elements cannot hide errors in all the others.
    typical = _typical(finite)
    # PyTorch's worst error counts up to a point: beyond it, it is a flipped comparison and not rounding.
    scales = (finite + typical).clamp(min=info.tiny)
    worst = (errors / scales).max().clamp(max=max(info.eps, 1e-4)) if errors.numel() else 0
    tolerance = info.eps * (_OWN_EPSILONS * finite + _TYPICAL_EPSILONS * typical) + info.tiny * info.eps
    if info.bits == 64:  # the reference is then no more exact than we are
        tolerance = tolerance * 64 + 1e-13
    tolerance = tolerance + _EAGER_ERRORS * errors.clamp(min=2 * _typical(errors)).maximum(worst * scales)
    if finite.numel() and finite.max() <= max(errors.max().item(), 1e-12):  # it all cancels, and only noise is left
        tolerance = tolerance + _EAGER_ERRORS * errors.max() + 64 * torch.finfo(torch.float32).eps

    def distance(reference: torch.Tensor) -> torch.Tensor:
        same = (ours == reference) | (ours.isnan() & reference.isnan())
        return ((ours - reference).abs() / tolerance).nan_to_num(torch.inf, torch.inf).masked_fill(same, 0)

    nearest = distance(exact).minimum(distance(usual)).minimum(distance(rounded))
    return nearest.masked_fill(nearest <= 1, 0)


def _typical(magnitudes: torch.Tensor) -> float:
    nonzero = magnitudes[magnitudes > 0]
    return nonzero.kthvalue((2 * len(nonzero) + 2) // 3).values.item() if len(nonzero) else 0.0
