"""How a kernel in LLVM IR is called.

Its entry takes a pointer to packed 8-byte arguments: the buffers, the floats, the integers, the number of tasks and
the fewest tasks worth a thread. It returns zero, the number of a failed check, `OUT_OF_MEMORY` or `NO_STORAGE`.
"""

ENTRY = "kernel"
PARALLEL_FOR = "torch_parallel_for"
OUT_OF_MEMORY, NO_STORAGE = -1, -2
