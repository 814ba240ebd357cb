"""Small programs at each stage of the compiler, for the tests of one pass."""

from dataclasses import dataclass

import torch

import opwright as ow
from opwright.compiler.plans import Request
from opwright.ir.definitions import Program
from opwright.ir.sizes import Sizes
from opwright.plan.layout import CallLayout
from opwright.plan.planner import plan
from opwright.schedule.context import ScheduleContext
from opwright.schedule.passes.normalise import normalise
from opwright.target import Target

AVX2 = Target("x86_64-unknown-linux-gnu", "x86-64-v3", frozenset({"avx2", "fma", "f16c"}), 2)


@dataclass
class Small:
    program: Program
    layout: CallLayout
    sizes: Sizes
    target: Target

    def of(self, derived):
        """Another program on the same sizes, with dense inputs."""
        tensors = [torch.empty([self.sizes.hint(n) for n in tensor.shape], device="meta") for tensor in derived.inputs]
        request, values = Request.of(derived, self.sizes.values, tensors, self.target)
        return Small(derived, request.layout, Sizes(values), self.target)

    def plan(self):
        return plan(self.program, self.layout, self.sizes, self.target)

    def kernels(self):
        """Normalised, as the scheduler takes them."""
        return [normalise(kernel, self.sizes, self.target) for kernel in self.plan().steps]

    def context(self):
        return ScheduleContext(self.sizes, self.target, self.plan().scratch_elements)

    def temporaries(self):
        return [[self.sizes.hint(extent) for extent in temporary.shape] for temporary in self.plan().temporaries]


def small(body, *args, target=AVX2, into=(), device="meta"):
    """An argument that is a tuple stands for a float32 tensor of that shape."""
    tensors = [torch.empty(arg, device=device) if isinstance(arg, tuple) else arg.to(device) for arg in args]
    instance = ow.op(body)._resolve(tensors, {}).instance
    request, values = Request.of(instance.program, instance.values, tensors, target, into)
    return Small(instance.program, request.layout, Sizes(values), target)
