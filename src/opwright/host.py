"""What the operating systems differ in. No other module asks which one it runs on."""

import contextlib
import ctypes
import errno
import mmap
import os
import platform
import shlex
import stat
import sys
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import torch

from opwright.target import Caches

T = TypeVar("T")

_IS_WINDOWS = sys.platform == "win32"

# The machine

HAS_HUGE_PAGES = hasattr(mmap, "MADV_HUGEPAGE")
_GLIBC_LEVEL3_CACHE_SIZE = 194


def is_x86() -> bool:
    return platform.machine().lower() in ("x86_64", "amd64")


@cache
def caches() -> Caches:
    """Of this machine's CPU. A size that is not reported keeps its default."""
    known, least, last = torch.cpu.get_capabilities(), Caches(), 0
    if sys.platform == "linux":
        with contextlib.suppress(OSError, ValueError):  # another C library
            last = os.sysconf(_GLIBC_LEVEL3_CACHE_SIZE)
    second = known.get("l2_cache_size") or least.second
    return Caches(known.get("l1d_cache_size") or least.first, second, max(last, second, least.last))


def ask_for_huge_pages(address: int, size: int) -> None:
    if sys.platform == "linux":
        skipped = -address % mmap.PAGESIZE
        _madvise()(address + skipped, size - skipped, mmap.MADV_HUGEPAGE)


@cache
def _madvise() -> Any:
    signature = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int)
    return signature(("madvise", ctypes.CDLL(None)))


def opencl_driver_advice() -> str:
    if sys.platform == "linux" and is_x86():
        on_cpu = 'run `pip install "opwright[pocl]"`'
    else:
        on_cpu = {
            "linux": "install your distribution's PoCL package",
            "win32": "install Intel's CPU Runtime for OpenCL",
        }.get(sys.platform, "install PoCL and pyopencl from conda-forge")
    return f"Install your GPU's OpenCL driver, or {on_cpu} for a driver that runs on the CPU."


# Processes


def at_fork(**handlers: Callable[[], object]) -> None:
    """`os.register_at_fork`, where there are forks."""
    if sys.platform != "win32":
        os.register_at_fork(**handlers)


def split_arguments(text: str) -> list[str]:
    """As a shell does. On Windows a backslash is part of a path, and escapes nothing."""
    words = shlex.shlex(text, posix=True)
    words.whitespace_split, words.commenters, words.escape = True, "", "" if _IS_WINDOWS else "\\"
    return list(words)


def is_closed_pipe(error: OSError) -> bool:
    """Of an error in writing to standard output. Windows reports an invalid argument."""
    return isinstance(error, BrokenPipeError) or (_IS_WINDOWS and error.errno == errno.EINVAL)


# Linking

# llvmlite has only LLVM's older linker for Windows. It may put code and constants more than 2 GiB apart.
HAS_JIT_LINK = not _IS_WINDOWS
CODE_MODEL = "small" if HAS_JIT_LINK else "jitdefault"
_MATHS = "sin cos tan fmod fma".split()


def library_file(name: str) -> str:
    return {"win32": f"{name}.dll", "darwin": f"lib{name}.dylib"}.get(sys.platform, f"lib{name}.so")


def address_in(library: str | Path, name: str) -> int:
    return ctypes.cast(getattr(ctypes.CDLL(str(library)), name), ctypes.c_void_p).value or 0


@cache
def c_functions() -> dict[str, int]:
    """Those that kernels call and that a search of the process by name would not find, or would find wrongly.

    A process on Windows holds several C libraries, each with its own heap, and the older ones have inexact maths.
    """
    if not _IS_WINDOWS:
        return {}
    names = {name: name for name in ("malloc", "free", *_MATHS, *(f"{name}f" for name in _MATHS))}
    names |= {"hypot": "_hypot", "hypotf": "_hypotf"}
    return {name: address_in("ucrtbase", exported) for name, exported in names.items()}


# Files

_PATIENCE_SECONDS = 2.0


def when_free(action: Callable[[], T], seconds: float = _PATIENCE_SECONDS) -> T:
    """Windows refuses to replace a file while a reader or a virus scanner has it open, and to open one meanwhile."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            return action()
        except PermissionError:
            if not _IS_WINDOWS or time.monotonic() >= deadline:
                raise
        time.sleep(0.005)


def is_in_use(error: OSError, path: Path) -> bool:
    """Whether `path` could not be replaced or removed only because it is open, as far as can be told."""
    return _IS_WINDOWS and isinstance(error, PermissionError) and path.is_file()


if sys.platform == "win32":
    import msvcrt

    import ntsecuritycon
    import pywintypes
    import win32api
    import win32file
    import win32security

    _SHARED = win32file.FILE_SHARE_READ | win32file.FILE_SHARE_WRITE | win32file.FILE_SHARE_DELETE
    _OWNER, _ACCESS_LIST = win32security.OWNER_SECURITY_INFORMATION, win32security.DACL_SECURITY_INFORMATION
    _WRITING = ntsecuritycon.FILE_WRITE_DATA | ntsecuritycon.FILE_APPEND_DATA | ntsecuritycon.GENERIC_WRITE
    _WRITING |= ntsecuritycon.GENERIC_ALL | ntsecuritycon.WRITE_DAC | ntsecuritycon.WRITE_OWNER
    _LIKE_ROOT = ("S-1-5-18", "S-1-5-32-544")  # the system and the administrators

    def create_private(path: Path) -> BinaryIO:
        """A new file that only this user can open, whatever its folder would hand down."""
        security = pywintypes.SECURITY_ATTRIBUTES()
        security.bInheritHandle = False
        security.SECURITY_DESCRIPTOR = win32security.ConvertStringSecurityDescriptorToSecurityDescriptor(
            f"O:{_user()}D:P(A;;FA;;;{_user()})", win32security.SDDL_REVISION_1
        )
        return open(_opened(path, win32file.GENERIC_WRITE, security, win32file.CREATE_NEW), "wb")

    def open_if_private(path: Path) -> BinaryIO | None:
        """None if another user could have written it."""
        file = open(_opened(path, win32file.GENERIC_READ, None, win32file.OPEN_EXISTING), "rb")  # noqa: SIM115
        with contextlib.suppress(pywintypes.error, NotImplementedError):  # no owners, or an unusual kind of rule
            handle = msvcrt.get_osfhandle(file.fileno())
            security = win32security.GetKernelObjectSecurity(handle, _OWNER | _ACCESS_LIST)
            rules = security.GetSecurityDescriptorDacl()  # without any, everyone may do anything
            if _owner(security) == _user() and rules is not None:
                writers = {
                    win32security.ConvertSidToStringSid(who)
                    for (kind, _), rights, *_, who in map(rules.GetAce, range(rules.GetAceCount()))
                    if kind != win32security.ACCESS_DENIED_ACE_TYPE and rights & _WRITING
                }
                if writers <= {_user(), *_LIKE_ROOT}:
                    return file
        file.close()
        return None

    def is_own_file(path: str | Path, status: os.stat_result) -> bool:
        try:
            return stat.S_ISREG(status.st_mode) and _owner(win32security.GetFileSecurity(str(path), _OWNER)) == _user()
        except pywintypes.error:
            return False

    def copy_permissions(source: Path, destination: Path) -> None:
        with contextlib.suppress(pywintypes.error):  # a file system without them
            security = win32security.GetFileSecurity(str(source), _ACCESS_LIST)
            win32security.SetFileSecurity(str(destination), _ACCESS_LIST, security)

    def _opened(path: Path, access: int, security: Any, creation: int) -> int:
        """Unlike `open`, it lets another process remove the file meanwhile."""
        try:
            handle = win32file.CreateFileW(str(path), access, _SHARED, security, creation, 0, None)
        except pywintypes.error as error:
            raise OSError(0, error.strerror, str(path), error.winerror) from None
        return msvcrt.open_osfhandle(handle.Detach(), os.O_NOINHERIT)

    def _owner(security: Any) -> str | None:
        owner = security.GetSecurityDescriptorOwner()
        return None if owner is None else win32security.ConvertSidToStringSid(owner)

    @cache
    def _user() -> str:
        token = win32security.OpenProcessToken(win32api.GetCurrentProcess(), win32security.TOKEN_QUERY)
        return win32security.ConvertSidToStringSid(win32security.GetTokenInformation(token, win32security.TokenUser)[0])

else:

    def create_private(path: Path) -> BinaryIO:
        """A new file that only this user can open."""
        return open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600))

    def open_if_private(path: Path) -> BinaryIO | None:
        """None if another user could have written it. A pipe in its place is not waited for."""
        file = open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK))  # noqa: SIM115
        status = os.fstat(file.fileno())
        if is_own_file(path, status) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            return file
        file.close()
        return None

    def is_own_file(path: str | Path, status: os.stat_result) -> bool:
        return stat.S_ISREG(status.st_mode) and status.st_uid == os.geteuid()

    def copy_permissions(source: Path, destination: Path) -> None:
        destination.chmod(source.stat().st_mode)
