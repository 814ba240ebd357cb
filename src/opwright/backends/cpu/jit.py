"""Compiling LLVM IR for this machine, and linking it to PyTorch's thread pool."""

import ctypes
import itertools
from collections.abc import Callable
from functools import cache
from typing import Any

from opwright import host, torch_internals
from opwright.backends.cpu.detection import host_features, llvm_binding
from opwright.backends.cpu.forks import release_threads_at_forks
from opwright.codegen.llvm.abi import ENTRY, PARALLEL_FOR
from opwright.runtime import disk_cache
from opwright.runtime.counters import COUNTERS
from opwright.target import Target

Entry = Callable[[bytes], int]

_OPTIMISATION = "sroa, instcombine, simplifycfg; O2"  # part of the cache key: change it with `_optimised`
_loaded: dict[str, tuple[Entry, Any]] = {}  # the second item keeps the code mapped
_library_numbers = itertools.count()


def load_kernel(source: str, target: Target) -> Entry:
    """The key is the generated code itself, so no change to an op or to the compiler can find a stale entry."""
    machine = target.triple, target.cpu, *sorted(target.features)
    key = disk_cache.key_of(source, *machine, str(llvm_binding().llvm_version_info), _OPTIMISATION)
    if key not in _loaded:
        code = disk_cache.load(key)
        if code is None:
            code = _machine(target).emit_object(_optimised(source, target))
            disk_cache.save(key, code)
            COUNTERS.compiles += 1
        else:
            COUNTERS.disk_hits += 1
        _loaded[key] = _link(code)
    return _loaded[key][0]


def assembly(source: str, target: Target) -> str:
    return _machine(target).emit_assembly(_optimised(source, target))


@cache
def _machine(target: Target) -> Any:
    llvm = llvm_binding()
    absent = set(host_features()) - target.features if target.cpu == llvm.get_host_cpu_name() else ()
    features = ",".join([*(f"+{name}" for name in sorted(target.features)), *(f"-{name}" for name in sorted(absent))])
    family = llvm.Target.from_triple(target.triple)
    return family.create_target_machine(target.cpu, features, opt=2, reloc="pic", codemodel=host.CODE_MODEL)


def _optimised(source: str, target: Target) -> Any:
    """The lowering has already hoisted, shared and unrolled, so LLVM's full pipeline would only add time."""
    llvm, machine = llvm_binding(), _machine(target)
    module = llvm.parse_assembly(source, llvm.create_context())
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return module


@cache
def _jit() -> Any:
    release_threads_at_forks()
    return llvm_binding().create_lljit_compiler(use_jit_link=host.HAS_JIT_LINK)


def _link(code: bytes) -> tuple[Entry, Any]:
    builder = llvm_binding().JITLibraryBuilder().add_object_img(code).add_current_process()
    builder.import_symbol(PARALLEL_FOR, torch_internals.c_function_address(PARALLEL_FOR)).export_symbol(ENTRY)
    for name, address in host.c_functions().items():
        builder.import_symbol(name, address)
    library = builder.link(_jit(), f"kernel{next(_library_numbers)}")
    return ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_char_p)(library[ENTRY]), library
