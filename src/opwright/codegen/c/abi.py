"""How a kernel in C is called, and how several make one program.

Its parameters are the buffers, then `status`, `scratch` and `packed` where it has them, and last one structure of
numbers. Each number takes eight bytes: the buffers' byte offsets if the dialect has no pointers, the inputs that come
by value, the host's scalars, the integers, and the number of tasks.

OpenCL promises only 1,024 bytes of parameters. Past a target's limit the structure comes in a buffer. If that is not
enough, the last buffers are copied into the one called `packed`, and their offsets are into that.
"""

from collections.abc import Sequence

from opwright.codegen.c.dialects import DIALECTS
from opwright.runtime.launch_plan import CKernel
from opwright.target import Target


def program_text(kernels: Sequence[CKernel], target: Target) -> str:
    helpers = dict.fromkeys(helper for kernel in kernels for helper in kernel.helpers)
    texts = dict.fromkeys(kernel.text for kernel in kernels)
    return "\n".join([DIALECTS[target.language].prelude, *helpers, *texts, ""])
