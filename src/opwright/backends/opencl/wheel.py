"""Making PyPI's build of PoCL work on processors that are newer than it is.

Its LLVM 14 calls such a processor "generic", which its own Clang then refuses, and it has no setting to say otherwise.
The name is a string that the driver's device record points to, so the pointer is moved to a name that Clang knows.
"""

import contextlib
import ctypes
import platform
import struct
from functools import cache
from typing import Any

_VERSION = "PoCL 3.0-rc2"  # this one build, whose record is larger than the bytes searched
_SEARCHED_BYTES = 1024
_UNKNOWN = b"generic\0"
_KNOWN = {16: b"skylake-avx512", 8: b"haswell", 4: b"x86-64"}  # by the floats in a vector


@cache
def name_the_cpu(device: Any) -> str:
    """The name that was given, if one was needed."""
    if _VERSION not in device.platform.version or platform.machine() != "x86_64":
        return ""
    name = _KNOWN.get(device.native_vector_width_float, b"x86-64")
    # Read through the file, where a word that is not a pointer gives an error instead of a fault.
    with contextlib.suppress(OSError), open("/proc/self/mem", "rb", buffering=0) as memory:

        def read(address: int, count: int) -> bytes:
            with contextlib.suppress(OSError, OverflowError, ValueError):
                memory.seek(address)
                return memory.read(count)
            return b""

        for n, (word,) in enumerate(struct.iter_unpack("P", read(device.int_ptr, _SEARCHED_BYTES))):
            if read(word, len(_UNKNOWN)) == _UNKNOWN:
                duplicate = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)(("strdup", ctypes.CDLL(None)))
                ctypes.c_void_p.from_address(device.int_ptr + 8 * n).value = duplicate(name)
                return name.decode()
    return ""
