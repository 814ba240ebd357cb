"""Lowering one square of results in AMX's eight registers: four for sums, and two for each operand."""

from itertools import product

from opwright.codegen.loop_ir import nodes as ir
from opwright.codegen.loop_ir.builder import Builder, literal
from opwright.codegen.lowering.scopes import FIRST, Scopes
from opwright.codegen.lowering.values import Values
from opwright.ir.expressions import NotNegative
from opwright.ir.index import Shape, index
from opwright.ir.index import product as product_of
from opwright.ir.kernel.buckets import TILE_SIDE
from opwright.ir.kernel.nodes import MatrixProduct, PaddedStage, StageLoad, TileSums
from opwright.ir.primitives import add, mul

_CORNERS = list(product((0, 1), repeat=2))
_LEFT, _RIGHT = (4, 5), (6, 7)


def lower_tile_sums(sums: TileSums, scopes: Scopes, values: Values) -> None:
    build, uniform = scopes.current.builder, values.indices.uniform
    assert isinstance(sums.body, MatrixProduct)
    build.function.uses_tile_registers = True

    def address(stage: PaddedStage, corner: Shape, row: int, column: int) -> ir.Address:
        """Of a square in the stage's last two dimensions."""
        place = (*corner[:-2], corner[-2] + row * TILE_SIDE, corner[-1] + column * TILE_SIDE)
        memory, offset = values.access.place(stage, place, FIRST)
        return ir.Address(memory, uniform(offset), uniform(stage.shape[-1]))

    corner = tuple(index(axis) * 2 * TILE_SIDE for axis in sums.over)
    results = [address(sums, corner, *square) for square in _CORNERS]
    build.block += (ir.LoadTile(number, None) for number in range(len(results)))
    with build.when(values.of(NotNegative.build(index(sums.along) - 1), FIRST)[0]) as later:
        later.block += (ir.LoadTile(*pair) for pair in enumerate(results))

    operands = {}
    for load, numbers, down in zip(sums.body.registers, (_LEFT, _RIGHT), (1, 0), strict=True):
        assert isinstance(load, StageLoad) and isinstance(load.stage, PaddedStage)
        stage = load.stage
        for n, number in enumerate(numbers):
            operands[number] = (
                address(stage, load.indices, n * down, n * (1 - down)),
                uniform(product_of(stage.shape[1:])),
            )

    def load_operand(inner: Builder, step: ir.Register, number: int) -> None:
        first, distance = operands.pop(number)
        offset = inner.index(add, first.offset, inner.index(mul, step, distance))
        inner.block.append(ir.LoadTile(number, ir.Address(first.memory, offset, first.stride)))

    with build.loop(literal(0), uniform(sums.steps), literal(1)) as (inner, step):
        for number, (row, column) in enumerate(_CORNERS):  # each load as late as it can be: tiles are not renamed
            for operand in filter(operands.__contains__, (_LEFT[row], _RIGHT[column])):
                load_operand(inner, step, operand)
            inner.block.append(ir.MultiplyTiles(sums.body.instruction, number, _LEFT[row], _RIGHT[column]))
    build.block += (ir.StoreTile(*pair) for pair in enumerate(results))
