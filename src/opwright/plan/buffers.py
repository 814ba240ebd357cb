"""The buffers of a plan, as they are given out to definitions."""

from dataclasses import replace

from opwright.ir.definitions import Definition, Program
from opwright.ir.index import ZERO, Index, Shape, total
from opwright.ir.kernel.nodes import Buffer
from opwright.ir.kernel.steps import Strided
from opwright.plan.layout import CallLayout, Orders, dense_strides, input_strides


class Buffers:
    """Slots are numbered in order of allocation: inputs first, then outputs, then temporaries."""

    def __init__(self, program: Program, layout: CallLayout) -> None:
        self.orders = Orders(program, layout.classes)
        self.slots: list[Strided] = []  # as each is allocated
        self.places: dict[Definition, Strided] = {}
        for tensor, place in zip(program.inputs, layout.places, strict=False):
            self.allocate(tensor, place.shape, place.strides, place.start)
        for tensor in () if layout.places else program.inputs:
            self.allocate(tensor, tensor.shape, input_strides(tensor, layout.classes[tensor.slot]))

    def __contains__(self, tensor: Definition) -> bool:
        return tensor in self.places

    def __getitem__(self, tensor: Definition) -> Buffer:
        return Buffer.of(self.slots[self.places[tensor].slot])

    def allocate(self, tensor: Definition, shape: Shape, strides: Shape, start: Index = ZERO) -> None:
        """With a `start`, the tensor is only a piece of what has this shape."""
        self.slots.append(Strided(len(self.slots), tensor.dtype, shape, strides))
        self.places[tensor] = replace(self.slots[-1], start=start)

    def place(self, tensor: Definition) -> Strided:
        """It is allocated now if it has not been."""
        if tensor not in self:
            self.allocate(tensor, tensor.shape, self.strides(tensor))
        return self.places[tensor]

    def strides(self, tensor: Definition) -> Shape:
        """Those that it has, or would be given."""
        return self.places[tensor].strides if tensor in self else dense_strides(tensor.shape, self.orders.of(tensor))

    def offset(self, tensor: Definition, indices: Shape) -> Index:
        offset = total(position * stride for position, stride in zip(indices, self.strides(tensor), strict=True))
        return offset + self.places[tensor].start if tensor in self else offset
