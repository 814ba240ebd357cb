"""Whether an NVIDIA GPU gets kernels, and if not, what the user can do about it."""

from functools import cache

import torch

from opwright import config
from opwright.backends.cuda import nvrtc
from opwright.backends.verdicts import Subject, verdict_on
from opwright.errors import OpwrightError


def obstacle(index: int | None) -> str | None:
    """None if there is none. Without an index, it is of the current device."""
    if (setting := config.uses_cuda()) is False:
        return "OPWRIGHT_CUDA turns it off"
    if torch.version.hip is not None or not torch.cuda.is_available():
        return "it needs an NVIDIA GPU and a CUDA build of PyTorch"
    index = torch.cuda.current_device() if index is None else index
    return _mismatch(index) or (None if setting else _lack_of_proof(index))


def subject(index: int) -> Subject:
    major, minor = torch.cuda.get_device_capability(index)
    versions = f"CUDA {_dotted(_driver_version())}, NVRTC {_dotted(nvrtc.version())}"
    return Subject(f"{torch.cuda.get_device_name(index)} (sm_{major}{minor})", versions)


@cache
def _mismatch(index: int) -> str | None:
    if index >= torch.cuda.device_count():
        return f"the last GPU is cuda:{torch.cuda.device_count() - 1}"
    try:
        compiler, driver = nvrtc.version(), _driver_version()
    except OpwrightError as error:
        return str(error)
    # A cubin loads on any driver of its own major release, even an older one, and on all later drivers.
    if driver[0] < compiler[0]:
        return (
            f"NVRTC {_dotted(compiler)} makes code for CUDA {compiler[0]}, and the driver has only CUDA "
            f"{_dotted(driver)}: update the driver, or install cuda-bindings and NVRTC for CUDA {driver[0]}"
        )
    major, minor = torch.cuda.get_device_capability(index)
    if 10 * major + minor not in nvrtc.architectures():
        return f"NVRTC {_dotted(compiler)} cannot compile for this card, which is sm_{major}{minor}"
    return None


@cache
def _lack_of_proof(index: int) -> str | None:
    if verdict_on(subject(index)).works:
        return None
    command = "opwright selftest --device cuda" + f":{index}" * bool(index)
    return f"it is off until `{command}` has passed with this card, driver and version, or OPWRIGHT_CUDA=1 is set"


def _driver_version() -> tuple[int, int]:
    """The latest CUDA that it supports."""
    try:
        from cuda.bindings import driver

        status, number = driver.cuDriverGetVersion()
    except Exception as error:  # each release has its own type for a library that is not found
        raise OpwrightError(f"cuda-bindings cannot reach the driver: {error}") from None
    if status:
        raise OpwrightError(f"the driver does not tell its version: {status.name}")
    return number // 1000, number % 1000 // 10


def _dotted(version: tuple[int, int]) -> str:
    return f"{version[0]}.{version[1]}"
