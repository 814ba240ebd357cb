"""A kernel as a C function. `abi.py` says how it is called."""

import hashlib
from collections.abc import Collection

from opwright.codegen.c.memory import stored_type
from opwright.codegen.c.statements import print_block
from opwright.codegen.c.text import CWriter
from opwright.codegen.loop_ir import nodes as ir
from opwright.ir.dtypes import INT64, UINT8, DType
from opwright.runtime.launch_plan import CKernel
from opwright.target import Target

_REGISTERS = 1 << 16  # of a compute unit
_LEAST_REGISTERS = 128  # for a work-item, which can have twice as many
_NAME = "@"  # until the text, whose digest names it, is complete


def emit_c(function: ir.Function, target: Target, on_host: Collection[int] = ()) -> CKernel:
    out = CWriter(target, function.shares_writes)
    dialect, names = out.dialect, out.names
    fields: list[str] = []
    parameters: list[str] = []

    by_value = tuple(slot for slot in function.buffers if slot in on_host)
    has_status = function.can_fail and "status" in dialect.fail
    buffers, packed, has_numbers_in_buffer = _within_limit(function, by_value, has_status, target)

    def field(dtype: DType, name: str, suffix: str = "") -> str:
        padding = f" {out.type(UINT8)} after_{name}[{8 - dtype.size}];" if dtype.size < 8 else ""
        fields.append(f"{out.type(stored_type(dtype))} {name}{suffix};{padding}")
        return f"numbers{'->' if has_numbers_in_buffer else '.'}{name}"

    for n, memory in enumerate(function.buffers[slot] for slot in (*buffers, *packed)):
        kind = "const " * (not memory.is_written) + out.type(stored_type(memory.dtype))
        names[memory] = (f"b{n}",)
        if n >= len(buffers):
            out.line(f"__global {kind} *b{n} = (__global {kind} *)(packed + {field(INT64, f'offset{n}')});")
            continue
        # Reads that are moved out of a loop would take the registers that private arrays need.
        stays = bool(function.private_arrays) or (function.shares_writes and memory.is_written)
        parameters.append(dialect.parameter(kind, f"b{n}", stays))
        if not dialect.has_pointers:
            out.line(f"b{n} = (__global {kind} *)((__global uchar *)b{n} + {field(INT64, f'offset{n}')});")
    for n, memory in enumerate(function.buffers[slot] for slot in by_value):
        names[memory] = (field(memory.dtype, f"element{n}", "[1]"),)
    for n, value in enumerate(function.scalars.values()):
        names[value] = (out.define(out.type(value.dtype), field(value.dtype, f"scalar{n}")),)
    for n, value in enumerate(function.integers.values()):
        names[value] = (out.define(out.type(value.dtype), field(INT64, f"size{n}")),)
    tasks = field(INT64, "tasks")

    parameters += [dialect.parameter("int", "status")] * has_status
    if target.work_groups:
        names[function.begin] = (out.define(out.type(function.begin.dtype), dialect.group),)
        names[function.item] = (out.define(out.type(function.item.dtype), dialect.item),)
    else:  # one work-item for each thread of the driver
        for bound, extra in ((function.begin, ""), (function.end, " + 1")):
            names[bound] = (out.define("long", f"(group{extra}) * {tasks} / groups"),)
    if function.scratch_bytes is not None:
        parameters.append(dialect.parameter(out.type(UINT8), "scratch", function.shares_writes))
        group = f"({out.type(INT64)}){dialect.group}" if target.work_groups else "group"
        out.line(f"scratch += {group} * {out.pieces(function.scratch_bytes)[0]};")
    parameters += [dialect.parameter("uchar", "packed", function.shares_writes)] * bool(packed)
    for n, memory in enumerate(function.local_arrays):
        names[memory] = (f"local{n}",)
        out.line(
            dialect.local_array.format(type=out.type(stored_type(memory.dtype)), name=f"local{n}", count=memory.local)
        )
    for n, memory in enumerate(function.private_arrays.values()):
        names[memory] = (f"private{n}",)
        out.line(f"{out.type(stored_type(memory.dtype))} private{n}[{memory.private}];")
    for variable in function.variables:
        width = out.width(variable.lanes)
        names[variable] = tuple(out.fresh("a") for _ in range(variable.lanes // width))
        out.line(f"{out.type(variable.dtype, width)} {', '.join(names[variable])};")
    print_block(out, function.body)

    kind = f"const {_NAME}_numbers"
    numbers = dialect.parameter(kind, "numbers") if has_numbers_in_buffer else f"{kind} numbers"
    listed = ", ".join([*parameters, numbers])
    resident = _resident_groups(function)
    entry = f"{dialect.kernel.format(items=function.items, resident=resident, name=_NAME)}(\n    {listed}) {{"
    lines = [entry, *out.lines, "}"]
    if not target.work_groups:  # PoCL copies and transforms a kernel's own body several times, but not a function's
        passed = ", ".join([*(parameter.split()[-1] for parameter in parameters), "numbers"])
        lines[0] = (
            f"__attribute__((noinline)) void {_NAME}_tasks(\n    {listed}, const long group, const long groups) {{"
        )
        lines += [entry, f"  {_NAME}_tasks({passed}, get_group_id(0), get_num_groups(0));", "}"]
    text = "\n".join([f"typedef struct {{ {' '.join(fields)} }} {_NAME}_numbers;", *lines])
    name = f"kernel_{hashlib.sha256(text.encode()).hexdigest()[:20]}"
    helpers = tuple(out.helpers.values())
    return CKernel(
        name, text.replace(_NAME, name), helpers, buffers, by_value, has_status, packed, has_numbers_in_buffer
    )


def _resident_groups(function: ir.Function) -> int:
    """How many are asked of a compute unit. They share its registers, and a work-item needs more than its arrays."""
    registers = _LEAST_REGISTERS + sum(memory.private for memory in function.private_arrays.values()) // 2
    return max(1, _REGISTERS // (min(registers, 2 * _LEAST_REGISTERS) * function.items))


def _within_limit(
    function: ir.Function, by_value: Collection[int], has_status: bool, target: Target
) -> tuple[tuple[int, ...], tuple[int, ...], bool]:
    """The slots that are parameters, those that are packed, and whether the numbers come in a buffer."""
    slots = tuple(slot for slot in function.buffers if slot not in by_value)
    others = has_status + (function.scratch_bytes is not None)
    numbers = len(function.buffers) + len(function.scalars) + len(function.integers) + 1
    if target.argument_bytes is None or len(slots) + others + numbers <= (most := target.argument_bytes // 8):
        return slots, (), False
    if len(slots) + others < most:
        return slots, (), True
    slots = tuple(sorted(slots, key=lambda slot: not function.buffers[slot].is_written))  # those are copied twice
    return slots[: most - others - 2], slots[most - others - 2 :], True
