"""The spelling of types and constants, and a writer that names results.

For a CPU driver a value of several lanes is one OpenCL vector, whose booleans are ints of all ones. For a GPU each lane
is a variable of its own. Either way a value is a tuple of pieces of one width.
"""

import math
import re
from typing import Any

from opwright.codegen.c.dialects import DIALECTS
from opwright.codegen.loop_ir.nodes import Literal, Register
from opwright.errors import OpwrightError
from opwright.ir.dtypes import BOOL, DTYPES, FLOAT32, FLOAT64, INT32, DType
from opwright.target import Target

Pieces = tuple[str, ...]


def unsigned(dtype: DType) -> DType:
    return DTYPES[f"uint{8 * dtype.size}"]


def signed(dtype: DType) -> DType:
    return INT32 if dtype is BOOL else DTYPES[f"int{8 * dtype.size}"]


class CWriter:
    def __init__(self, target: Target, shares_writes: bool = False) -> None:
        self.target = target
        self.shares_writes = shares_writes
        self.dialect = DIALECTS[target.language]
        self.lines: list[str] = []
        self.helpers: dict[str, str] = {}
        self.names: dict[object, Pieces] = {}
        self.depth = 1
        self._count = 0

    def width(self, lanes: int) -> int:
        return lanes if self.target.has_simd_registers else 1

    def type(self, dtype: DType, width: int = 1) -> str:
        if dtype is FLOAT64 and not self.target.has_float64:
            raise OpwrightError(
                f"{self.target.cpu} has no float64, which this operator needs. "
                "Convert its tensors with .float(), or run it on the CPU."
            )
        return (
            self.dialect.types[dtype]
            if width == 1
            else f"{self.dialect.types[INT32 if dtype is BOOL else dtype]}{width}"
        )

    def fresh(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def line(self, text: str) -> None:
        self.lines.append("  " * self.depth + text)

    def define(self, kind: str, text: str) -> str:
        name = self.fresh("v")
        self.line(f"const {kind} {name} = {text};")
        return name

    def helper(self, name: str, result: str, parameters: str, body: str) -> str:
        self.helpers[name] = f"FUNCTION {result} {name}({parameters}) {{ {body} }}"
        return name

    def pieces(self, value: Register) -> Pieces:
        if not isinstance(value, Literal):
            return self.names[value]
        if self.width(value.lanes) == 1:
            return tuple([self.constant(item, value.dtype) for item in value.items])
        return (self.vector(value.dtype, [self.constant(item, value.dtype) for item in value.items]),)

    def lanes(self, value: Register) -> Pieces:
        if isinstance(value, Literal):
            return tuple([self.constant(item, value.dtype) for item in value.items])
        pieces = self.names[value]
        return pieces if len(pieces) == value.lanes else tuple([f"{pieces[0]}.s{n:x}" for n in range(value.lanes)])

    def vector(self, dtype: DType, lanes: list[str]) -> str:
        """An OpenCL vector, from scalars."""
        listed = lanes[:1] if len(set(lanes)) == 1 else lanes
        if dtype is BOOL:
            listed = [lane if re.fullmatch(r"\w+\.s\w", lane) else f"-(int){lane}" for lane in listed]
        return f"({self.type(dtype, len(lanes))})({', '.join(listed)})"

    def spread(self, value: Any, dtype: DType, width: int) -> str:
        scalar = self.constant(value, dtype)
        return scalar if width == 1 else self.vector(dtype, [scalar] * width)

    def bitcast(self, text: str, dtype: DType, width: int = 1) -> str:
        return self.dialect.bitcast.format(type=self.type(dtype, width), x=text)

    def constant(self, value: Any, dtype: DType) -> str:
        if dtype is BOOL:
            return "true" if value else "false"
        if dtype.compute is not dtype:
            return self.constant(int(dtype.to_bits(dtype.convert(value))), unsigned(dtype))
        if dtype.is_float:
            number = dtype.convert(value)
            if not math.isfinite(number):
                return self.bitcast(self.constant(int(number.view(signed(dtype).name)), signed(dtype)), dtype)
            self.type(dtype)
            return f"({float(number)!r}{'f' * (dtype is FLOAT32)})"
        value, suffix = int(value), "U" * (dtype.kind == "u") + self.dialect.long_suffix * (dtype.size == 8)
        if dtype.size < 4:
            return f"(({self.type(dtype)}){value})"
        # C has no negative literals, and the least value has no positive twin.
        return f"({value + 1}{suffix} - 1)" if value < 0 else f"{value}{suffix}"
