"""Compiling CUDA C with NVIDIA's run-time compiler. It needs no GPU and no toolkit."""

from functools import cache
from typing import Any

from opwright.errors import OpwrightError
from opwright.runtime import disk_cache
from opwright.runtime.counters import COUNTERS

MISSING = 'CUDA kernels need cuda-bindings and NVRTC. Install them with: pip install "opwright[cuda]"'
# A multiply and an add are fused only where the source says so.
_OPTIONS = ("--std=c++17", "--fmad=false", "-w")


@cache
def _bindings() -> tuple[Any, tuple[int, int]]:
    try:
        from cuda.bindings import nvrtc

        return nvrtc, nvrtc.nvrtcVersion()[1:]
    except Exception as error:  # each release has its own type for a library that is not found
        raise OpwrightError(f"{MISSING} ({error})") from None


def version() -> tuple[int, int]:
    return _bindings()[1]


def cubin(source: str, architecture: str) -> bytes:
    """`architecture` is such as "sm_90"."""
    key = disk_cache.key_of(source, architecture, str(version()), *_OPTIONS)
    code = disk_cache.load(key)
    if code is None:
        code, _ = compile_with_log(source, architecture)
        disk_cache.save(key, code)
        COUNTERS.compiles += 1
    else:
        COUNTERS.disk_hits += 1
    return code


def compile_with_log(source: str, architecture: str, *options: str) -> tuple[bytes, str]:
    nvrtc = _bindings()[0]
    flags = [flag.encode() for flag in (f"--gpu-architecture={architecture}", *_OPTIONS, *options)]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, log)
        text = log.decode(errors="replace").rstrip("\0")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise OpwrightError(f"NVRTC could not compile a kernel for {architecture} ({status.name}).\n{text}")
        code = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, code)
        return bytes(code), text
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def architectures() -> list[int]:
    """Such as 90 for sm_90. There are none if NVRTC is not installed."""
    try:
        return list(_bindings()[0].nvrtcGetSupportedArchs()[1])
    except OpwrightError:
        return []
