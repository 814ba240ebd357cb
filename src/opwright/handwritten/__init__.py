"""Kernels that users write in OpenCL C. pyopencl is imported when the first one runs."""

from opwright.handwritten.cl_kernel import CLKernel
from opwright.handwritten.element_wise import ElementWiseOpKernel, element_wise_op

__all__ = ["CLKernel", "ElementWiseOpKernel", "element_wise_op"]
