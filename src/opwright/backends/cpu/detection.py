"""What LLVM says of this machine."""

import os
from dataclasses import replace
from functools import cache
from typing import Any

import torch

from opwright import config, host, torch_internals
from opwright.backends.verdicts import Subject, proven
from opwright.errors import OpwrightError
from opwright.matrix_instructions import Unit
from opwright.target import Library, Target


@cache
def llvm_binding() -> Any:
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding


def host_features() -> dict[str, bool]:
    try:
        features = dict(llvm_binding().get_host_cpu_features())
    except RuntimeError:  # as on Apple silicon, where the CPU's name implies them
        features = {}
    if "avx2" not in features:  # LLVM does not look for ARM's dot products
        has = torch.cpu.get_capabilities()
        features |= {ours: True for ours, theirs in (("dotprod", "dot"), ("bf16", "bf16")) if has.get(theirs)}
    return features


def subject() -> Subject:
    llvm = llvm_binding()
    name = f"{llvm.get_host_cpu_name()} ({llvm.get_process_triple()}){', kept to AVX2' * config.keeps_to_avx2()}"
    return Subject(name, f"LLVM {'.'.join(map(str, llvm.llvm_version_info))}")


@cache
def host_target() -> Target:
    """This machine, or the lesser x86 level named by `OPWRIGHT_CPU`, with every instruction that it has."""
    llvm = llvm_binding()
    cpu, features = llvm.get_host_cpu_name(), {name for name, present in host_features().items() if present}
    if config.keeps_to_avx2():
        if "avx2" not in features:
            raise OpwrightError("OPWRIGHT_CPU asks for AVX2, which this CPU lacks. Unset it.")
        cpu, features = "x86-64-v3", {name for name in features if not name.startswith(("avx512", "avx10", "amx"))}
    libraries = frozenset([Library.CONVOLUTIONS] * torch.backends.mkldnn.is_available())
    triple, cores = llvm.get_process_triple(), os.cpu_count() or 1
    target = Target(triple, cpu, frozenset(features), cores, caches=host.caches(), libraries=libraries)
    return target.with_its_instructions()


def launching_target() -> Target:
    """With only the matrix instructions that have passed on real hardware, and that the system lets us use."""
    target = host_target()
    instructions = proven(target.matrix_instructions, subject)
    tiles = {each for each in instructions if each.unit is Unit.TILES}
    if tiles and not torch_internals.private("allow_amx")():
        instructions -= tiles
    return replace(target, matrix_instructions=instructions)
