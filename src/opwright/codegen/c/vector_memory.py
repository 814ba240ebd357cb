"""Loads and stores of OpenCL vectors, for CPU drivers.

OpenCL C has no masked access and no gather, but a driver that is built on Clang has the processor's own. Any other
gets a loop over the lanes.
"""

from opwright.codegen.c.text import CWriter
from opwright.ir.dtypes import DType

_MASK16, _MASK8 = "__builtin_ia32_cvtd2mask512(m)", "__builtin_ia32_cvtd2mask256(m)"
_HOST = "(void *)(ulong)p"


def _in_halves(template: str) -> list[str]:
    return [template.format(half=half, mask=_MASK16 + shift) for half, shift in (("lo", ""), ("hi", " >> 8"))]


_GATHERS = _in_halves(f"__builtin_ia32_gatherdiv16sf((float8)(0), {_HOST}, at.{{half}}, {{mask}}, 4)")
_SCATTERS = _in_halves(f"__builtin_ia32_scatterdiv16sf({_HOST}, {{mask}}, at.{{half}}, as_float16(x).{{half}}, 4)")
# By the kind of access, the element's size and the lanes: the macro that announces the instruction, and its use.
_INSTRUCTIONS = {
    ("load", 4, 16): ("__AVX512DQ__", f"__builtin_ia32_loadups512_mask({_HOST}, (float16)(0), {_MASK16})"),
    ("store", 4, 16): ("__AVX512DQ__", f"__builtin_ia32_storeups512_mask({_HOST}, as_float16(x), {_MASK16})"),
    ("gather", 4, 16): ("__AVX512DQ__", f"(float16)(as_float8({_GATHERS[0]}), as_float8({_GATHERS[1]}))"),
    ("scatter", 4, 16): ("__AVX512DQ__", "; ".join(_SCATTERS)),
    ("load", 4, 8): ("__AVX__", f"__builtin_ia32_maskloadps256({_HOST}, m)"),
    ("store", 4, 8): ("__AVX__", f"__builtin_ia32_maskstoreps256({_HOST}, m, as_float8(x))"),
    ("load", 8, 8): ("__AVX512VL__", f"__builtin_ia32_loadupd512_mask({_HOST}, (double8)(0), {_MASK8})"),
    ("store", 8, 8): ("__AVX512VL__", f"__builtin_ia32_storeupd512_mask({_HOST}, as_double8(x), {_MASK8})"),
}


def whole(out: CWriter, dtype: DType, lanes: int, pointer: str) -> str:
    """The vector at `pointer`, as something to read or assign. `vload` would be a call for the driver to inline."""
    kind = out.type(dtype, lanes)
    out.helpers[f"loose_{kind}"] = f"typedef {kind} __attribute__((aligned({dtype.size}))) loose_{kind};"
    return f"*(__global loose_{kind} *)({pointer})"


def masked(out: CWriter, access: str, dtype: DType, lanes: int) -> str:
    """A function of a pointer, the lanes' offsets for a "gather" or a "scatter", a mask, and what is to be stored."""
    scalar, kind = out.type(dtype), out.type(dtype, lanes)
    is_read, is_indexed = access in ("load", "gather"), access in ("gather", "scatter")
    each, element = f"for (int n = 0; n < {lanes}; n++) if (((int *)&m)[n])", f"(({scalar} *)&x)[n]"
    place = "p[((long *)&at)[n]]" if is_indexed else "p[n]"
    body = f"{kind} x = 0; {each} {element} = {place}; return x;" if is_read else f"{each} {place} = {element};"
    parameters = [f"__global {'const ' * is_read}{scalar} *p", *[f"long{lanes} at"] * is_indexed, f"int{lanes} m"]
    name = f"{access}_masked_{kind}"
    head = f"{kind if is_read else 'void'} {name}({', '.join(parameters + [f'{kind} x'] * (not is_read))})"
    text = f"RARE {head} {{ {body} }}"
    if (found := _INSTRUCTIONS.get((access, dtype.size, lanes))) is not None:
        native = f"return as_{kind}({found[1]});" if is_read else f"{found[1]};"
        text = f"#ifdef {found[0]}\nFUNCTION {head} {{ {native} }}\n#else\n{text}\n#endif"
    out.helpers[name] = text
    return name
