"""Primitives as LLVM instructions."""

from opwright.codegen.llvm import narrow_floats
from opwright.codegen.llvm.text import LlvmWriter, constant, suffix_of, type_of, vector_of
from opwright.codegen.loop_ir.nodes import Arithmetic, Literal
from opwright.codegen.maths.machine import Instruction, LibraryFunction
from opwright.ir.dtypes import BOOL, FLOAT32, INT32, DType

# By kind: float, signed, unsigned, bool.
_INSTRUCTIONS = {
    "add": ("fadd", "add", "add", "or"),
    "sub": ("fsub", "sub", "sub", "xor"),
    "mul": ("fmul", "mul", "mul", "and"),
    "div": ("fdiv",),
    "and": ("", "and", "and", "and"),
    "or": ("", "or", "or", "or"),
    "xor": ("", "xor", "xor", "xor"),
    "shift_left": ("", "shl", "shl"),
    "shift_right": ("", "ashr", "lshr"),
    "lt": ("fcmp olt", "icmp slt", "icmp ult", "icmp ult"),
    "le": ("fcmp ole", "icmp sle", "icmp ule", "icmp ule"),
    "eq": ("fcmp oeq", "icmp eq", "icmp eq", "icmp eq"),
    "ne": ("fcmp une", "icmp ne", "icmp ne", "icmp ne"),
}
_FLOAT_INTRINSICS = {"abs": "fabs", "round_even": "roundeven"} | {
    name: name for name in ("fma", "sqrt", "floor", "ceil", "trunc", "copysign")
}


def compute(out: LlvmWriter, statement: Arithmetic, operands: list[str]) -> str:
    primitive, source = statement.primitive, statement.operands[-1]
    name, dtype, lanes = primitive.name, source.dtype, source.lanes
    kind, typed = type_of(dtype, lanes), [f"{type_of(dtype, lanes)} {operand}" for operand in operands]
    if name in _INSTRUCTIONS:
        return out.value(f"{_INSTRUCTIONS[name]['fiub'.index(dtype.kind)]} {typed[0]}, {operands[1]}")
    if dtype.is_float and name in _FLOAT_INTRINSICS:
        return out.call(f"llvm.{_FLOAT_INTRINSICS[name]}.{suffix_of(dtype, lanes)}", kind, *typed)
    if isinstance(primitive, LibraryFunction):
        return _lane_by_lane(out, primitive.symbol + "f" * (dtype is FLOAT32), dtype, lanes, operands)
    if isinstance(primitive, Instruction):
        return _in_whole_registers(out, primitive, dtype, lanes, operands)
    match name:
        case "select" | "where":
            return out.value(f"select {type_of(BOOL, lanes)} {operands[0]}, {typed[1]}, {typed[2]}")
        case "neg":
            return out.value(f"fneg {typed[0]}" if dtype.is_float else f"sub {kind} zeroinitializer, {operands[0]}")
        case "not":
            return out.value(f"xor {typed[0]}, {constant(dtype, (-1,) * lanes)}")
        case "abs" if dtype.kind == "i":
            return out.call(f"llvm.abs.{suffix_of(dtype, lanes)}", kind, typed[0], "i1 false")
        case "abs":
            return operands[0]
        case "maximum" | "minimum":
            return _extreme(out, name[:3], dtype, lanes, *operands)
        case "maximum_either_zero" | "minimum_either_zero":
            intrinsic = f"llvm.{name.partition('_')[0]}.{suffix_of(dtype, lanes)}"
            return out.call(intrinsic, kind, *typed, flags="nsz ")
        case "quotient" | "remainder":
            is_safe = isinstance(source, Literal) and min(source.items) > 0
            return _divide(out, name == "quotient", dtype, lanes, is_safe, *operands)
        case "cast":
            return _convert(out, operands[0], dtype, statement.result.dtype, lanes)
        case "bitcast":
            return out.value(f"bitcast {typed[0]} to {type_of(statement.result.dtype, lanes)}")
    raise NotImplementedError(f"the LLVM emitter has no {name} for {dtype}")


def _extreme(out: LlvmWriter, which: str, dtype: DType, lanes: int, a: str, b: str) -> str:
    kind, mask = type_of(dtype, lanes), type_of(BOOL, lanes)
    if not dtype.is_float:
        name = f"llvm.{'s' if dtype.kind == 'i' else 'u'}{which}.{suffix_of(dtype, lanes)}"
        return out.call(name, kind, f"{kind} {a}", f"{kind} {b}")
    # The first choice is one instruction on x86, and already passes on a NaN in `a`.
    wins = out.value(f"fcmp {'ogt' if which == 'max' else 'olt'} {kind} {b}, {a}")
    chosen = out.value(f"select {mask} {wins}, {kind} {b}, {kind} {a}")
    is_nan = out.value(f"fcmp uno {kind} {b}, zeroinitializer")
    return out.value(f"select {mask} {is_nan}, {kind} {b}, {kind} {chosen}")


def _divide(out: LlvmWriter, wants_quotient: bool, dtype: DType, lanes: int, is_safe: bool, a: str, b: str) -> str:
    """The machine traps on a zero divisor, and on the least integer divided by -1."""
    kind, mask, is_signed = type_of(dtype, lanes), type_of(BOOL, lanes), dtype.kind == "i"
    instruction = f"{'s' if is_signed else 'u'}{'div' if wants_quotient else 'rem'} {kind}"
    if is_safe:
        return out.value(f"{instruction} {a}, {b}")
    one = constant(dtype, (1,) * lanes)
    traps = out.value(f"icmp eq {kind} {b}, zeroinitializer")
    if is_signed:
        negates = out.value(f"icmp eq {kind} {b}, {constant(dtype, (-1,) * lanes)}")
        traps = out.value(f"or {mask} {traps}, {negates}")
        a = out.value(f"select {mask} {negates}, {kind} {out.value(f'sub {kind} zeroinitializer, {a}')}, {kind} {a}")
    return out.value(f"{instruction} {a}, {out.value(f'select {mask} {traps}, {kind} {one}, {kind} {b}')}")


def _convert(out: LlvmWriter, value: str, source: DType, target: DType, lanes: int) -> str:
    before, after, bits = type_of(source, lanes), type_of(target, lanes), type_of(INT32, lanes)
    if source in narrow_floats.DTYPES:
        return _convert(out, narrow_floats.widened(out, value, source, lanes), FLOAT32, target, lanes)
    if target is BOOL:
        return out.value(f"{'fcmp une' if source.is_float else 'icmp ne'} {before} {value}, zeroinitializer")
    if source is BOOL and target.is_float:
        return out.value(
            f"select {before} {value}, {after} {constant(target, (1.0,) * lanes)}, {after} zeroinitializer"
        )
    if target in narrow_floats.DTYPES:
        return narrow_floats.rounded(out, _convert(out, value, source, FLOAT32, lanes), target, lanes)
    if source.is_float and not target.is_float:
        # Narrow types wrap, as they do in PyTorch. Freezing keeps a value that is out of range from spreading poison.
        wide = bits if target.size < 4 or target is INT32 else vector_of("i64", lanes)
        instruction = "fptoui" if target.kind == "u" and target.size == 8 else "fptosi"
        value = out.value(f"freeze {wide} {out.value(f'{instruction} {before} {value} to {wide}')}")
        return value if wide == after else out.value(f"trunc {wide} {value} to {after}")
    if before == after:
        return value
    if source.is_float:
        instruction = "fpext" if target.size > source.size else "fptrunc"
    elif target.is_float:
        instruction = "sitofp" if source.kind == "i" else "uitofp"
    else:
        instruction = "trunc" if target.size < source.size else "sext" if source.kind == "i" else "zext"
    return out.value(f"{instruction} {before} {value} to {after}")


def _lane_by_lane(out: LlvmWriter, symbol: str, dtype: DType, lanes: int, operands: list[str]) -> str:
    """Through one looping function for the module, which keeps rare paths small."""
    scalar, kind = type_of(dtype), type_of(dtype, lanes)
    if lanes == 1:
        return out.call(symbol, scalar, *(f"{scalar} {operand}" for operand in operands))
    name, numbers = f"{symbol}.{lanes}", range(len(operands))
    out.declarations[symbol] = f"declare {scalar} @{symbol}({', '.join([scalar] * len(operands))})"
    out.declarations[name] = "\n".join(
        [
            f"define internal {kind} @{name}({', '.join(f'{kind} %x{n}' for n in numbers)}) #0 {{",
            "entry:\n  br label %loop\nloop:",
            "  %lane = phi i32 [0, %entry], [%next, %loop]",
            f"  %before = phi {kind} [zeroinitializer, %entry], [%after, %loop]",
            *(f"  %a{n} = extractelement {kind} %x{n}, i32 %lane" for n in numbers),
            f"  %y = call {scalar} @{symbol}({', '.join(f'{scalar} %a{n}' for n in numbers)})",
            f"  %after = insertelement {kind} %before, {scalar} %y, i32 %lane",
            "  %next = add i32 %lane, 1",
            f"  %more = icmp ult i32 %next, {lanes}",
            f"  br i1 %more, label %loop, label %done\ndone:\n  ret {kind} %after\n}}",
        ]
    )
    return out.value(f"call {kind} @{name}({', '.join(f'{kind} {operand}' for operand in operands)})")


def _in_whole_registers(out: LlvmWriter, primitive: Instruction, dtype: DType, lanes: int, operands: list[str]) -> str:
    scalar, full = type_of(dtype), 64 // dtype.size
    if lanes == full:
        return primitive.emit(out.call, dtype, full, *operands)
    pieces = []
    for first in range(0, lanes, full):
        picks = [(first + lane) % lanes for lane in range(full)]
        pieces.append(
            primitive.emit(out.call, dtype, full, *(out.shuffle(scalar, lanes, [o], picks) for o in operands))
        )
    while len(pieces) > 1:
        pieces = [out.shuffle(scalar, full, pieces[n : n + 2], list(range(2 * full))) for n in range(0, len(pieces), 2)]
        full *= 2
    return pieces[0] if full == lanes else out.shuffle(scalar, full, pieces, list(range(lanes)))
