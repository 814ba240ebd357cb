"""Compiling one case and judging it. A bug can kill the process that does this, so `checker.py` keeps it apart."""

from contextlib import nullcontext
from unittest import mock

from fuzz.cases import GAIN, quietly, repeated
from fuzz.guards import guarded, laid_out
from fuzz.reference import Reference, derivatives

import opwright as ow
from opwright.backends.cpu.launch import Cpu
from opwright.compiler.tuning.requests import random_schedules
from opwright.ops.copies import copy_of


def faults_of(case, device):
    at_start = case.seed % 4 == 3

    def allocator(shape, strides, dtype):
        return lambda: guarded(shape, strides, dtype, at_start)

    op = ow.op(case.body(in_place=True))
    guarding = mock.patch.object(Cpu, "allocator", staticmethod(allocator))
    schedules = random_schedules(case.schedules) if case.schedules else nullcontext()
    with guarding, schedules, quietly():
        faults = _compare(op, case, device, at_start)
        if case.growth and not faults:
            faults = [f"after growing, {fault}" for fault in _compare(op, case.grown(), device, at_start)]
    return faults


def _compare(op, case, device, at_start):
    pairs = zip(case.tensors(), case.arguments, strict=True)
    tensors = [repeated(laid_out(values, argument.layout, device, at_start), argument) for values, argument in pairs]

    def call(*given):
        """What is written is a copy, so that it is no leaf, and its memory can be written."""
        room = (lambda t: guarded(t.shape, t.stride(), t.dtype, at_start).copy_(t)) if device == "cpu" else copy_of
        return op(*(room(tensor) if n in case.written() else tensor for n, tensor in enumerate(given)), GAIN)

    try:
        case.body()(*case.tensors(), GAIN)
    except (RuntimeError, IndexError, ValueError) as refusal:  # the grown sizes do not suit it
        if device == "cuda":
            return []  # a failed check would end this process's use of the GPU
        try:
            call(*tensors)
        except (RuntimeError, IndexError, ValueError):
            return []
        return [f"it ran, though PyTorch refuses: {refusal}"]
    case, reference = _with_reference(case)
    launches, layout = ow.cache_info().launches, case.arguments[-1].layout
    levels = derivatives(case, call, tensors, lambda t: laid_out(t, layout, device, at_start))
    fresh = [
        out for n, out in zip(case.outputs, levels[0], strict=True) if n not in case.versions() or not case.written()
    ]
    if ow.cache_info().launches == launches and any(output.numel() for output in fresh):
        return ["no kernel was launched"]
    return reference.faults(levels)


def _with_reference(case):
    """PyTorch lacks some second derivatives, and refuses a few gradients, such as that of a scatter of too much."""
    try:
        return case, Reference(case)
    except RuntimeError:
        if not case.order:
            raise
        return _with_reference(case._replace(order=case.order - 1))
