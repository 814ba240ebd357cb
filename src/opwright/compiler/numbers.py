"""The structure of numbers that a C kernel takes last. `codegen/c/kernel.py` gives its layout."""

import ctypes
import struct
from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np

from opwright.compiler.executable import CompiledKernel
from opwright.compiler.script import Script
from opwright.ir.definitions import local_nodes
from opwright.ir.dtypes import FLOAT32, FLOAT64
from opwright.ir.expressions import Expr, Scalar, operands_of
from opwright.ir.interpreter import evaluate
from opwright.ir.primitives import CAST
from opwright.ir.sizes import SizeValues


def number_fields(script: Script, kernel: CompiledKernel, values: SizeValues) -> tuple[str, list[str]]:
    """A format for `struct`, and the text of each argument. The buffers' offsets are left to the caller."""
    function = kernel.function
    codes, arguments = [], []
    for slot in kernel.c.by_value:
        codes.append("8s")
        arguments.append(f"{script.name(ctypes.string_at)}(t{slot}.data_ptr(), {function.buffers[slot].dtype.size})")
    for expr in function.scalars:
        inner = operands_of(expr, CAST)[0] if expr.dtype is FLOAT32 and operands_of(expr, CAST) else expr
        if isinstance(inner, Scalar):
            codes.append("d" if expr.dtype is FLOAT64 else "f4x")
            arguments.append(f"floats[{inner.slot}]")
            continue
        codes.append("8s")
        slots = [node.slot for node in local_nodes([expr]) if isinstance(node, Scalar)]
        bits_of = _evaluator(expr, slots, values)
        pack = script.name(struct.Struct(f"{len(slots)}d").pack)
        given = ", ".join(f"floats[{slot}]" for slot in slots)
        arguments.append(f"{script.name(bits_of)}({pack}({given}))" if slots else script.name(bits_of(b"")))
    integers = [integer.evaluate(values) for integer in (*function.integers, function.tasks)]
    sizes = struct.pack(f"{len(integers)}q", *integers)
    return "".join([*codes, f"{len(sizes)}s"]), [*arguments, script.name(sizes)]


def _evaluator(expr: Expr, slots: Sequence[int], values: SizeValues) -> Callable[[bytes], bytes]:
    @lru_cache(maxsize=8)
    def bits_of(floats: bytes) -> bytes:  # as bytes, 0.0 differs from -0.0
        given = dict(zip(map(Scalar, slots), np.frombuffer(floats, np.float64), strict=True))
        return evaluate(expr, {**values, **given}).tobytes()

    return bits_of
