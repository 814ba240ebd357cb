"""The spelling of types and constants, and a writer that names results."""

import struct
from typing import Any

from opwright.ir.dtypes import BOOL, FLOAT32, FLOAT64, DType
from opwright.target import Target

# The narrower floats are only ever moved or converted, so they are held as their bits.
_FLOATS = {FLOAT32: ("float", "f32"), FLOAT64: ("double", "f64")}


def type_of(dtype: DType, lanes: int = 1) -> str:
    scalar = "i1" if dtype is BOOL else _FLOATS[dtype][0] if dtype in _FLOATS else f"i{8 * dtype.size}"
    return vector_of(scalar, lanes)


def vector_of(scalar: str, lanes: int) -> str:
    return scalar if lanes == 1 else f"<{lanes} x {scalar}>"


def suffix_of(dtype: DType, lanes: int) -> str:
    """As in the name of an overloaded intrinsic."""
    scalar = _FLOATS[dtype][1] if dtype in _FLOATS else type_of(dtype)
    return scalar if lanes == 1 else f"v{lanes}{scalar}"


def constant(dtype: DType, items: tuple[Any, ...]) -> str:
    texts = [_scalar(dtype, item) for item in items]
    if len(texts) == 1:
        return texts[0]
    scalar = type_of(dtype)
    if len(set(texts)) == 1:
        return f"splat ({scalar} {texts[0]})"
    return f"<{', '.join(f'{scalar} {text}' for text in texts)}>"


def _scalar(dtype: DType, value: Any) -> str:
    if dtype is BOOL:
        return "true" if value else "false"
    if dtype.compute is not dtype:
        value = dtype.to_bits(dtype.convert(value))
    elif dtype.is_float:
        return f"0x{struct.pack('>d', value).hex()}"
    half = 1 << (8 * dtype.size - 1)
    return str((int(value) + half) % (2 * half) - half)


class LlvmWriter:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.lines: list[str] = []
        self.declarations: dict[str, str] = {}
        self._count = 0

    def fresh(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def line(self, text: str) -> None:
        self.lines.append(f"  {text}")

    def label(self, name: str) -> None:
        self.lines.append(f"{name}:")

    def value(self, instruction: str) -> str:
        name = self.fresh("%v")
        self.lines.append(f"  {name} = {instruction}")
        return name

    def call(self, name: str, result: str, *arguments: str, flags: str = "") -> str:
        """Each argument is its type followed by its value."""
        types = [text[: text.index(">") + 1] if text[0] == "<" else text.split()[0] for text in arguments]
        self.declarations[name] = f"declare {result} @{name}({', '.join(types)})"
        text = f"call {flags}{result} @{name}({', '.join(arguments)})"
        if result != "void":
            return self.value(text)
        self.line(text)
        return ""

    def shuffle(self, scalar: str, lanes: int, sources: list[str], picks: list[int]) -> str:
        """Any of the widths may be one, and is then a scalar."""
        if lanes == 1:
            if len(picks) == 1:
                return sources[picks[0]]
            sources = [self.value(f"insertelement <1 x {scalar}> poison, {scalar} {s}, i32 0") for s in sources]
        vector = f"<{lanes} x {scalar}>"
        if len(picks) == 1:
            return self.value(f"extractelement {vector} {sources[picks[0] // lanes]}, i32 {picks[0] % lanes}")
        first, second = [*sources, "poison"][:2]
        order = ", ".join(f"i32 {pick}" for pick in picks)
        return self.value(f"shufflevector {vector} {first}, {vector} {second}, <{len(picks)} x i32> <{order}>")
