"""The instructions that add up products of narrow operands. Each takes its terms packed into words of 32 bits."""

from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto


class Unit(Enum):
    """What one instruction computes."""

    LANES = auto()  # a dot product of one word by one word, in each lane of a vector
    TILES = auto()  # 16 x 16 results over 16 words, in registers that are loaded from memory
    WARP = auto()  # 16 x 8 results over 8 words, spread over the registers of 32 work-items


class Operand(StrEnum):
    """The values are the names of the types that hold them."""

    INT8 = "int8"
    UINT8 = "uint8"
    INT16 = "int16"
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    TF32 = "float32"


@dataclass(frozen=True)
class MatrixInstruction:
    """Its sums have 32 bits. Those of integers wrap."""

    name: str  # also that of its case in the self-test, and so stored in verdicts
    unit: Unit
    left: Operand
    right: Operand
    spelling: str  # an LLVM intrinsic, or PTX's shape and types
    features: tuple[str, ...] = ()  # LLVM's names for what a CPU needs
    lanes: int = 16
    accumulates: bool = field(default=True, kw_only=True)  # or else an addition follows it
    is_proven: bool = field(default=False, kw_only=True)  # it has passed the self-test on hardware of our own

    def __str__(self) -> str:
        return self.name


_I8, _U8, _I16, _F16, _BF16, _TF32 = Operand

MMA_TF32 = MatrixInstruction("mma: tf32", Unit.WARP, _TF32, _TF32, "m16n8k8.row.col.f32.tf32.tf32.f32")
ON_CUDA = (
    MMA_TF32,
    MatrixInstruction("mma: float16", Unit.WARP, _F16, _F16, "m16n8k16.row.col.f32.f16.f16.f32"),
    MatrixInstruction("mma: bfloat16", Unit.WARP, _BF16, _BF16, "m16n8k16.row.col.f32.bf16.bf16.f32"),
)


def _amx(left: Operand, right: Operand, mnemonic: str, feature: str) -> MatrixInstruction:
    name = f"amx: {left}" + f" by {right}" * (left is not right)
    return MatrixInstruction(name, Unit.TILES, left, right, f"llvm.x86.{mnemonic}", ("amx-tile", feature))


def _neon(operand: Operand, intrinsic: str, feature: str) -> MatrixInstruction:
    spelling = f"llvm.aarch64.neon.{intrinsic}"
    return MatrixInstruction(f"neon: {operand}", Unit.LANES, operand, operand, spelling, (feature,), 4)


# The fastest first.
ON_CPUS = (
    _amx(_I8, _I8, "tdpbssd", "amx-int8"),
    _amx(_I8, _U8, "tdpbsud", "amx-int8"),
    _amx(_U8, _I8, "tdpbusd", "amx-int8"),
    _amx(_U8, _U8, "tdpbuud", "amx-int8"),
    _amx(_BF16, _BF16, "tdpbf16ps", "amx-bf16"),
    _amx(_F16, _F16, "tdpfp16ps", "amx-fp16"),
    MatrixInstruction("avx512: vnni", Unit.LANES, _U8, _I8, "llvm.x86.avx512.vpdpbusd.512", ("avx512vnni",)),
    MatrixInstruction(
        "avx512: bfloat16", Unit.LANES, _BF16, _BF16, "llvm.x86.avx512bf16.dpbf16ps.512", ("avx512bf16",)
    ),
    MatrixInstruction("avx2: vnni", Unit.LANES, _U8, _I8, "llvm.x86.avx512.vpdpbusd.256", ("avxvnni",), 8),
    MatrixInstruction(
        "avx2: int16", Unit.LANES, _I16, _I16, "llvm.x86.avx2.pmadd.wd", ("avx2",), 8, accumulates=False, is_proven=True
    ),
    _neon(_I8, "sdot.v4i32.v16i8", "dotprod"),
    _neon(_U8, "udot.v4i32.v16i8", "dotprod"),
    _neon(_BF16, "bfdot.v4f32.v8bf16", "bf16"),
)
