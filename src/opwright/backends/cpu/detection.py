"""What LLVM says of this machine."""

import os
from functools import cache
from typing import Any

import torch

from opwright import config, host
from opwright.backends.verdicts import Subject
from opwright.errors import OpwrightError
from opwright.target import Library, Target


@cache
def llvm_binding() -> Any:
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding


def host_features() -> dict[str, bool]:
    try:
        return llvm_binding().get_host_cpu_features()
    except RuntimeError:  # as on Apple silicon, where the CPU's name implies them
        return {}


def subject() -> Subject:
    llvm = llvm_binding()
    name = f"{llvm.get_host_cpu_name()} ({llvm.get_process_triple()}){', kept to AVX2' * config.keeps_to_avx2()}"
    return Subject(name, f"LLVM {'.'.join(map(str, llvm.llvm_version_info))}")


@cache
def host_target() -> Target:
    """This machine, or the lesser x86 level named by `OPWRIGHT_CPU`."""
    llvm = llvm_binding()
    cpu, features = llvm.get_host_cpu_name(), {name for name, present in host_features().items() if present}
    if config.keeps_to_avx2():
        if "avx2" not in features:
            raise OpwrightError("OPWRIGHT_CPU asks for AVX2, which this CPU lacks. Unset it.")
        cpu, features = "x86-64-v3", {name for name in features if not name.startswith(("avx512", "avx10", "amx"))}
    libraries = frozenset([Library.CONVOLUTIONS] * torch.backends.mkldnn.is_available())
    triple, cores = llvm.get_process_triple(), os.cpu_count() or 1
    return Target(triple, cpu, frozenset(features), cores, caches=host.caches(), libraries=libraries)
