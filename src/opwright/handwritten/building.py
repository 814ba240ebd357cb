"""Building a user's OpenCL C for one device."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from opwright.backends.opencl import drivers, programs
from opwright.backends.opencl.devices import Device, refuse_after_fork
from opwright.backends.opencl.programs import BuildError
from opwright.errors import OpwrightError
from opwright.handwritten.parameters import Parameter, parameters_of

_LINE = re.compile(r'\s*#\s*line (\d+) "([^"]+)"')
DEFAULT_NAME = "impl"
FLOAT_LITERALS = "-cl-single-precision-constant"
_PROBED = ("float", "char", "uchar", "short", "ushort", "int", "uint", "long", "ulong")


@dataclass(frozen=True)
class Built:
    name: str
    kernel: Any  # a cl.Kernel
    parameters: tuple[Parameter, ...]
    largest_group: int
    group_limits: tuple[int, ...]  # along each axis
    required_group: tuple[int, ...] | None
    free_local_bytes: int
    is_on_cpu: bool


def build(device: Device, source: str, name: str, options: tuple[str, ...]) -> Built:
    refuse_after_fork()
    cl = drivers.bindings()
    text, options = f'#line 1 "source"\n{source}\n', (*options, "-cl-kernel-arg-info")
    try:
        program = programs.build(device, text, options)
    except BuildError as error:
        log = _with_source_lines(error.log, text) + _advice(device, text, options)
        raise BuildError("the OpenCL driver could not build this kernel:", log) from None
    name = _chosen(name, list(filter(None, program.kernel_names.split(";"))))
    kernel = described = cl.Kernel(program, name)
    try:
        kernel.num_args and kernel.get_arg_info(0, cl.kernel_arg_info.NAME)
    except cl.Error:  # a driver may leave the descriptions out of the binary that the cache holds
        described = cl.Kernel(cl.Program(device.context, text).build(list(options), cache_dir=False), name)

    def limit(query: str) -> Any:
        return kernel.get_work_group_info(getattr(cl.kernel_work_group_info, query), device.handle)

    if (declared := limit("LOCAL_MEM_SIZE")) > (most := device.handle.local_mem_size):
        raise OpwrightError(f"{name} declares {declared} bytes of local memory, and the device has {most}. Use less.")
    required = tuple(limit("COMPILE_WORK_GROUP_SIZE"))
    return Built(
        name,
        kernel,
        parameters_of(described, source, lambda typedef: _resolved(device, text, options, typedef)),
        limit("WORK_GROUP_SIZE"),
        tuple(device.handle.max_work_item_sizes),
        required if any(required) else None,
        most - declared,
        bool(device.handle.type & cl.device_type.CPU),
    )


def _chosen(name: str, names: list[str]) -> str:
    if name in names:
        return name
    if name == DEFAULT_NAME and len(names) == 1:
        return names[0]
    remedy = f"It has {', '.join(names)}: pass one as name=." if names else f"Define `__kernel void {name}(...)`."
    raise OpwrightError(f"the source has no kernel named {name!r}. {remedy}")


def _advice(device: Device, text: str, options: tuple[str, ...]) -> str:
    """For a source that failed to build. Drivers word this mistake differently, so the remedy itself is tried."""
    try:
        programs.build(device, text, (*options, FLOAT_LITERALS))
    except BuildError:
        return ""
    return (
        "\nA literal such as 0.0 is a double. Write 0.0f, or make them all floats, as litenn does, with "
        f'CLKernel(source, options=["{FLOAT_LITERALS}"]).'
    )


def _resolved(device: Device, text: str, options: tuple[str, ...], typedef: str) -> tuple[str, int]:
    """The scalar type that a name stands for, if any, and its size. Only the compiler knows, as macros may decide."""
    cl, types = drivers.bindings(), (*_PROBED, *["double"] * device.has_float64)
    tests = [f"sizeof({typedef})", *(f"__builtin_types_compatible_p({typedef}, {scalar})" for scalar in types)]
    body = " ".join(f"facts[{n}] = {test};" for n, test in enumerate(tests))
    try:
        program = programs.build(device, f"{text}__kernel void ow_probe(__global int* facts) {{ {body} }}", options)
    except BuildError:  # a struct that is only declared, or a compiler without the test
        return typedef, 0
    probe, facts = cl.Kernel(program, "ow_probe"), np.zeros(len(tests), np.int32)
    buffer = cl.Buffer(device.context, cl.mem_flags.WRITE_ONLY, facts.nbytes)
    probe.set_arg(0, buffer)
    cl.enqueue_nd_range_kernel(device.queue, probe, (1,), None)
    cl.enqueue_copy(device.queue, facts, buffer)
    return next((scalar for scalar, is_same in zip(types, facts[1:], strict=True) if is_same), typedef), int(facts[0])


def _with_source_lines(log: str, text: str) -> str:
    """Below each message, the line that it is about. If the driver names none, then all of them."""
    lines, label, number = {}, "", 0
    for line in text.split("\n"):
        if directive := _LINE.match(line):
            number, label = int(directive[1]), directive[2]
        else:
            lines[label, number], number = line, number + 1
    shown = []
    for message in re.sub(r"\S*[/\\]\S+:\d+:\d+ <Spelling=[^>]*>:? ?", "", log).strip().splitlines():
        shown.append(message)
        places = ((label, int(number)) for label, number in re.findall(r'(\w+)(?::|", line |\()(\d+)', message))
        shown += [f"{place[1]:>5} | {lines[place]}" for place in places if place in lines][:1]
    if len(shown) == len(log.strip().splitlines()):
        shown += [f"{number:>5} | {line}" for (_, number), line in lines.items()]
    return "\n".join(shown)
