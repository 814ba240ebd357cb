"""Finding a program's launch plan: in this process, on disk, or by compiling it."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

import torch

from opwright.compiler.tuning.policy import Policy
from opwright.compiler.tuning.requests import current_policy
from opwright.ir.definitions import Program
from opwright.ir.sizes import Sizes, SizeValues, Specialisations
from opwright.plan.layout import CallLayout, stride_class, stride_symbol
from opwright.runtime import memo
from opwright.runtime.launch_plan import LaunchPlan
from opwright.target import Target

if TYPE_CHECKING:
    from opwright.compiler.executable import Executable


@dataclass(frozen=True)
class Request:
    """All that a launch plan depends on, but for sizes."""

    program: Program
    layout: CallLayout
    target: Target
    policy: Policy

    @staticmethod
    def of(
        program: Program,
        values: SizeValues,
        tensors: Sequence[torch.Tensor],
        target: Target,
        into: tuple[int | None, ...] = (),
    ) -> "tuple[Request, SizeValues]":
        """For tensors that lie in memory as these do. Their strides are added to the sizes."""
        values = dict(values)
        for slot, tensor in enumerate(tensors):
            values.update((stride_symbol(slot, dim), stride) for dim, stride in enumerate(tensor.stride()))
        classes = tuple(stride_class(tensor.shape, tensor.stride()) for tensor in tensors)
        on_host = frozenset(slot for slot, t in enumerate(tensors) if target.has_own_memory and t.is_cpu and not t.ndim)
        return Request(program, CallLayout(classes, into, on_host), target, current_policy()), values

    def launch_plan(self, values: SizeValues) -> LaunchPlan:
        return _launch_plans(self).get(values)

    def compile(self, sizes: Sizes) -> "Executable":
        from opwright.compiler.executable import compile_program  # a process that finds its plans never needs it

        return compile_program(self.program, self.layout, sizes, self.target, self.policy)

    def _description(self) -> list[str]:
        records = json.dumps([asdict(self.layout), asdict(self.target)], default=_plain)
        return ["launch plan", memo.fingerprint(self.program), records, self.policy.fingerprint]


@lru_cache(maxsize=2048)
def _launch_plans(request: Request) -> Specialisations[LaunchPlan]:
    return Specialisations(partial(memo.remembered, request._description(), lambda s: request.compile(s).launch_plan))


def _plain(value: Any) -> Any:
    return sorted(value) if isinstance(value, frozenset) else repr(value)
