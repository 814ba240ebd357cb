"""Comparing an op with its own body, run by PyTorch in float64."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from opwright.errors import OpwrightError
from opwright.ir.expressions import operands_of
from opwright.ir.node import postorder
from opwright.ir.primitives import BITCAST
from opwright.ops import eager
from opwright.ops.calls.arguments import Arguments
from opwright.ops.calls.complex_tensors import real_views, through_real_views
from opwright.ops.calls.updates import updater
from opwright.ops.copies import Substituting, copy_of
from opwright.ops.method import BoundOp
from opwright.ops.op import Op
from opwright.ops.reference import OnCpu, widened
from opwright.ops.reports.naming import input_names
from opwright.ops.tolerance import require_close
from opwright.torch_internals import without_compiling
from opwright.trace.trees import tensors_of, tree_map, unflatten

_SEED = 0x0F3A_7C51  # one that the caller will not have used for the arguments


@dataclass(frozen=True)
class _Results:
    outputs: list[torch.Tensor]
    gradients: list[torch.Tensor | None]


@dataclass(frozen=True)
class _Trial:
    """One call, which can be made of the op or of its body, on copies of the arguments."""

    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    captured: list[torch.Tensor]
    trained: list[bool]  # for each tensor among the arguments
    written: list[torch.Tensor]  # the arguments and captured tensors that it updates

    def run(self, function: Callable[..., Any], copy: Callable[[Any], Any], mode: OnCpu | None = None) -> _Results:
        flags, updated = iter(self.trained), {id(tensor) for tensor in self.written}
        leaves: list[torch.Tensor] = []
        copies: dict[int, torch.Tensor] = {}

        def given(item: Any) -> Any:
            if not isinstance(item, torch.Tensor):
                return item
            leaves.append(copy(item.detach()).requires_grad_(next(flags)))
            return copies.setdefault(id(item), copy_of(leaves[-1])) if id(item) in updated else leaves[-1]

        args, kwargs = tree_map(given, (self.args, self.kwargs))
        copies |= {id(tensor): copy_of(copy(tensor)) for tensor in self.written if id(tensor) not in copies}
        substituting: Any = Substituting(copies) if copies and not isinstance(function, Op) else nullcontext()
        if copies and isinstance(function, Op):
            function = partial(_on_copies, function, copies)
        # Copies are saved, so that a body may overwrite a value that PyTorch's backward needs, as an op may.
        with (
            mode or nullcontext(),
            substituting,
            torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t),
        ):
            result = function(*args, **kwargs)
        outputs = tensors_of(tree_map(lambda item: copies.get(id(item), item), [result, self.written]))
        return _differentiated(outputs, leaves + self.captured, copy)

    def reference(self, f: Op[..., Any], is_wide: bool) -> _Results:
        with eager.forced(), without_compiling():
            return self.run(f.reference, widened if is_wide else lambda t: t.to("cpu", copy=True), OnCpu(is_wide))


def _on_copies(f: Op[..., Any], copies: Mapping[int, torch.Tensor], /, *args: Any, **kwargs: Any) -> Any:
    """A call of the op, which finds these copies of the tensors that it captures."""
    traces, arguments = f._caller.traces, Arguments.of(f._body, args, kwargs)
    snapshot = traces.resolve(arguments).snapshot
    captured = snapshot.state.tensors()
    call = traces.resolve(arguments, (snapshot, [copies.get(id(tensor), tensor) for tensor in captured]))
    assert call.trace.updates is not None
    run = updater(call.trace.updates, call.instance, real_views(call.inputs))
    run = run if call.trace.forms is None else through_real_views(run, call.trace.forms)
    return unflatten(call.trace.result, iter(run(call.floats, *call.inputs)), iter(()))


def check(f: Op[..., Any], /, *args: Any, **kwargs: Any) -> None:
    """Raise `CheckError` unless `f`'s values and gradients match its body's, on these and on strided arguments.

    Gradients are checked for the tensors that require one, or for all that could if none does. No `.grad` is touched.
    Tensors that `f` updates are copied first, and what it leaves in the copies is checked too.
    On a device where `f` has a hand-written kernel, that kernel is what is checked. The body always runs on the CPU.
    """
    if isinstance(f, BoundOp):
        return check(f.__func__, f.__self__, *args, **kwargs)
    if not isinstance(f, Op):
        raise TypeError(f"check() takes an op, but got {type(f).__name__}. Decorate the function with @op.")
    compare(f, args, kwargs, also_strided=True)


def compare(f: Op[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], also_strided: bool) -> None:
    """Strided arguments need kernels of their own, and so double the time."""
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
    slots = call.trace.updates.slots if call.trace.updates else ()
    updated = [f"what it leaves in `{name}`" for slot, name in enumerate(input_names(f._body, call)) if slot in slots]
    is_bitwise = any(operands_of(node, BITCAST) for node in postorder([call.trace.program]))

    with torch.inference_mode(False), torch.enable_grad():
        trial = _Trial(
            args, kwargs, captured, [tensor.requires_grad for tensor in given], [inputs[slot] for slot in slots]
        )
        if not any(trial.trained):
            trial = replace(trial, trained=[_is_differentiable(f, trial, n) for n in range(len(given))])
        try:
            usual = trial.reference(f, is_wide=False)
        except NotImplementedError:  # PyTorch lacks the operator at this dtype
            usual = None
        exact = usual if is_bitwise and usual else trial.reference(f, is_wide=True)
        derived = (
            trial.run(Op(f.reference, f._body.memory_limit), _as_given)
            if f._body.backward or f._caller.kernels.pairs
            else None
        )
        for layout, copy in [("", _as_given), *[(" on non-contiguous arguments", _strided)] * also_strided]:
            ours = trial.run(f, copy)
            subjects = [*(f"output {n}" for n in range(len(ours.outputs) - len(updated))), *updated]
            for n, output in enumerate(ours.outputs):
                subject = f"{f.__name__}: {subjects[n]}{layout}"
                require_close(subject, output, exact.outputs[n], usual.outputs[n] if usual else None)
            for n, (name, like) in enumerate(zip(names, given + captured, strict=True)):
                gradients = (results.gradients[n] if results else None for results in (ours, exact, usual, derived))
                _check_gradient(f"{f.__name__}: the gradient of {name}{layout}", like, *gradients)


def _is_differentiable(f: Op[..., Any], trial: _Trial, position: int) -> bool:
    tensor = tensors_of((trial.args, trial.kwargs))[position]
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return False
    try:
        replace(trial, trained=[n == position for n in range(len(trial.trained))]).reference(f, is_wide=True)
    except RuntimeError:  # as for the class weights of a loss
        return False
    return True


def _check_gradient(subject: str, like: torch.Tensor, *gradients: torch.Tensor | None) -> None:
    found, exact, usual, derived = gradients
    if found is None and exact is None:
        return
    found, exact = (torch.zeros_like(like, device="cpu") if g is None else g for g in (found, exact))
    # An untaken branch, or a norm at zero, is NaN in PyTorch. There the derived gradient is the rule.
    rule = found if derived is None else derived
    require_close(subject, found, exact.where(~exact.isnan() | ~widened(rule).isfinite(), rule.to(exact.dtype)), usual)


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
        weights = [_weights(out, _SEED + n) for n, out in enumerate(outputs) if out.requires_grad]
        weights = [copy(weight).to(weight) for weight in weights]
        found = torch.autograd.grad(live, wanted, weights, allow_unused=True)
    remaining = (None if gradient is None else gradient.cpu() for gradient in found)
    return _Results(
        [out.detach().cpu() for out in outputs], [next(remaining) if t.requires_grad else None for t in inputs]
    )


def _weights(output: torch.Tensor, seed: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(seed)
    real, imag = (torch.randn(output.shape, generator=generator).bfloat16().float() for _ in range(2))
    return (torch.complex(real, imag) if output.is_complex() else real).to(output)
