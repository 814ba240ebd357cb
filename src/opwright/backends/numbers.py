"""The structure of numbers that a C kernel takes last. `codegen/c/abi.py` gives its layout."""

import ctypes
import struct
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from opwright.backends.interface import AddressIn, FloatIn, Invoke
from opwright.ir.definitions import local_nodes
from opwright.ir.dtypes import FLOAT32, FLOAT64
from opwright.ir.expressions import Expr, Scalar, operands_of
from opwright.ir.interpreter import evaluate
from opwright.ir.primitives import CAST
from opwright.ir.sizes import SizeValues
from opwright.runtime.launch_plan import CKernel, KernelLaunch


def c_kernel(kernel: KernelLaunch) -> CKernel:
    assert isinstance(kernel.code, CKernel)
    return kernel.code


def number_fields(kernel: KernelLaunch, values: SizeValues) -> tuple[str, list[Any]]:
    """A format for `struct`, and the arguments of an `Invoke` that packs it. The buffers' offsets are left out."""
    by_value = c_kernel(kernel).by_value
    codes = ["8s"] * len(by_value)
    arguments: list[Any] = [
        Invoke(ctypes.string_at, AddressIn(slot), kernel.buffers[slot].dtype.size) for slot in by_value
    ]
    for expr in kernel.scalars:
        inner = operands_of(expr, CAST)[0] if expr.dtype is FLOAT32 and operands_of(expr, CAST) else expr
        if isinstance(inner, Scalar):
            codes.append("d" if expr.dtype is FLOAT64 else "f4x")
            arguments.append(FloatIn(inner.slot))
            continue
        codes.append("8s")
        slots = [node.slot for node in local_nodes([expr]) if isinstance(node, Scalar)]
        bits_of, pack = _evaluator(expr, slots, values), struct.Struct(f"{len(slots)}d").pack
        arguments.append(Invoke(bits_of, Invoke(pack, *map(FloatIn, slots))) if slots else bits_of(b""))
    integers = [integer.evaluate(values) for integer in (*kernel.integers, kernel.tasks)]
    sizes = struct.pack(f"{len(integers)}q", *integers)
    return "".join([*codes, f"{len(sizes)}s"]), [*arguments, sizes]


def _evaluator(expr: Expr, slots: Sequence[int], values: SizeValues) -> Callable[[bytes], bytes]:
    @lru_cache(maxsize=8)
    def bits_of(floats: bytes) -> bytes:  # as bytes, 0.0 differs from -0.0
        given = dict(zip(map(Scalar, slots), np.frombuffer(floats, np.float64), strict=True))
        return evaluate(expr, {**values, **given}).tobytes()

    return bits_of
