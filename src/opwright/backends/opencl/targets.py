"""What the scheduler is told about an OpenCL device."""

from dataclasses import replace
from typing import Any

from opwright import config, host
from opwright.backends.opencl import drivers
from opwright.backends.verdicts import Subject
from opwright.target import Language, Target, WorkGroups

_FEATURES = {
    16: {"fma", "avx2", "avx512f", "avx512bw", "avx512dq", "avx512vl"},
    8: {"fma", "avx2"},
}  # by floats a vector
_SAFE_ITEMS = 256  # a driver allows larger groups only for kernels that need few registers


def subject(device: Any) -> Subject:
    name = f"{device.name.strip()}, with schedules for a {'GPU' if target_of(device).work_groups else 'CPU'}"
    return Subject(name, f"{device.platform.name.strip()} {device.driver_version.strip()}")


def target_of(device: Any) -> Target:
    """Schedules follow the kind of device, unless `OPWRIGHT_SCHEDULES` is `cpu` or `gpu`."""
    is_cpu = bool(device.type & drivers.bindings().device_type.CPU) and device.native_vector_width_float > 1
    schedules = config.opencl_schedules() or (config.Schedules.CPU if is_cpu else config.Schedules.GPU)
    target = Target(
        "",
        device.name.strip(),
        frozenset(),
        device.max_compute_units,
        Language.OPENCL,
        has_float64=drivers.has_float64(device),
        has_ieee_division=drivers.has_ieee_division(device),
        argument_bytes=device.max_parameter_size,
    )
    if schedules is config.Schedules.CPU:
        is_x86 = host.is_x86()
        features = frozenset(_FEATURES.get(device.native_vector_width_float, ()) if is_x86 else ())
        return replace(target, triple="x86_64" * is_x86, features=features, caches=host.caches())
    most = min(device.max_work_group_size, device.max_work_item_sizes[0], _SAFE_ITEMS)
    return replace(target, work_groups=WorkGroups(1 << (most.bit_length() - 1), min(device.local_mem_size, 32 << 10)))
