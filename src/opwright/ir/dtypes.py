"""Element types."""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True, eq=False)
class DType:
    name: str  # PyTorch's name
    kind: str  # "b"ool, signed "i"nteger, "u"nsigned integer or "f"loat
    size: int  # in bytes

    def __repr__(self) -> str:
        return self.name

    @property
    def is_float(self) -> bool:
        return self.kind == "f"

    @property
    def is_integer(self) -> bool:
        return self.kind in "iu"

    @property
    def compute(self) -> "DType":
        """The type that arithmetic is done in: the 16-bit floats are only ever loaded, stored and cast."""
        return FLOAT32 if self.is_float and self.size == 2 else self

    @property
    def limits(self) -> tuple[float, float]:
        """The least and the greatest value."""
        if self.is_float:
            return -np.inf, np.inf
        if self is BOOL:
            return False, True
        info = np.iinfo(self.name)
        return info.min, info.max

    def convert(self, values: Any) -> np.ndarray:
        """Cast to this type in NumPy, which holds bfloat16 as float32 with the low bits rounded away."""
        with np.errstate(all="ignore"):
            if self is not BFLOAT16:
                return np.asarray(values).astype(self.name)
            wide = np.asarray(values).astype(np.float32)
            bits = wide.view(np.uint32)
            rounded = np.asarray((bits + (0x7FFF + (bits >> 16 & 1))) & 0xFFFF0000, np.uint32)
            return np.where(np.isnan(wide), wide, rounded.view(np.float32))


BOOL = DType("bool", "b", 1)
INT8, INT16, INT32, INT64 = (DType(f"int{8 * size}", "i", size) for size in (1, 2, 4, 8))
UINT8, UINT16, UINT32, UINT64 = (DType(f"uint{8 * size}", "u", size) for size in (1, 2, 4, 8))
FLOAT16, FLOAT32, FLOAT64 = (DType(f"float{8 * size}", "f", size) for size in (2, 4, 8))
BFLOAT16 = DType("bfloat16", "f", 2)

DTYPES = {value.name: value for value in list(globals().values()) if isinstance(value, DType)}
