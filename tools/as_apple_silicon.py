"""A pytest plug-in for Linux aarch64, under which kernels are Mach-O code for an Apple M1.

That tries all of a Mac's path but its C library, its loader and its rules for executable memory.
"""

from functools import cache

from opwright.backends.cpu import detection, jit

_MACH_O = bytes.fromhex("cffaedfe")


def pytest_configure():
    llvm, link = detection.llvm_binding(), jit._link

    def no_features():
        raise RuntimeError("failed to get host cpu features.")

    def link_mach_o(code):
        assert code.startswith(_MACH_O)
        return link(code)

    llvm.get_process_triple = lambda: "arm64-apple-darwin23.0.0"
    llvm.get_host_cpu_name, llvm.get_host_cpu_features = lambda: "apple-m1", no_features
    jit._jit = cache(lambda: llvm.create_lljit_compiler(jit._machine(detection.host_target()), use_jit_link=True))
    jit._link = link_mach_o
