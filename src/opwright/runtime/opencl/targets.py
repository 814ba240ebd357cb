"""What the scheduler is told about an OpenCL device."""

import os
import platform
from typing import Any

from opwright.errors import OpwrightError
from opwright.runtime.opencl import drivers
from opwright.schedule.target import Groups, Target

_FEATURES = {
    16: {"fma", "avx2", "avx512f", "avx512bw", "avx512dq", "avx512vl"},
    8: {"fma", "avx2"},
}  # by floats a vector
_SAFE_ITEMS = 256  # a driver allows larger groups only for kernels that need few registers


def target_of(device: Any) -> Target:
    """Schedules follow the kind of device, unless `OPWRIGHT_SCHEDULES` is `cpu` or `gpu`."""
    is_cpu = bool(device.type & drivers.bindings().device_type.CPU) and device.native_vector_width_float > 1
    kind = os.environ.get("OPWRIGHT_SCHEDULES") or ("cpu" if is_cpu else "gpu")
    if kind not in ("cpu", "gpu"):
        raise OpwrightError(f"OPWRIGHT_SCHEDULES={kind!r}: the settings are 'cpu' and 'gpu'. Unset it.")
    name, cores, has_float64 = device.name.strip(), device.max_compute_units, drivers.has_float64(device)
    is_ieee = drivers.has_ieee_division(device)
    if kind == "cpu":
        is_x86 = platform.machine().lower() in ("x86_64", "amd64")
        features = frozenset(_FEATURES.get(device.native_vector_width_float, ()) if is_x86 else ())
        return Target("x86_64" * is_x86, name, features, cores, "opencl", None, has_float64, has_ieee_division=is_ieee)
    most = min(device.max_work_group_size, device.max_work_item_sizes[0], _SAFE_ITEMS)
    groups = Groups(1 << (most.bit_length() - 1), min(device.local_mem_size, 32 << 10))
    return Target("", name, frozenset(), cores, "opencl", groups, has_float64, has_ieee_division=is_ieee)
