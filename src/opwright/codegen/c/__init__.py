"""The loop IR printed as OpenCL C or CUDA C."""
