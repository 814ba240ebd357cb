"""CUDA's matrix instructions, in inline PTX. They take plain registers, so they need no header."""

from opwright.codegen.c.text import CWriter
from opwright.matrix_instructions import MatrixInstruction

_FUNCTION = """#ifdef __CUDACC__
FUNCTION void mma_@type(float &c0, float &c1, float &c2, float &c3,
    unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0, unsigned b1) {
#if __CUDA_ARCH__ >= 800
  asm volatile("mma.sync.aligned.@spelling "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c0), "+f"(c1), "+f"(c2), "+f"(c3) : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
#else
  __assertfail("this kernel needs sm_80 or later", "an Opwright kernel", 0, "", 1);
#endif
}
#endif"""


def matrix_function(out: CWriter, instruction: MatrixInstruction) -> str:
    kind = instruction.spelling.split(".")[-2]
    out.helpers[f"mma_{kind}"] = _FUNCTION.replace("@spelling", instruction.spelling).replace("@type", kind)
    return f"mma_{kind}"
