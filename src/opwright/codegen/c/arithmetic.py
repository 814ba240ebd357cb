"""Primitives as C expressions, on scalars or on OpenCL vectors."""

from opwright.codegen.c.text import CWriter, signed, unsigned
from opwright.codegen.loop_ir.nodes import Arithmetic, Literal
from opwright.codegen.maths.machine import LibraryFunction
from opwright.ir.dtypes import BFLOAT16, BOOL, FLOAT32, INT32, INT64, UINT16, UINT32, UINT64, DType

_WRAPPING = {"add": "+", "sub": "-", "mul": "*", "shift_left": "<<"}
_OPERATORS = {**_WRAPPING, "div": "/", "and": "&", "or": "|", "xor": "^", "shift_right": ">>"}
_COMPARISONS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_FUNCTIONS = {"abs": "fabs", "round_even": "rint"} | {
    name: name for name in ("fma", "sqrt", "floor", "ceil", "trunc", "copysign")
}
_LONG = ("sin", "cos", "tan", "fmod", "j0", "j1", "y0", "y1")
_LOGIC = {  # {n} is the operator for "not"
    **dict.fromkeys(["add", "or", "maximum"], "{0} | {1}"),
    **dict.fromkeys(["mul", "and", "minimum"], "{0} & {1}"),
    **dict.fromkeys(["sub", "xor", "ne"], "{0} ^ {1}"),
    **{"lt": "{n}{0} & {1}", "le": "{n}{0} | {1}", "eq": "{n}({0} ^ {1})", "not": "{n}{0}", "abs": "{0}", "neg": "{0}"},
}


def compute(out: CWriter, statement: Arithmetic, width: int, *x: str) -> str:
    primitive, last = statement.primitive, statement.operands[-1]
    name, dtype = primitive.name.removesuffix("_either_zero"), last.dtype
    if dtype is BOOL and name in _LOGIC:
        return _LOGIC[name].format(*x, n="!" if width == 1 else "~")
    if name in _WRAPPING and dtype.is_integer and not statement.is_exact:
        return _wrapped(out, dtype, width, _WRAPPING[name], *x)
    if name in _OPERATORS:
        return f"{x[0]} {_OPERATORS[name]} {x[1]}"
    if name in _COMPARISONS:
        return _as_mask(f"{x[0]} {_COMPARISONS[name]} {x[1]}", dtype, width)
    if name == "fma" and "fma" in out.target.features:
        return f"{_fused(out, dtype, width)}({', '.join(x)})"
    if isinstance(primitive, LibraryFunction) and (width > 1 or primitive.symbol in _LONG):
        return f"{_out_of_line(out, primitive.symbol, dtype, width, len(x))}({', '.join(x)})"
    if isinstance(primitive, LibraryFunction) or (dtype.is_float and name in _FUNCTIONS):
        return f"{primitive.symbol if isinstance(primitive, LibraryFunction) else _FUNCTIONS[name]}({', '.join(x)})"
    zero = out.spread(0, dtype, width)
    match name:
        case "select" | "where":
            return choose(out, dtype, width, *x)
        case "neg":
            return f"-{x[0]}" if dtype.is_float else _wrapped(out, dtype, width, "-", zero, x[0])
        case "not":
            return f"~{x[0]}"
        case "abs":
            return f"{x[0]} < {zero} ? {_wrapped(out, dtype, width, '-', zero, x[0])} : {x[0]}"
        case "maximum" | "minimum" if name != primitive.name and dtype is FLOAT32 and out.dialect.extreme:
            body = out.dialect.extreme.format(name=name[:3], wins=">" if name == "maximum" else "<")
            return f"{out.helper(primitive.name, 'float', 'float a, float b', body)}({x[0]}, {x[1]})"
        case "maximum" | "minimum":
            wins = f"({x[1]} {'>' if name == 'maximum' else '<'} {x[0]})"
            return f"({wins} | ({x[1]} != {x[1]})) ? {x[1]} : {x[0]}" if dtype.is_float else f"{wins} ? {x[1]} : {x[0]}"
        case "quotient" | "remainder":
            is_safe = statement.is_exact or (isinstance(last, Literal) and min(last.items) > 0)
            return _divide(out, "/" if name == "quotient" else "%", dtype, width, is_safe, *x)
        case "cast":
            return convert(out, x[0], dtype, statement.result.dtype, width)
        case "bitcast":
            return out.bitcast(x[0], statement.result.dtype, width)
    raise NotImplementedError(f"the C emitter has no {name} for {dtype}")


def _fused(out: CWriter, dtype: DType, width: int) -> str:
    """Clang always contracts this where the processor can, and sooner than it inlines the library's `fma`."""
    kind = out.type(dtype, width)
    contracted = "#pragma OPENCL FP_CONTRACT ON\n  return a * b + c;"
    body = f"\n#ifdef __FMA__\n{contracted}\n#else\n  return fma(a, b, c);\n#endif\n"
    return out.helper(f"fused_{kind}", kind, f"{kind} a, {kind} b, {kind} c", body)


def _out_of_line(out: CWriter, symbol: str, dtype: DType, width: int, count: int) -> str:
    """These are on rare paths, and are long."""
    scalar, kind, name = out.type(dtype), out.type(dtype, width), f"each_{symbol}_{out.type(dtype, width)}"
    lanes = [f"(({scalar} *)&x{n})[n]" for n in range(count)]
    call = f"{lanes[0]} = {symbol}({', '.join(lanes)});"
    body = f"\n#pragma unroll 1\n  for (int n = 0; n < {width}; n++) {call}\n  return x0;"
    if width == 1:
        body = f" return {symbol}({', '.join(f'x{n}' for n in range(count))});"
    parameters = ", ".join(f"{kind} x{n}" for n in range(count))
    out.helpers[name] = f"RARE {kind} {name}({parameters}) {{{body}\n}}"
    return name


def choose(out: CWriter, dtype: DType, width: int, condition: str, a: str, b: str) -> str:
    if width > 1 and signed(dtype) is not INT32:
        condition = f"convert_{out.type(signed(dtype), width)}({condition})"
    return f"{condition} ? {a} : {b}"


def _as_mask(comparison: str, dtype: DType, width: int) -> str:
    return comparison if width == 1 or dtype.size == 4 else f"convert_int{width}({comparison})"


def _wrapped(out: CWriter, dtype: DType, width: int, operator: str, a: str, b: str) -> str:
    """Signed overflow is undefined in C, and small scalars are promoted to signed ints."""
    if width > 1:
        a, b = (out.bitcast(operand, unsigned(dtype), width) for operand in (a, b))
        return out.bitcast(f"{a} {operator} {b}", dtype, width)
    wide = out.type(UINT64 if dtype.size == 8 else UINT32)
    return f"({out.type(dtype)})(({wide}){a} {operator} ({wide}){b})"


def _divide(out: CWriter, operator: str, dtype: DType, width: int, is_safe: bool, a: str, b: str) -> str:
    """The machine may trap on a zero divisor, and on the least integer divided by -1."""
    if is_safe:
        return f"{a} {operator} {b}"
    zero, one = out.spread(0, dtype, width), out.spread(1, dtype, width)
    traps = f"({b} == {zero})"
    if dtype.kind == "i":
        negates = f"({b} == {out.spread(-1, dtype, width)})"
        traps, a = f"({traps} | {negates})", f"({negates} ? {_wrapped(out, dtype, width, '-', zero, a)} : {a})"
    return f"{a} {operator} ({traps} ? {one} : {b})"


def convert(out: CWriter, x: str, source: DType, target: DType, width: int) -> str:
    def plainly(text: str, dtype: DType) -> str:
        return f"({out.type(dtype)})({text})" if width == 1 else f"convert_{out.type(dtype, width)}({text})"

    def function(body: str) -> str:
        name = f"{source.name}_to_{target.name}_{width}"
        return f"{out.helper(name, out.type(target, width), f'{out.type(source, width)} x', body)}({x})"

    if target is BOOL:
        return _as_mask(f"{x} != {out.spread(0, source, width)}", source, width)
    if source is BOOL:
        return choose(out, target, width, x, out.spread(1, target, width), out.spread(0, target, width))
    if (source, target) in out.dialect.conversions:
        return function(out.dialect.conversions[source, target].format(n=width if width > 1 else ""))
    if source is BFLOAT16:
        return out.bitcast(f"{plainly(x, UINT32)} << 16", FLOAT32, width)
    if target is BFLOAT16:  # to nearest, ties to even
        bits, nan = out.bitcast("x", UINT32, width), out.spread(0x7FC0, UINT32, width)
        rounded = f"x != x ? {nan} : ({bits} + 0x7fffU + ({bits} >> 16 & 1U)) >> 16"
        return function(f"return {plainly(rounded, UINT16)};")
    if source.is_float and not target.is_float and target not in (INT32, INT64, UINT64):
        x = plainly(x, INT32 if target.size < 4 else INT64)  # narrow types wrap, as they do in PyTorch
    return plainly(x, target)
