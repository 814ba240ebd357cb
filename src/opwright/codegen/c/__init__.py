"""The loop IR printed as OpenCL C or CUDA C."""

from opwright.codegen.c.kernel import CKernel, emit_c, program_text

__all__ = ["CKernel", "emit_c", "program_text"]
