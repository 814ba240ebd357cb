"""The buffers of a plan, as they are given out to definitions."""

from dataclasses import dataclass

from opwright.ir.definitions import Definition, Program
from opwright.ir.index import ONE, Index, Shape, total
from opwright.ir.kernel.nodes import Buffer
from opwright.plan.layout import CallLayout, Orders, dense_strides, input_strides


@dataclass(frozen=True)
class Allocation:
    buffer: Buffer
    shape: Shape
    strides: Shape


class Buffers:
    """Slots are numbered in order of allocation: inputs first, then outputs, then temporaries."""

    def __init__(self, program: Program, layout: CallLayout) -> None:
        self.orders = Orders(program, layout.classes)
        self.allocations: dict[Definition, Allocation] = {}
        for tensor in program.inputs:
            self.allocate(tensor, tensor.shape, input_strides(tensor, layout.classes[tensor.slot]))

    def __contains__(self, tensor: Definition) -> bool:
        return tensor in self.allocations

    def __getitem__(self, tensor: Definition) -> Buffer:
        return self.allocations[tensor].buffer

    def allocate(self, tensor: Definition, shape: Shape, strides: Shape) -> None:
        layout = tuple(pair for pair in zip(shape, strides, strict=True) if pair[0] is not ONE)
        self.allocations[tensor] = Allocation(Buffer(len(self.allocations), tensor.dtype, layout), shape, strides)

    def strides(self, tensor: Definition) -> Shape:
        """Those that it has, or would be given."""
        if tensor in self:
            return self.allocations[tensor].strides
        return dense_strides(tensor.shape, self.orders.of(tensor))

    def offset(self, tensor: Definition, indices: Shape) -> Index:
        return total(position * stride for position, stride in zip(indices, self.strides(tensor), strict=True))
