"""Finding a program's launch plan: in this process, on disk, or by compiling it."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

import torch

from opwright.compiler.tuning.policy import Policy
from opwright.compiler.tuning.requests import current_policy
from opwright.ir.definitions import Program
from opwright.ir.kernel.steps import Repeat
from opwright.ir.loops import trips
from opwright.ir.sizes import Sizes, SizeValues, Specialisations
from opwright.plan.layout import CallLayout, StrideClass, stride_class, stride_symbol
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
        classes, values = _classified([(tensor.shape, tensor.stride()) for tensor in tensors], values)
        on_host = frozenset(slot for slot, t in enumerate(tensors) if target.has_own_memory and t.is_cpu and not t.ndim)
        return Request(program, CallLayout(classes, into, on_host.difference(into)), target, current_policy()), values

    def of_trips(self, loop: Repeat, values: SizeValues) -> "list[tuple[Request, SizeValues]]":
        """For the body of one of this program's loops."""
        ranges = trips(loop.rows.evaluate(values), loop.step.evaluate(values))
        classes, values = _classified([tensor.sizes(values) for tensor in (*loop.results, *loop.operands)], values)
        layout = CallLayout(classes, tuple(range(len(loop.results))), loop.on_host, loop.stacked)
        return [(replace(self, program=loop.body, layout=layout), {**values, **own}) for own in ranges]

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


def _classified(layouts: Sequence[tuple[Any, Any]], values: SizeValues) -> tuple[tuple[StrideClass, ...], SizeValues]:
    """From each input's shape and strides to its class, and to the sizes with the strides added."""
    strides = {stride_symbol(slot, dim): n for slot, (_, own) in enumerate(layouts) for dim, n in enumerate(own)}
    return tuple(stride_class(*layout) for layout in layouts), {**values, **strides}


def _plain(value: Any) -> Any:
    return sorted(map(repr, value)) if isinstance(value, frozenset) else repr(value)
