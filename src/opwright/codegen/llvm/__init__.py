"""The loop IR printed as LLVM IR."""

from opwright.codegen.llvm.module import ENTRY, OUT_OF_MEMORY, PARALLEL_FOR, emit_llvm

__all__ = ["ENTRY", "OUT_OF_MEMORY", "PARALLEL_FOR", "emit_llvm"]
