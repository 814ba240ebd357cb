"""Comparing an op with its own body, run by PyTorch in float64."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from opwright.errors import CheckError, OpwrightError
from opwright.ops import eager
from opwright.ops.op import NoBackEnd, Op
from opwright.trace.trees import tensors_of, tree_map

# An element may be off by this many times PyTorch's own worst error, plus this many epsilons of itself, plus some of
# the typical element, which allows for cancellation.
_EAGER_ERRORS, _OWN_EPSILONS, _TYPICAL_EPSILONS = 4, 8, 16


@dataclass(frozen=True)
class _Results:
    outputs: list[torch.Tensor]
    gradients: list[torch.Tensor | None]


def check(f: Op[..., Any], /, *args: Any, **kwargs: Any) -> None:
    """Raise `CheckError` unless `f`'s values and gradients match its body's, on these and on strided arguments.

    Gradients are checked for every floating-point tensor, captured ones included, and none's `.grad` is touched.
    """
    if hasattr(f, "__self__") and isinstance(getattr(f, "__func__", None), Op):
        f, args = f.__func__, (f.__self__, *args)  # type: ignore[attr-defined]
    if not isinstance(f, Op):
        raise TypeError(f"check() takes an op, but got {type(f).__name__}. Decorate the function with @op.")
    given = tensors_of((args, kwargs))
    try:
        inputs = f._resolve(args, kwargs).inputs
    except NoBackEnd as reason:
        raise OpwrightError(
            f"there is nothing to check: Opwright has no back end for {reason}. Use CPU tensors."
        ) from None
    if any(tensor is None for tensor in inputs):
        raise OpwrightError(f"{f.__name__} draws random numbers, which differ from PyTorch's. Test it statistically.")
    captured = [tensor for tensor in inputs[len(given) :] if tensor.requires_grad]
    bound = f._body.bind(args, kwargs).arguments
    names = [f"`{name}`" for name, value in bound.items() for _ in tensors_of(value)]
    names = names if len(names) == len(given) else [f"tensor {n}" for n in range(len(given))]
    names += ["a captured tensor"] * len(captured)

    def run(function: Callable[..., Any], copy: Callable[[torch.Tensor], torch.Tensor], wide: bool = False) -> _Results:
        def leaf(item: Any) -> Any:
            return (
                copy(item.detach()).requires_grad_(item.is_floating_point()) if isinstance(item, torch.Tensor) else item
            )

        own_args, own_kwargs = tree_map(leaf, (args, kwargs))
        if wide:
            with _InFloat64():
                result = function(*own_args, **own_kwargs)
        else:
            result = function(*own_args, **own_kwargs)
        return _differentiated(tensors_of(result), tensors_of((own_args, own_kwargs)) + captured, copy)

    with torch.inference_mode(False), torch.enable_grad():
        with eager.forced():
            exact = run(f.reference, _widened, wide=True)
            try:
                usual = run(f.reference, torch.clone)
            except NotImplementedError:  # PyTorch lacks the operator at this dtype
                usual = None
        for layout, copy in (("", _as_given), (" on non-contiguous arguments", _strided)):
            ours = run(f, copy)
            for n, output in enumerate(ours.outputs):
                _compare(
                    f"{f.__name__}: output {n}{layout}", output, exact.outputs[n], usual and usual.outputs[n], False
                )
            for n, (found, expected) in enumerate(zip(ours.gradients, exact.gradients, strict=True)):
                if found is not None or expected is not None:
                    like = (given + captured)[n]
                    found, expected = (torch.zeros_like(like) if g is None else g for g in (found, expected))
                    subject = f"{f.__name__}: the gradient of {names[n]}{layout}"
                    _compare(subject, found, expected, usual and usual.gradients[n], True)


class _InFloat64(TorchFunctionMode):
    """Widens what the arguments do not reach: captured tensors, and those that the body makes."""

    def __torch_function__(self, func: Any, kinds: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        def widen(item: Any) -> Any:
            return item.double() if isinstance(item, torch.Tensor) and item.dtype is torch.float32 else item

        name = getattr(func, "__name__", "")
        if name in ("view", "__get__", "__setitem__") or (name.endswith("_") and not name.endswith("__")):
            return func(*args, **(kwargs or {}))
        args, kwargs = tree_map(widen, (tuple(args), kwargs or {}))
        try:
            return widen(func(*args, **kwargs))
        except RuntimeError:  # a product of a 16-bit tensor and a widened one
            return func(*tree_map(_widened, args), **tree_map(_widened, kwargs))


def _widened(item: Any) -> Any:
    return item.to(torch.float64, copy=True) if isinstance(item, torch.Tensor) and item.is_floating_point() else item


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
            torch.randn(out.shape, generator=torch.Generator().manual_seed(n)).bfloat16().to(out.dtype)
            for n, out in enumerate(outputs)
            if out.requires_grad
        ]
        weights = [copy(weight).to(weight.dtype) for weight in weights]
        found = torch.autograd.grad(live, wanted, weights, allow_unused=True)
    remaining = iter(found)
    return _Results([out.detach() for out in outputs], [next(remaining) if t.requires_grad else None for t in inputs])


def _compare(subject: str, ours: torch.Tensor, exact: torch.Tensor, usual: Any, is_gradient: bool) -> None:
    usual = usual if isinstance(usual, torch.Tensor) else exact.to(ours.dtype)
    if (ours.shape, ours.dtype) != (usual.shape, usual.dtype):
        raise CheckError(
            f"{subject} is {ours.dtype}{list(ours.shape)}, but PyTorch gives {usual.dtype}{list(usual.shape)}"
        )
    # Overflow, casts and near-ties depend on the dtype, so PyTorch's answer at that dtype is right too.
    excess = _excess(ours, exact, usual) if ours.is_floating_point() else ((ours != exact) & (ours != usual)).double()
    if is_gradient:  # an untaken branch, or a norm at zero, gives NaN in PyTorch and a number here
        excess = excess.masked_fill(exact.isnan() & ours.isfinite(), 0)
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
    typical = finite.mean() if finite.numel() else 0
    tolerance = info.eps * (_OWN_EPSILONS * finite + _TYPICAL_EPSILONS * typical) + info.tiny * info.eps
    if info.bits == 64:  # the reference is then no more exact than we are
        tolerance = tolerance * 64
    # PyTorch's error counts up to a point: beyond it, it is a flipped comparison and not rounding.
    errors = (usual - exact).abs().nan_to_num(0, 0, 0)
    worst = errors.clamp(max=(finite + typical) * max(info.eps**0.5, 1e-3)).max() if errors.numel() else 0
    tolerance = tolerance + _EAGER_ERRORS * errors.clamp(min=worst)

    def distance(reference: torch.Tensor) -> torch.Tensor:
        same = (ours == reference) | (ours.isnan() & reference.isnan())
        return ((ours - reference).abs() / tolerance).nan_to_num(torch.inf, torch.inf).masked_fill(same, 0)

    nearest = distance(exact).minimum(distance(usual)).minimum(distance(rounded))
    return nearest.masked_fill(nearest <= 1, 0)
