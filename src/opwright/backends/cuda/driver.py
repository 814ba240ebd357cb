"""One NVIDIA GPU, through the driver API, in the context, on the stream and with the allocator that PyTorch uses."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from opwright.backends.cuda import nvrtc, readiness
from opwright.backends.verdicts import proven
from opwright.matrix_instructions import ON_CUDA
from opwright.target import ANY_CUDA_GPU, Library
from opwright.torch_internals import for_cuda

# The same on every GPU from compute capability 7.0, with any driver that PyTorch supports.
MOST_GROUPS = 2**31 - 1
MOST_PARAMETER_BYTES = 32764


class Gpu:
    def __init__(self, index: int) -> None:
        from cuda.bindings import driver

        properties = torch.cuda.get_device_properties(index)
        self.index = index
        self.target = replace(
            ANY_CUDA_GPU,
            cpu=properties.name,
            cores=properties.multi_processor_count,
            libraries=frozenset([Library.BLAS, *[Library.CUDNN] * torch.backends.cudnn.is_available()]),
            matrix_instructions=proven(ON_CUDA if properties.major >= 8 else (), partial(readiness.subject, index)),
        )
        # The types whose products cuBLAS can give in float32.
        self.blas_widens = {torch.float16, torch.bfloat16} if properties.major >= 8 else {torch.float16}
        self.launch = driver.cuLaunchKernel
        self.current_device = for_cuda("device")
        self.current_stream = for_cuda("stream")
        self._driver = driver
        self._architecture = f"sm_{properties.major}{properties.minor}"
        self._context = self._checked(driver.cuDevicePrimaryCtxRetain(self._checked(driver.cuDeviceGet(index))))

    def allocator(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Callable[[], Any]:
        """On the current device."""
        return partial(for_cuda("empty_strided"), shape, strides, dtype)

    def function(self, source: str, name: str) -> Any:
        driver, code = self._driver, nvrtc.cubin(source, self._architecture)
        self._checked(driver.cuCtxPushCurrent(self._context))
        try:
            return self._checked(
                driver.cuModuleGetFunction(self._checked(driver.cuModuleLoadData(code)), name.encode())
            )
        finally:
            driver.cuCtxPopCurrent()

    def launch_again(self, status: Any, *arguments: Any) -> None:
        """After a failure. A thread that has only reused PyTorch's cached memory has no context yet."""
        driver = self._driver
        if not int(driver.cuCtxGetCurrent()[1] or 0):
            self._checked(driver.cuCtxSetCurrent(self._context))
            (status,) = self.launch(*arguments)
        self._checked((status,))

    def _checked(self, result: tuple[Any, ...]) -> Any:
        if status := result[0]:
            kind = torch.OutOfMemoryError if status.name == "CUDA_ERROR_OUT_OF_MEMORY" else RuntimeError
            raise kind(f"CUDA error: {self._driver.cuGetErrorString(status)[1].decode()} ({status.name})")
        return result[-1]
