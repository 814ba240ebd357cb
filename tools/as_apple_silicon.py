"""A pytest plug-in for Linux aarch64, under which kernels are Mach-O code for an Apple M1.

That tries all of a Mac's path but its C library, its loader, its unwinder and its rules for executable memory.
"""

from opwright import host, torch_internals
from opwright.backends.cpu import detection, jit

_MACH_O = bytes.fromhex("cffaedfe")
# Nothing else can be linked, and macOS has all of these.
_IN_LIBC = "malloc free memcpy memmove memset bzero".split()
_IN_LIBM = "sin sinf cos cosf tan tanf fmod fmodf hypot hypotf j0 j1 y0 y1".split()


def pytest_configure():
    llvm, link = detection.llvm_binding(), jit._link

    def no_features():
        raise RuntimeError("failed to get host cpu features.")

    def link_mach_o(code):
        assert code.startswith(_MACH_O)
        return link(code)

    llvm.get_process_triple = lambda: "arm64-apple-darwin23.0.0"
    llvm.get_host_cpu_name, llvm.get_host_cpu_features = lambda: "apple-m1", no_features
    # Mach-O's symbols start with an underscore, which a Mac's linker adds and this one does not.
    symbols = {f"_{name}": host.address_in("libc.so.6", name) for name in _IN_LIBC}
    symbols |= {f"_{name}": host.address_in("libm.so.6", name) for name in _IN_LIBM}
    symbols[f"_{jit.PARALLEL_FOR}"] = torch_internals.c_function_address(jit.PARALLEL_FOR)
    host.c_functions, jit.ENTRY, jit._link = lambda: symbols, f"_{jit.ENTRY}", link_mach_o
