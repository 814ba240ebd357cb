"""Write a PyTorch operator once, as PyTorch code, and get fused forward and backward kernels."""

from opwright.errors import CheckError, OpwrightError, TraceError

__all__ = ["CheckError", "OpwrightError", "TraceError"]
