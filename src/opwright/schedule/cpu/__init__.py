"""Schedules for threads with SIMD registers: those of LLVM, and of OpenCL's CPU drivers."""
