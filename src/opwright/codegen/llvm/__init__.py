"""The loop IR printed as LLVM IR."""

from opwright.codegen.llvm.module import ENTRY, NO_STORAGE, OUT_OF_MEMORY, PARALLEL_FOR, emit_llvm

__all__ = ["ENTRY", "NO_STORAGE", "OUT_OF_MEMORY", "PARALLEL_FOR", "emit_llvm"]
