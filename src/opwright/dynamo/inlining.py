"""Making a user's op, which a graph holds as `opwright::run`, part of the region around it."""

from collections.abc import Sequence
from typing import Any

import torch

from opwright.ir.apply import apply, input_shapes
from opwright.ir.definitions import Definition, defined
from opwright.ir.dtypes import FLOAT32, FLOAT64
from opwright.ir.expressions import Expr, operands_of
from opwright.ir.index import index
from opwright.ir.node import postorder
from opwright.ir.primitives import cast, mul
from opwright.ops.calls.execution import instance_of
from opwright.trace.context import Unsupported
from opwright.trace.numbers import SymbolicNumber
from opwright.trace.symbolic import Cell, Symbolic
from opwright.trace.value import Value, scalar

RUN = torch.ops.opwright.run.default


def inline_program(text: str, sizes: Sequence[Any], floats: Sequence[Any], tensors: Sequence[Any]) -> list[Symbolic]:
    """`opwright::run` on symbolic tensors."""
    if not tensors:
        raise Unsupported("the op has no inputs")
    values = [tensor.cell.read() for tensor in tensors]
    context = values[0].context
    extents = [index(_symbol(size)) for size in sizes]
    if not all(context.at_least(extent, 2) for extent in extents):  # the IR needs sizes of 1 to be constants
        raise Unsupported("a size of the op is below 2")
    instance = instance_of(text, context.hints(extents))
    program = instance.program
    # A region stores whatever saves work, where the op's own plan would weigh time against memory.
    allowance = program.memory.allowance.evaluate(instance.values)
    if program.memory.limit is not None or any(
        d.numel.evaluate(instance.values) > allowance for d in program.definitions
    ):
        raise Unsupported("the op has a memory limit, or intermediates too large to store")

    given = dict(zip(instance.values, extents, strict=True))
    if not all(map(context.same_shape, (value.shape for value in values), input_shapes(program, given))):
        raise Unsupported("the op was traced for other shapes")
    inputs = [
        defined(value.definition.shape, cast(_as_loaded(value.definition), declared.dtype))
        for declared, value in zip(program.inputs, values, strict=True)
    ]
    outputs = apply(program, inputs, given, [scalar(_symbol(number), FLOAT64) for number in floats])
    pairs = zip(outputs, program.outputs, strict=True)
    return [Symbolic.of(Cell(Value(context, output, own.dtype)), tensors[0].device) for output, own in pairs]


def _as_loaded(operand: Definition) -> Expr:
    """The op's backward sums again, perhaps from a saved operand, so no sum may fuse with a product outside it.

    Adding -0.0 changes no number, and hides the product.
    """
    is_computed = operand.dtype in (FLOAT32, FLOAT64) and any(operands_of(node, mul) for node in postorder([operand]))
    return operand.element + -0.0 if is_computed else operand.element


def _symbol(number: Any) -> Any:
    return number.symbol if isinstance(number, SymbolicNumber) else number
