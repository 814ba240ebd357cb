"""How tensors lie in memory: classes of input strides, and the order chosen for everything computed."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from opwright.ir.definitions import Define, Definition, Input, Load, Opaque, Program, Scan, local_nodes
from opwright.ir.expressions import TRUE, operands_of
from opwright.ir.index import ONE, ZERO, Shape, Size, axes_of, index
from opwright.ir.kernel.steps import Strided
from opwright.ir.primitives import row_major

Order = tuple[int, ...]  # dimensions, outermost first
_LARGEST_FIXED_STRIDE = 4


class Stride(Enum):
    DENSE = auto()  # it continues the previous dimension
    ANY = auto()


# For each dimension that moves through memory, innermost first: the dimension, and its stride or the kind of stride.
# A dimension that is left out has stride zero.
StrideClass = tuple[tuple[int, int | Stride], ...]


@dataclass(frozen=True)
class CallLayout:
    """How the tensors of a call lie in memory."""

    classes: tuple[StrideClass, ...]
    into: tuple[int | None, ...] = ()  # for the leading outputs, the input that each is written over
    on_host: frozenset[int] = frozenset()  # inputs of one element that reach a device by value
    stacked: tuple[
        int | None, ...
    ] = ()  # in a loop's body, the dimension along which an output is a piece of its input
    places: tuple[Strided, ...] = ()  # in a sweep's assignment, exactly where each input and then each output lies


def stride_class(shape: Sequence[Any], strides: Sequence[Any]) -> StrideClass:
    moving = sorted((stride, -dim) for dim, stride in enumerate(strides) if shape[dim] > 1 and stride != 0)
    classes: list[tuple[int, int | Stride]] = []
    dense = None
    for stride, negated in moving:
        fixed = dense is None and stride <= _LARGEST_FIXED_STRIDE
        classes.append((-negated, int(stride) if fixed else Stride.DENSE if stride == dense else Stride.ANY))
        dense = stride * shape[-negated]
    return tuple(classes)


def stride_symbol(slot: int, dim: int) -> Size:
    return Size(f"stride{slot}_{dim}")


def input_strides(tensor: Input, classes: StrideClass) -> Shape:
    strides = [ZERO] * len(tensor.shape)
    dense = ONE
    for dim, kind in classes:
        strides[dim] = index(kind if isinstance(kind, int) else stride_symbol(tensor.slot, dim))
        if kind is Stride.DENSE:
            strides[dim] = dense
        dense = strides[dim] * tensor.shape[dim]
    return tuple(strides)


def dense_strides(shape: Shape, order: Order) -> Shape:
    strides = [ONE] * len(shape)
    step = ONE
    for dim in reversed(order):
        strides[dim] = step
        step = step * (ONE if shape[dim] is ZERO else shape[dim])
    return tuple(strides)


class Orders:
    """As in PyTorch, a pointwise result is laid out like the first operand that spans it."""

    def __init__(self, program: Program, classes: Sequence[StrideClass]) -> None:
        self._program = program
        self._known: dict[Definition, Order] = {}
        for tensor, own in zip(program.inputs, classes, strict=False):
            moving = tuple(dim for dim, _ in reversed(own))
            if len(moving) == sum(extent is not ONE for extent in tensor.shape):
                self._known[tensor] = moving
        for definition in program.definitions:
            if not isinstance(definition, Input) and (order := self._inherited(definition)) is not None:
                self._known[definition] = order

    def of(self, definition: Definition) -> Order:
        """Dimensions of extent 1 keep their places, and the others are arranged around them."""
        moving = iter(self._known.get(definition, _moving(definition)))
        return tuple(dim if extent is ONE else next(moving) for dim, extent in enumerate(definition.shape))

    def output_strides(self) -> list[Shape]:
        program = self._program
        models = [
            output if slot is None else program.inputs[slot]
            for output, slot in zip(program.outputs, program.layouts, strict=True)
        ]
        return [dense_strides(model.shape, self.of(model)) for model in models]

    def _inherited(self, definition: Definition) -> Order | None:
        if isinstance(definition, Scan | Opaque):
            return _moving(definition)
        if not isinstance(definition, Define):
            return self._known.get(definition.sources[0])
        if definition.is_reduction or any(operands_of(node, row_major) for node in local_nodes([definition.body])):
            return _moving(definition)
        orders = (self._through(load, definition) for load in definition.loads if load.source in self._known)
        return next((order for order in orders if order is not None), None)

    def _through(self, load: Load, definition: Definition) -> Order | None:
        dims = {axis: dim for dim, axis in enumerate(axes_of(definition.shape))}
        order = [dim for d in self._known[load.source] for dim in sorted(dims[axis] for axis in load.indices[d].axes)]
        if sorted(order) == list(_moving(definition)):
            return tuple(order) if load.mask is TRUE else _moving(definition)
        return _moving(definition) if set(order) == set(_moving(definition)) else None


def _moving(definition: Definition) -> Order:
    return tuple(dim for dim, extent in enumerate(definition.shape) if extent is not ONE)
