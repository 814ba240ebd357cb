"""A pure function of tensors as a kernel of the device, with PyTorch's rules for layouts and for writing."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from opwright.backends.opencl.memory import HANDLE_SHIFT
from opwright.backends.opencl.tensors import allocator, is_dense
from opwright.errors import TraceError
from opwright.ocl import writes
from opwright.ocl.arguments.integers import extracted, restored
from opwright.ocl.arguments.placement import device_of
from opwright.ocl.arguments.schemas import Place, argument_at
from opwright.ocl.plans import Args, Kwargs, Plan, by_floats, planned
from opwright.ops import overlap
from opwright.ops.fused import Fused, Prepared
from opwright.trace.trees import TENSOR, leaves_of, tensors_of, tree_map, unflatten

CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class ResultOrder(Enum):
    """Of the results."""

    CONTIGUOUS = auto()
    IMAGE = auto()  # channels last if an argument is
    OWN = auto()  # as the function lays them out, unless the first operand is contiguous
    ELEMENTWISE = auto()  # like the operands, and the function does not look at their shapes


class _OtherShape(Exception):
    """A result does not fit the tensor that it should be written to."""


@dataclass(frozen=True, eq=False)
class Compiled:
    """Call it as you would `function`. The flat result `k` is written over the argument at `writes[k]`, if any."""

    function: Callable[..., Any]
    layout: ResultOrder = ResultOrder.CONTIGUOUS
    writes: Sequence[Place | None] = ()
    resizes: bool = False  # the written tensors, as `out=` does
    mark_integers: Callable[[Args, Kwargs], tuple[Args, Kwargs]] | None = None
    otherwise: Callable[[str, Args, Kwargs], Any] | None = None  # takes a call that cannot be traced, and the reason

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.call(*args, **kwargs)

    @cached_property
    def call(self) -> Callable[..., Any]:
        return planned(self.plan)

    @cached_property
    def _fused(self) -> Fused:
        return Fused(self._body, stores_anything=True)

    def plan(self, args: Args, kwargs: Kwargs) -> Plan:
        plan, holds_for = self._guarded_plan(args, kwargs)
        return by_floats(self._guarded_plan, (plan, holds_for)) if holds_for else plan

    def _guarded_plan(self, args: Args, kwargs: Kwargs) -> tuple[Plan, Any]:
        tensors, targets = tensors_of((args, kwargs)), self._targets(args, kwargs)
        device = device_of(tensors, targets)
        if not tensors and kwargs.get("device") is not None:
            device = torch.device("ocl", kwargs["device"].index or 0)
        for target in targets:
            overlap.check_distinct_elements(target)
        attempts = [self.mark_integers(args, kwargs)] if self.mark_integers else []
        for attempt in (*attempts, (args, kwargs)):
            try:
                return self._launching(*attempt, tensors, device)
            except _OtherShape as error:
                # A float may decide a shape, as the end of a range does, so this holds for these floats alone.
                given = [leaf for leaf in leaves_of((args, kwargs)) if type(leaf) is float]
                return self._resizing(*error.args), given.__eq__ if given else None
            except TraceError as error:
                if self.otherwise is None:
                    raise
                reason, otherwise = str(error), self.otherwise
        return (lambda floats, tensors, args, kwargs: otherwise(reason, args, kwargs)), None

    def _launching(self, args: Args, kwargs: Kwargs, tensors: list[Tensor], device: torch.device) -> tuple[Plan, Any]:
        into = [None if place is None else _flat_position(place, args, kwargs) for place in self.writes]
        allocate = None
        if self.layout is ResultOrder.ELEMENTWISE and (model := _shared_layout(tensors)) is not None:
            # Seen as vectors, operands of every rank and memory format share one trace and one kernel.
            count, shape, strides = model.numel(), model.shape, model.stride()
            args, kwargs = tree_map(lambda x: _as_vector(x) if isinstance(x, Tensor) and x.ndim else x, (args, kwargs))

            def allocate(own: Sequence[int], steps: Sequence[int], dtype: torch.dtype) -> Callable[[], Tensor]:
                return allocator(*((shape, strides) if own == (count,) else (own, steps)), dtype, device.index)

        image_rank = max(
            (t.ndim for t in tensors if self.layout is ResultOrder.IMAGE and is_channels_last(t)), default=0
        )
        is_free = self.layout is ResultOrder.ELEMENTWISE or (
            self.layout is ResultOrder.OWN and not tensors[0].is_contiguous()
        )
        tree, constants, sizes = extracted((args, kwargs))
        prepared = self._fused.prepare(
            (*tree, constants, sizes, None if is_free else image_rank), device, into, allocate
        )
        plan = _running(prepared, constants, sizes)
        if (positions := [position for position in into if position is not None]) and len(tensors) > 1:
            plan = self._without_overlap(plan, positions)
        holds_for = prepared.holds_for
        return plan, holds_for and (lambda floats: holds_for([*floats, *constants]))

    def _body(
        self, args: Args, kwargs: Kwargs, floats: list[float], sizes: list[Tensor], image_rank: int | None
    ) -> Any:
        """Results of `image_rank` dimensions get channels last, and others are contiguous. None leaves them be."""
        args, kwargs = restored((args, kwargs), floats, sizes)
        result = self.function(*args, **kwargs)
        places = iter(self.writes)
        targets = [None if place is None else argument_at(place, args, kwargs) for place in self.writes]
        pairs = [(x, target) for x, target in zip(tensors_of(result), targets, strict=False) if target is not None]
        for value, target in pairs:
            writes.check_cast(value.dtype, target.dtype)
        if any(value.shape != target.shape for value, target in pairs):
            raise _OtherShape([[int(size) for size in value.shape] for value, _ in pairs])

        def finished(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            if (place := next(places, None)) is not None:
                return value.to(argument_at(place, args, kwargs).dtype)
            if image_rank is None:
                return value
            if image_rank and value.ndim == image_rank:
                return value.movedim(1, -1).contiguous().movedim(-1, 1)
            return value.contiguous()

        return tree_map(finished, result if isinstance(result, Tensor) else tuple(result))

    def _targets(self, args: Args, kwargs: Kwargs) -> list[Tensor]:
        return [argument_at(place, args, kwargs) for place in self.writes if place is not None]

    def _resizing(self, shapes: list[list[int]]) -> Plan:
        def resize(floats: list[float], tensors: list[Tensor], args: Args, kwargs: Kwargs) -> Any:
            for target, shape in zip(self._targets(args, kwargs), shapes, strict=True):
                is_read = sum(tensor is target for tensor in tensors) > 1 or not self.resizes
                if is_read and list(target.shape) != shape:
                    raise RuntimeError(
                        f"output with shape {list(target.shape)} doesn't match the broadcast shape {shape}"
                    )
                writes.resize_output(target, shape)
            return self.call(*args, **kwargs)

        return resize

    def _without_overlap(self, plan: Plan, targets: list[int]) -> Plan:
        def checked(floats: list[float], tensors: list[Tensor], args: Args, kwargs: Kwargs) -> Any:
            if len({tensor.data_ptr() >> HANDLE_SHIFT for tensor in tensors}) == len(tensors):
                return plan(floats, tensors, args, kwargs)
            sources = [n for n in range(len(tensors)) if n not in targets]
            pairs = [(j, n) for j in targets for n in sources if overlap.may_overlap(tensors[j], tensors[n])]
            if not pairs:
                return plan(floats, tensors, args, kwargs)
            for j, n in pairs:
                overlap.check_no_partial_overlap(tensors[j], tensors[n])
            shared, positions = {n for _, n in pairs}, itertools.count()
            args, kwargs = tree_map(
                lambda x: x.clone() if isinstance(x, Tensor) and next(positions) in shared else x, (args, kwargs)
            )
            return self.call(*args, **kwargs)

        return checked


def _running(prepared: Prepared, constants: list[float], sizes: list[Tensor]) -> Plan:
    launch, result = prepared.launch, prepared.result
    if result == TENSOR and not constants and not sizes:
        return lambda floats, tensors, args, kwargs: launch(floats, *tensors)[0]
    if result == TENSOR:
        return lambda floats, tensors, args, kwargs: launch(floats + constants, *tensors, *sizes)[0]
    if all(item == TENSOR for item in result[2]):
        return lambda floats, tensors, args, kwargs: launch(floats + constants, *tensors, *sizes)
    return lambda floats, tensors, args, kwargs: unflatten(
        result, iter(launch(floats + constants, *tensors, *sizes)), iter(())
    )


def _flat_position(place: Place, args: Args, kwargs: Kwargs) -> int:
    values = [*args, *kwargs.values()]
    return len(tensors_of(values[: place if isinstance(place, int) else len(args) + list(kwargs).index(place)]))


def _shared_layout(tensors: list[Tensor]) -> Tensor | None:
    """A tensor whose dense layout all have, bar the 0-d ones."""
    shaped = [tensor for tensor in tensors if tensor.ndim]
    layouts = {(t.shape, *(step for size, step in zip(t.shape, t.stride(), strict=True) if size > 1)) for t in shaped}
    return shaped[0] if len(layouts) == 1 and is_dense(shaped[0].shape, shaped[0].stride()) else None


def _as_vector(tensor: Tensor) -> Tensor:
    return tensor.detach().as_strided((tensor.numel(),), (1,))


def is_channels_last(tensor: Tensor) -> bool:
    memory_format = CHANNELS_LAST.get(tensor.ndim)
    return (
        memory_format is not None and not tensor.is_contiguous() and tensor.is_contiguous(memory_format=memory_format)
    )
