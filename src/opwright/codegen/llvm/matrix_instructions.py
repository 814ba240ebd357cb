"""The CPUs' dot products, and AMX, as LLVM intrinsics."""

from opwright.codegen.llvm.text import LlvmWriter, vector_of
from opwright.ir.kernel.buckets import TILE_SIDE
from opwright.ir.kernel.products import terms_in_word
from opwright.matrix_instructions import MatrixInstruction, Operand

_ELEMENTS = {Operand.INT8: "i8", Operand.UINT8: "i8", Operand.INT16: "i16", Operand.BFLOAT16: "bfloat"}
# The palette, and then the bytes in a row and the rows of each of eight registers, in tables that have room for 16.
_TILE_SHAPES = bytes([1, *[0] * 15, *[4 * TILE_SIDE, 0] * 8, *[0] * 16, *[TILE_SIDE] * 8, *[0] * 8])


def dot_product(out: LlvmWriter, instruction: MatrixInstruction, sums: str, *words: str) -> str:
    lanes, element, count = instruction.lanes, _ELEMENTS[instruction.left], terms_in_word(instruction)
    result = vector_of("float" if element == "bfloat" else "i32", lanes)
    whole, kind = vector_of("i32", lanes), vector_of(element, lanes * count)
    if out.target.is_x86 and element == "i8":  # the spelling before LLVM 22, which later releases still read
        kind = whole
    operands = [f"{kind} {out.value(f'bitcast {whole} {word} to {kind}')}" for word in words]
    if instruction.accumulates:
        return out.call(instruction.spelling, result, f"{result} {sums}", *operands)
    return out.value(f"add {result} {sums}, {out.call(instruction.spelling, result, *operands)}")


def configure_tiles(out: LlvmWriter) -> None:
    items = ", ".join(f"i8 {byte}" for byte in _TILE_SHAPES)
    out.declarations["tile_shapes"] = f"@tile_shapes = private constant [64 x i8] [{items}], align 64"
    out.call("llvm.x86.ldtilecfg", "void", "ptr @tile_shapes")


def release_tiles(out: LlvmWriter) -> None:
    """Or the system would save their 8 KiB at each switch of threads."""
    out.call("llvm.x86.tilerelease", "void")
