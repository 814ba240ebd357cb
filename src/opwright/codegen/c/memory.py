"""Loads and stores in C."""

from opwright.codegen.c.arithmetic import choose, convert
from opwright.codegen.c.text import Pieces, Writer
from opwright.codegen.loop_ir import Address, Value
from opwright.ir.dtypes import BOOL, UINT8, DType

# OpenCL C has no masked access, but a driver that is built on Clang has the processor's own.
# By the element's size and the lanes: the macro that announces it, a load and a store.
_AVX512_MASK = "__builtin_ia32_cvtd2mask512(m)", "__builtin_ia32_cvtd2mask256(m)"
_MASKED = {
    (4, 16): (
        "__AVX512DQ__",
        f"__builtin_ia32_loadups512_mask((const float *)(ulong)p, (float16)(0), {_AVX512_MASK[0]})",
        f"__builtin_ia32_storeups512_mask((float *)(ulong)p, as_float16(x), {_AVX512_MASK[0]})",
    ),
    (4, 8): (
        "__AVX__",
        "__builtin_ia32_maskloadps256((const void *)(ulong)p, m)",
        "__builtin_ia32_maskstoreps256((void *)(ulong)p, m, as_float8(x))",
    ),
    (8, 8): (
        "__AVX512VL__",
        f"__builtin_ia32_loadupd512_mask((const double *)(ulong)p, (double8)(0), {_AVX512_MASK[1]})",
        f"__builtin_ia32_storeupd512_mask((double *)(ulong)p, as_double8(x), {_AVX512_MASK[1]})",
    ),
}


def stored_type(dtype: DType) -> DType:
    return UINT8 if dtype is BOOL else dtype


def read(out: Writer, address: Address, lanes: int) -> Pieces:
    dtype, width = stored_type(address.memory.dtype), out.width(lanes)
    pieces = _read_vector(out, address, dtype, lanes) if width > 1 else _read_lanes(out, address, dtype, lanes)
    if address.memory.dtype is BOOL:
        pieces = tuple(out.define(out.type(BOOL, width), convert(out, x, dtype, BOOL, width)) for x in pieces)
    return pieces


def store(out: Writer, address: Address, value: Value) -> None:
    dtype, width, lanes = stored_type(value.dtype), out.width(value.lanes), value.lanes
    pieces, masks = out.pieces(value), _masks(out, address, lanes)
    if value.dtype is BOOL:
        pieces = tuple(out.define(out.type(dtype, width), convert(out, x, BOOL, dtype, width)) for x in pieces)
    if width > 1 and _is_contiguous(address) and address.mask:
        function = _masked_access(out, dtype, lanes, is_store=True)
        out.line(f"{function}({_pointer(out, address)}, {out.pieces(address.mask)[0]}, {pieces[0]});")
    elif _is_packed(out, address, lanes):
        pack = out.dialect.pack.format(type=out.type(dtype), n=lanes)
        whole = pieces[0] if width > 1 else out.dialect.pack_of.format(pack=pack, items=", ".join(pieces))
        text = out.dialect.store_pack.format(n=lanes, pack=pack, x=whole, pointer=_pointer(out, address))
        out.line(f"if ({masks[0]}) {text}" if masks[0] else text)
    else:
        if width > 1:
            whole = out.define(out.type(dtype, width), pieces[0])
            pieces = tuple(f"{whole}.s{lane:x}" for lane in range(lanes))
        for element, mask, x in zip(_elements(out, address, lanes), masks, pieces, strict=True):
            out.line(f"if ({mask}) {element} = {x};" if mask else f"{element} = {x};")


def _read_lanes(out: Writer, address: Address, dtype: DType, lanes: int) -> Pieces:
    dialect, kind, masks = out.dialect, out.type(dtype), _masks(out, address, lanes)
    zero = out.constant(0, dtype)
    if _is_packed(out, address, lanes):
        pack = dialect.pack.format(type=kind, n=lanes)
        text = dialect.load_pack.format(n=lanes, pack=pack, pointer=_pointer(out, address))
        zeros = dialect.pack_of.format(pack=pack, items=zero)
        whole = out.define(pack, f"{masks[0]} ? {text} : {zeros}" if masks[0] else text)
        return tuple(dialect.pack_lane.format(x=whole, lane=lane) for lane in range(lanes))
    pairs = zip(_elements(out, address, lanes), masks, strict=True)
    return tuple(out.define(kind, f"{mask} ? {element} : {zero}" if mask else element) for element, mask in pairs)


def _read_vector(out: Writer, address: Address, dtype: DType, lanes: int) -> Pieces:
    kind, mask = out.type(dtype, lanes), out.pieces(address.mask)[0] if address.mask else None
    if _is_contiguous(address):
        pointer = _pointer(out, address)
        text = f"{_masked_access(out, dtype, lanes)}({pointer}, {mask})" if mask else f"vload{lanes}(0, {pointer})"
    elif mask is None:
        text = out.vector(dtype, _elements(out, address, lanes))
    else:  # lanes that are left out read the first element, which every buffer has
        offset, base = address.offset, base_of(out, address)
        safe = choose(out, offset.dtype, lanes, mask, out.pieces(offset)[0], out.spread(0, offset.dtype, lanes))
        offsets = out.define(out.type(offset.dtype, lanes), safe)
        gathered = out.vector(dtype, [f"{base}[{offsets}.s{lane:x}]" for lane in range(lanes)])
        text = choose(out, dtype, lanes, mask, gathered, out.spread(0, dtype, lanes))
    return (out.define(kind, text),)


def _masked_access(out: Writer, dtype: DType, lanes: int, is_store: bool = False) -> str:
    scalar, kind = out.type(dtype), out.type(dtype, lanes)
    each = f"for (int n = 0; n < {lanes}; n++) if (((int *)&m)[n])"
    if is_store:
        body = f"{each} p[n] = (({scalar} *)&x)[n];"
    else:
        body = f"{kind} x = 0; {each} (({scalar} *)&x)[n] = p[n]; return x;"
    if (found := _MASKED.get((dtype.size, lanes))) is not None:
        native = f"{found[2]};" if is_store else f"return as_{kind}({found[1]});"
        body = f"\n#ifdef {found[0]}\n  {native}\n#else\n  {body}\n#endif\n"
    if is_store:
        return out.helper(f"store_masked_{kind}", "void", f"__global {scalar} *p, int{lanes} m, {kind} x", body)
    return out.helper(f"load_masked_{kind}", kind, f"__global const {scalar} *p, int{lanes} m", body)


def _is_contiguous(address: Address) -> bool:
    return address.stride is None and address.offset.lanes == 1


def _is_packed(out: Writer, address: Address, lanes: int) -> bool:
    if lanes == 1 or not _is_contiguous(address) or address.memory.local:
        return False
    is_placed = address.is_aligned or not out.dialect.packs_need_alignment
    return is_placed and len(set(_masks(out, address, lanes))) == 1


def _masks(out: Writer, address: Address, lanes: int) -> tuple[str, ...]:
    masks = out.lanes(address.mask) if address.mask else ("",)
    return masks * (lanes // len(masks))


def _pointer(out: Writer, address: Address) -> str:
    return f"{base_of(out, address)} + {out.pieces(address.offset)[0]}"


def base_of(out: Writer, address: Address) -> str:
    memory = address.memory
    if memory.scratch is None:
        return out.names[memory][0]
    return f"((__global {out.type(stored_type(memory.dtype))} *)(scratch + {out.pieces(memory.scratch)[0]}))"


def _elements(out: Writer, address: Address, lanes: int) -> list[str]:
    base, offsets = base_of(out, address), out.lanes(address.offset)
    if len(offsets) == lanes:
        return [f"{base}[{offset}]" for offset in offsets]
    stride = f" * {out.pieces(address.stride)[0]}" if address.stride else ""
    return [f"{base}[{offsets[0]} + {lane}{stride}]" for lane in range(lanes)]
