"""Kernels compiled by LLVM, on PyTorch's thread pool."""
