"""What a kernel's parameters are, as its compiler sees them, and which Python values fit them."""

import numbers
import re
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from opwright.backends.opencl import drivers

# For each C type, its `struct` code and the dtypes whose memory it may point to.
_TYPES: dict[str, tuple[str, tuple[torch.dtype, ...]]] = {
    "float": ("f", (torch.float32, torch.complex64)),
    "double": ("d", (torch.float64, torch.complex128)),
    "half": ("e", (torch.float16,)),
    "bool": ("?", (torch.bool,)),
    "char": ("b", (torch.int8, torch.uint8, torch.bool)),
    "uchar": ("B", (torch.uint8, torch.int8, torch.bool)),
    "short": ("h", (torch.int16, torch.uint16)),
    "ushort": ("H", (torch.uint16, torch.int16, torch.bfloat16, torch.float16)),
    "int": ("i", (torch.int32, torch.uint32)),
    "uint": ("I", (torch.uint32, torch.int32)),
    "long": ("q", (torch.int64, torch.uint64)),
    "ulong": ("Q", (torch.uint64, torch.int64)),
}
_TYPE = re.compile(rf"({'|'.join(_TYPES)})(2|3|4|8|16)?")
_NUMBERS: Any = (int, float, numbers.Real, np.bool_)  # the first two only for speed
_SUBSCRIPT = r"\[(?:[^][]|\[[^][]*\])*\]"


@dataclass(frozen=True)
class Parameter:
    name: str
    declared: str  # the type, as the source has it
    space: str  # global, constant or local for a pointer, and otherwise private
    element: str | None  # a key of _TYPES, or None for a struct or void
    lanes: int
    struct_bytes: int  # zero if unknown
    is_const: bool
    is_assigned: bool  # the source is seen to write through it; it may also do so unseen

    def __str__(self) -> str:
        space = "" if self.space == "private" else f"__{self.space} {'const ' * self.is_const}"
        return f"{space}{self.declared} {self.name}"

    @property
    def takes_tensor(self) -> bool:
        return self.space in ("global", "constant")

    @property
    def size(self) -> int:
        """Of one element, in bytes. A vector of three takes the room of four."""
        return struct.calcsize(f"={_TYPES[self.element][0]}") * (self.lanes + (self.lanes == 3)) if self.element else 1

    def check_tensor(self, value: Any) -> None:
        if not isinstance(value, torch.Tensor):
            raise TypeError(f"`{self}` takes a tensor, but got {type(value).__name__}.")
        if self.element and value.dtype not in (dtypes := _TYPES[self.element][1]):
            raise TypeError(f"`{self}` takes a tensor of {dtypes[0]}, but got {value.dtype}. Convert it with .to().")

    def local_bytes(self, count: Any) -> int:
        if not isinstance(count, numbers.Integral) or count < 1:
            raise TypeError(f"`{self}` takes a positive number of {'elements' if self.element else 'bytes'}.")
        return int(count) * self.size

    def packed(self, value: Any) -> bytes:
        if self.element is None:
            if not isinstance(value, bytes | np.void):
                raise TypeError(f"`{self}` takes bytes or a NumPy record, but got {type(value).__name__}.")
            data = value if isinstance(value, bytes) else value.tobytes()
            if not data or len(data) != self.struct_bytes:
                raise TypeError(f"`{self}` takes {self.struct_bytes} bytes, padding included, but got {len(data)}.")
            return data
        if self.lanes == 1:
            return self._number(self.element, value)
        if not isinstance(value, Sequence | np.ndarray) or len(value) != self.lanes:
            raise TypeError(f"`{self}` takes a sequence of {self.lanes} numbers.")
        return b"".join(self._number(self.element, item) for item in value).ljust(self.size, b"\0")

    def _number(self, element: str, value: Any) -> bytes:
        code = _TYPES[element][0]
        if not isinstance(value, _NUMBERS):
            remedy = " Pass .item(), or declare a pointer." if isinstance(value, torch.Tensor) else ""
            raise TypeError(f"`{self}` takes a number, but got {type(value).__name__}.{remedy}")
        if code not in "efd" and not isinstance(value, int) and not float(value).is_integer():
            raise TypeError(f"`{self}` takes a whole number, but got {value}. Round it, or declare a float.")
        try:
            return struct.pack(f"={code}", float(value) if code in "efd" else int(value))
        except (struct.error, OverflowError):
            raise OverflowError(f"{value} does not fit `{self}`. Declare a wider type.") from None


def parameters_of(kernel: Any, source: str, resolve: Callable[[str], tuple[str, int]]) -> tuple[Parameter, ...]:
    """`resolve` gives the built-in type behind a typedef, and its size."""
    cl = drivers.bindings()
    info, spaces, qualifiers = cl.kernel_arg_info, cl.kernel_arg_address_qualifier, cl.kernel_arg_type_qualifier
    code = re.sub(r"//[^\n]*|/\*.*?\*/", "", source, flags=re.S)
    own = re.search(rf"\b{kernel.function_name}\s*\(.*?(?=\b(?:__)?kernel\b|\Z)", code, re.S)
    parameters = []
    for n in range(kernel.num_args):
        name, declared = kernel.get_arg_info(n, info.NAME), kernel.get_arg_info(n, info.TYPE_NAME)
        space = spaces.to_string(kernel.get_arg_info(n, info.ADDRESS_QUALIFIER)).lower()
        if re.match(r"image\d\w*_t|sampler_t", declared):
            raise TypeError(f"`{declared} {name}` cannot be given a value: tensors are buffers. Use a pointer.")
        base = declared.rstrip("* ").replace("unsigned ", "u")
        base, size = (base, 0) if base == "void" or _TYPE.fullmatch(base) else resolve(base)
        found = _TYPE.fullmatch(base)
        is_const = space == "constant" or bool(kernel.get_arg_info(n, info.TYPE_QUALIFIER) & qualifiers.CONST)
        place = rf"(?:(?<![\w.>]){name}\s*{_SUBSCRIPT}|(?<=[;{{}})])\s*\*{name}\b(?!\+\+|--))"
        assignment = rf"{place}\s*(?:(?:[-+*/%&|^]|<<|>>)?=(?!=)|\+\+|--)|(?:\+\+|--){place}"
        is_assigned = not is_const and bool(own and re.search(assignment, own[0]))
        element, lanes = (found[1], int(found[2] or 1)) if found else (None, 1)
        parameters.append(Parameter(name, declared, space, element, lanes, size, is_const, is_assigned))
    return tuple(parameters)
