"""Kernels compiled by NVRTC, launched through the driver API."""
