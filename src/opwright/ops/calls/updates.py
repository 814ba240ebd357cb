"""Running a call that writes to its inputs, by PyTorch's rules for versions, leaves and views.

| The call | How it runs |
|---|---|
| On plain tensors | Its kernels write in place. Autograd is then told of each write that it records. |
| Traced by PyTorch, with no gradient | As the mutating operator `opwright::update` |
| Any other | As a pure program, whose results are then copied over the inputs |
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from operator import itemgetter
from typing import Any

import torch

from opwright.ir.definitions import Input, Program
from opwright.ops.calls.autograd import OpwrightOp, apply, keep_for_backward
from opwright.ops.calls.execution import LIBRARY, as_text, instance_of, require_storage
from opwright.ops.calls.instance import Flags, Instance, Tensors
from opwright.ops.calls.sharing import may_share_version, twins_of
from opwright.ops.overlap import check_distinct_elements, overlapping_pairs
from opwright.ops.tensor_kinds import is_ordinary, is_plain, shared_device
from opwright.torch_internals import bare_apply, is_transforming, private, view_base
from opwright.trace.updates import Updates, Visibility

Run = Callable[..., Tensors]  # from the floats and the inputs to the tensors in the body's result

LIBRARY.define(
    "update(str program, SymInt[] sizes, float[] floats, int[] slots, Tensor(a!)[] written, Tensor[] others) -> ()"
)

_REMEDY = "Call the op under torch.no_grad(), or give it a clone."


def updater(
    updates: Updates, instance: Instance, inputs: Tensors, adapted: Callable[[Instance], Instance] = lambda same: same
) -> Run:
    """For tensors like these, in the present mode of autograd. `adapted` may add inputs to a program that is traced."""
    wanted = tuple(tensor.requires_grad and torch.is_grad_enabled() for tensor in inputs)
    differentiable = adapted(instance).differentiable(wanted)
    recorded = {
        position: slot
        for position, (slot, visibility) in enumerate(zip(updates.slots, updates.visibilities, strict=True))
        if visibility is Visibility.RECORDED and (wanted[slot] or differentiable[position])
    }
    for slot in updates.slots:
        _check_writable(inputs[slot])
    call, device = _Call(updates, recorded, wanted, any(differentiable)), shared_device(inputs)
    is_pure = is_transforming() or torch.compiler.is_exporting()
    is_traced = private("dispatch_modes")() or not all(map(is_plain, inputs))
    if not is_pure and not is_traced and all(map(is_ordinary, inputs)):
        return _in_place(call, instance, inputs)
    is_pure |= call.is_training or bool(recorded) or any(inputs[slot].device != device for slot in updates.slots)
    if is_pure or not is_traced or any(map(private("is_legacy_batched"), inputs)):
        return lambda floats, *tensors: _by_copying(call, adapted(instance), floats, tensors)
    return lambda floats, *tensors: _as_operator(updates, adapted(instance.updating(updates)), floats, tensors)


def in_place_instance(updates: Updates, instance: Instance, inputs: Tensors) -> Instance:
    """A number on the host reaches a device by value, so its new value is a result like any other."""
    device = shared_device(inputs)
    return instance.updating(updates, tuple(slot if inputs[slot].device == device else None for slot in updates.slots))


@dataclass(frozen=True)
class _Call:
    updates: Updates
    recorded: dict[int, int]  # the outputs that become part of their inputs' history, and those inputs
    wanted: Flags  # the inputs' gradients
    is_training: bool


def _check_writable(tensor: torch.Tensor) -> None:
    check_distinct_elements(tensor)
    if tensor.is_inference() and not torch.is_inference_mode_enabled():
        raise RuntimeError(
            "Inplace update to inference tensor outside InferenceMode is not allowed. "
            "Call the op under torch.inference_mode(), or give it a clone."
        )


def _check_history_can_change(tensor: torch.Tensor) -> None:
    """PyTorch would find these only after the kernels had written."""
    base = view_base(tensor)
    if base is not None and private("view_origin")(tensor).name != "DEFAULT":
        raise RuntimeError(
            "an op would modify inplace a view that autograd cannot follow: one made under no_grad or inference mode, "
            f"by an autograd function, or as one of several, as by unbind. {_REMEDY}"
        )
    if tensor.requires_grad and (tensor if base is None else base).is_leaf:
        subject = "a leaf" if base is None else "a view of a leaf"
        raise RuntimeError(f"{subject} Variable that requires grad is being used in an in-place operation. {_REMEDY}")


def _in_place(call: _Call, instance: Instance, inputs: Tensors) -> Run:
    updates, recorded = call.updates, call.recorded
    training = instance.training(call.wanted) if call.is_training else None
    require_storage(inputs)
    forward = in_place_instance(updates, training.forward if training else instance, inputs)
    launch, count_writes = forward.launcher(inputs), private("increment_versions")
    counted = _getter(_counted_slots(updates, inputs))
    on_host = [(position, slot) for position, slot in enumerate(updates.slots) if forward.into[position] is None]
    results = _getter(updates.returned)

    def write(floats: Sequence[float], *tensors: torch.Tensor) -> Tensors:
        count_writes(counted(tensors))  # first, since a kernel that fails may have written
        outputs = launch(floats, *tensors)
        for position, slot in on_host:
            tensors[slot].data.copy_(outputs[position])
            outputs = (*outputs[:position], tensors[slot], *outputs[position + 1 :])
        return results(outputs) if is_plain_call else outputs

    if is_plain_call := not training and not recorded:
        return write

    def record(floats: Sequence[float], *tensors: torch.Tensor) -> Tensors:
        for slot in recorded.values():
            _check_history_can_change(tensors[slot])
        if training:
            copied = may_share_version(tensors, updates.slots).intersection(training.kept)
            olds = [tensor.clone() if slot in copied else tensor for slot, tensor in enumerate(tensors)]
            outputs = _train((training, len(updates.slots), lambda: write(floats, *tensors)), floats, *olds)
        else:
            outputs = write(floats, *tensors)
        for position, slot in recorded.items():
            _rebase(tensors[slot], outputs[position] if training else None)
        return updates.results(outputs, tensors)

    return record


def _counted_slots(updates: Updates, inputs: Tensors) -> list[int]:
    """A twin may have a version of its own."""
    twins = twins_of(inputs, updates.slots)
    pairs = zip(updates.slots, updates.visibilities, strict=True)
    firsts = {twins.get(slot, slot) for slot, visibility in pairs if visibility is not Visibility.UNSEEN}
    return [slot for slot in range(len(inputs)) if twins.get(slot, slot) in firsts]


def _getter(positions: Sequence[int]) -> Callable[[Any], tuple[Any, ...]]:
    if len(positions) > 1:
        return itemgetter(*positions)
    return itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


class OpwrightUpdate(OpwrightOp):
    """To autograd it is the pure program, applied to the old values."""

    @staticmethod
    def forward(ctx: Any, call: Any, floats: Sequence[float], *olds: torch.Tensor) -> Tensors:
        training, count, write = call
        results = write()
        aliases = [tensor.detach() for tensor in results[:count]]
        return keep_for_backward(ctx, training, floats, olds, (*aliases, *results[count:]))


class OpwrightWrite(torch.autograd.Function):
    """`target.copy_(new)`, where the kernels have done the copying. With one result, the target may be a view."""

    @staticmethod
    def forward(ctx: Any, target: torch.Tensor, new: torch.Tensor | None) -> torch.Tensor:
        ctx.mark_dirty(target)
        return target

    @staticmethod
    def backward(ctx: Any, cotangent: torch.Tensor) -> Any:
        of_target, of_new = ctx.needs_input_grad
        return cotangent.new_zeros(()).expand_as(cotangent) if of_target else None, cotangent if of_new else None


_train, _rebase = bare_apply(OpwrightUpdate), bare_apply(OpwrightWrite)


def _by_copying(call: _Call, instance: Instance, floats: Sequence[float], tensors: Tensors) -> Tensors:
    updates = call.updates
    for slot in call.recorded.values():
        _check_history_can_change(tensors[slot])
    copied = may_share_version(tensors, updates.slots)
    if not is_transforming() and not torch.compiler.is_exporting():  # which save every input
        copied.intersection_update(instance.training(call.wanted).kept if call.is_training else ())
    # Inductor takes a `clone` out, and backward would read the new values. Our own copy stays, but may save its input.
    olds = [apply(instance.copying(n), (), [t.clone()])[0] if n in copied else t for n, t in enumerate(tensors)]
    outputs = apply(instance, floats, olds)
    for slot, visibility, new in zip(updates.slots, updates.visibilities, outputs, strict=False):
        (tensors[slot] if visibility is Visibility.RECORDED else tensors[slot].detach()).copy_(new)
    return updates.results(outputs, tensors)


def _as_operator(updates: Updates, instance: Instance, floats: Sequence[float], tensors: Tensors) -> Tensors:
    """PyTorch can functionalise no operator that returns a list, so the results are written arguments too."""
    count, slots = len(updates.slots), set(updates.slots)
    written = [tensors[slot] for slot in updates.slots]
    fresh = instance.empty_outputs(tensors, shared_device(tensors), count)
    others = [tensor for slot, tensor in enumerate(tensors) if slot not in slots]
    with torch.no_grad():
        torch.ops.opwright.update(*as_text(instance), list(floats), updates.slots, [*written, *fresh], others)
    pairs = zip(written, updates.visibilities, strict=True)
    private("increment_versions")([tensor for tensor, visibility in pairs if visibility is not Visibility.UNSEEN])
    return updates.results([*written, *fresh], tensors)


@lru_cache(maxsize=1024)
def _writing_all(instance: Instance, slots: tuple[int, ...]) -> tuple[Instance, set[int]]:
    """With one more input for each output that is not an update. The set is of the inputs that it reads."""
    program = instance.program
    fresh = enumerate(program.outputs[len(slots) :], len(program.inputs))
    extra = [Input(slot, output.shape, output.dtype) for slot, output in fresh]
    program = Program((*program.inputs, *extra), program.outputs, program.budget, program.layouts)
    read = {tensor.slot for tensor in program.definitions if isinstance(tensor, Input)}
    return Instance(program, instance.values, (*slots, *(tensor.slot for tensor in extra))), read


def _update(text: str, sizes: list[int], floats: list[float], slots: list[int], written: Any, others: Any) -> None:
    """As with any operator, every argument is read as it was before the call."""
    instance, read = _writing_all(instance_of(text, sizes), tuple(slots))
    extra = range(len(slots) + len(others), len(written) + len(others))
    targets, remaining = dict(zip([*slots, *extra], written, strict=True)), iter(others)
    tensors = [targets[slot] if slot in targets else next(remaining) for slot in range(len(written) + len(others))]
    require_storage(tensors)
    for _, slot in list(overlapping_pairs(tensors, targets.keys())):
        if slot in targets:
            raise RuntimeError(
                "this graph holds an op that updates two tensors, which overlap now and did not when it was traced. "
                "Call the op outside the graph."
            )
        if slot in read:
            tensors[slot] = tensors[slot].clone()
    instance.launcher(tensors)(floats, *tensors)


LIBRARY.impl("update", _update, "CompositeExplicitAutograd")
LIBRARY.impl("update", lambda *arguments: None, "Meta")
