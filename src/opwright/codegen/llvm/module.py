"""A kernel as an LLVM module. `abi.py` says how it is called."""

from opwright.codegen.llvm.abi import ENTRY, NO_STORAGE, OUT_OF_MEMORY, PARALLEL_FOR
from opwright.codegen.llvm.matrix_instructions import configure_tiles, release_tiles
from opwright.codegen.llvm.statements import Printer
from opwright.codegen.llvm.text import LlvmWriter, type_of
from opwright.codegen.loop_ir.nodes import Function
from opwright.target import Target

_ENTRY = """
define i32 @{entry}(ptr %arguments) #0 {{
  %context = alloca {{ptr, i32}}
  store ptr %arguments, ptr %context
  %status = getelementptr i8, ptr %context, i64 8
  store i32 0, ptr %status
  %tasks.at = getelementptr i64, ptr %arguments, i64 {count}
  %tasks = load i64, ptr %tasks.at
  %grain.at = getelementptr i64, ptr %tasks.at, i64 1
  %grain = load i64, ptr %grain.at
  %shared = icmp sgt i64 %tasks, %grain
  br i1 %shared, label %threads, label %alone
threads:
  %error = call i32 @{parallel_for}(i64 0, i64 %tasks, i64 %grain, ptr @tasks, ptr %context)
  br label %done
alone:
  call void @tasks(i64 0, i64 %tasks, ptr %context)
  br label %done
done:
  %result = load i32, ptr %status
  ret i32 %result
}}

declare i32 @{parallel_for}(i64, i64, i64, ptr, ptr)
@zero = private constant i64 0
attributes #0 = {{ noinline nounwind alignstack=64 "min-legal-vector-width"="512" "prefer-vector-width"="512" }}
"""


_FLUSH_TO_ZERO = 1 << 15  # of x86's MXCSR, for results. Subnormal inputs keep their values.


def _set_control(out: LlvmWriter, modes: str) -> None:
    out.line(f"store i32 {modes}, ptr %control")
    out.call("llvm.x86.sse.ldmxcsr", "void", "ptr %control")


def emit_llvm(function: Function, target: Target) -> str:
    out = LlvmWriter(target)
    names: dict[object, str] = {function.begin: "%begin", function.end: "%end"}
    printer = Printer(out, names)
    out.label("entry")
    out.line("%unwanted = alloca i64")
    if function.flushes_subnormals:
        out.line("%control = alloca i32")
    for variable in function.variables:
        names[variable] = out.value(f"alloca {type_of(variable.dtype, variable.lanes)}")
    out.line("%arguments = load ptr, ptr %context")
    out.line("%status = getelementptr i8, ptr %context, i64 8")
    parameters: list[tuple[object, str]] = [(memory, "ptr") for memory in function.buffers.values()]
    parameters += [(value, type_of(value.dtype)) for value in (*function.scalars.values(), *function.integers.values())]
    for position, (parameter, kind) in enumerate(parameters):
        names[parameter] = out.value(
            f"load {kind}, ptr {out.value(f'getelementptr i64, ptr %arguments, i64 {position}')}"
        )

    def require(pointer: str, status: int) -> None:
        refused, accepted = out.fresh("refused"), out.fresh("accepted")
        out.line(f"br i1 {out.value(f'icmp eq ptr {pointer}, null')}, label %{refused}, label %{accepted}")
        out.label(refused)
        out.line(f"store atomic i32 {status}, ptr %status monotonic, align 4")
        out.line("ret void")
        printer.enter(accepted)

    for memory in function.buffers.values():
        require(names[memory], NO_STORAGE)
    if function.scratch_bytes is not None:
        # Aligned by hand, since the C libraries agree on no function that does it.
        out.declarations["malloc"] = "declare noalias ptr @malloc(i64)"
        size = out.value(f"add {printer.typed(function.scratch_bytes)}, 63")
        out.line(f"%allocated = call ptr @malloc(i64 {size})")
        require("%allocated", OUT_OF_MEMORY)
        beyond = out.value("getelementptr i8, ptr %allocated, i64 63")
        out.declarations["ptrmask"] = "declare ptr @llvm.ptrmask.p0.i64(ptr, i64)"
        out.line(f"%scratch = call ptr @llvm.ptrmask.p0.i64(ptr {beyond}, i64 -64)")
    if flushes := function.flushes_subnormals and target.is_x86:
        out.call("llvm.x86.sse.stmxcsr", "void", "ptr %control")
        modes = out.value("load i32, ptr %control")
        _set_control(out, out.value(f"or i32 {modes}, {_FLUSH_TO_ZERO}"))
    if function.uses_tile_registers:
        configure_tiles(out)
    printer.print(function.body)
    if function.uses_tile_registers:
        release_tiles(out)
    if flushes:
        _set_control(out, modes)
    if function.scratch_bytes is not None:
        out.call("free", "void", "ptr %allocated")
    out.line("ret void")

    tasks = ["define internal void @tasks(i64 %begin, i64 %end, ptr %context) #0 {", *out.lines, "}"]
    entry = _ENTRY.format(entry=ENTRY, parallel_for=PARALLEL_FOR, count=len(parameters))
    return "\n".join([*tasks, entry, *out.declarations.values(), ""])
