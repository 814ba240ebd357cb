"""Loads and stores in C."""

from opwright.codegen.c.arithmetic import convert
from opwright.codegen.c.text import CWriter, Pieces
from opwright.codegen.c.vector_memory import masked, whole
from opwright.codegen.loop_ir.nodes import Address, Register
from opwright.ir.dtypes import BOOL, INT64, UINT8, DType


def stored_type(dtype: DType) -> DType:
    return UINT8 if dtype is BOOL else dtype


def read(out: CWriter, address: Address, lanes: int) -> Pieces:
    dtype, width = stored_type(address.memory.dtype), out.width(lanes)
    pieces = _read_vector(out, address, dtype, lanes) if width > 1 else _read_lanes(out, address, dtype, lanes)
    if address.memory.dtype is BOOL:
        pieces = tuple(out.define(out.type(BOOL, width), convert(out, x, dtype, BOOL, width)) for x in pieces)
    return pieces


def store(out: CWriter, address: Address, value: Register) -> None:
    dtype, width, lanes = stored_type(value.dtype), out.width(value.lanes), value.lanes
    pieces, masks = out.pieces(value), _masks(out, address, lanes)
    if value.dtype is BOOL:
        pieces = tuple(out.define(out.type(dtype, width), convert(out, x, BOOL, dtype, width)) for x in pieces)
    if width > 1:
        _store_vector(out, address, dtype, lanes, pieces[0])
    elif _is_packed(out, address, lanes):
        pack = out.dialect.pack.format(type=out.type(dtype), n=lanes)
        packed = out.dialect.pack_of.format(pack=pack, items=", ".join(pieces))
        text = out.dialect.store_pack.format(n=lanes, pack=pack, x=packed, pointer=_pointer(out, address))
        out.line(f"if ({masks[0]}) {text}" if masks[0] else text)
    else:
        for element, mask, x in zip(_elements(out, address, lanes), masks, pieces, strict=True):
            out.line(f"if ({mask}) {element} = {x};" if mask else f"{element} = {x};")


def _read_lanes(out: CWriter, address: Address, dtype: DType, lanes: int) -> Pieces:
    dialect, kind, masks = out.dialect, out.type(dtype), _masks(out, address, lanes)
    zero = out.constant(0, dtype)
    if _is_packed(out, address, lanes):
        pack = dialect.pack.format(type=kind, n=lanes)
        text = dialect.load_pack.format(n=lanes, pack=pack, pointer=_pointer(out, address))
        zeros = dialect.pack_of.format(pack=pack, items=zero)
        packed = out.define(pack, f"{masks[0]} ? {text} : {zeros}" if masks[0] else text)
        return tuple(dialect.pack_lane.format(x=packed, lane=lane) for lane in range(lanes))
    pairs = zip(_elements(out, address, lanes), masks, strict=True)
    return tuple(out.define(kind, f"{mask} ? {element} : {zero}" if mask else element) for element, mask in pairs)


def _read_vector(out: CWriter, address: Address, dtype: DType, lanes: int) -> Pieces:
    if address.mask or address.offset.lanes > 1:
        text = _masked_call(out, address, dtype, lanes, "load" if _is_contiguous(address) else "gather")
    elif _is_contiguous(address):
        text = whole(out, dtype, lanes, _pointer(out, address))
    else:
        text = out.vector(dtype, _elements(out, address, lanes))
    return (out.define(out.type(dtype, lanes), text),)


def _store_vector(out: CWriter, address: Address, dtype: DType, lanes: int, x: str) -> None:
    if _is_contiguous(address) and not address.mask:
        out.line(f"{whole(out, dtype, lanes, _pointer(out, address))} = {x};")
    else:
        out.line(f"{_masked_call(out, address, dtype, lanes, 'store' if _is_contiguous(address) else 'scatter', x)};")


def _masked_call(out: CWriter, address: Address, dtype: DType, lanes: int, access: str, *x: str) -> str:
    if address.offset.lanes > 1:
        place = [base_of(out, address), out.pieces(address.offset)[0]]
    else:
        numbers = out.vector(INT64, list(map(str, range(lanes))))
        place = [_pointer(out, address), *([f"{numbers} * {out.pieces(address.stride)[0]}"] if address.stride else [])]
    mask = out.pieces(address.mask)[0] if address.mask else out.spread(True, BOOL, lanes)
    return f"{masked(out, access, dtype, lanes)}({', '.join([*place, mask, *x])})"


def _is_contiguous(address: Address) -> bool:
    return address.stride is None and address.offset.lanes == 1


def _is_packed(out: CWriter, address: Address, lanes: int) -> bool:
    if lanes == 1 or not _is_contiguous(address) or (address.memory.local and not address.is_aligned):
        return False
    is_placed = address.is_aligned or not out.dialect.packs_need_alignment
    return is_placed and len(set(_masks(out, address, lanes))) == 1


def _masks(out: CWriter, address: Address, lanes: int) -> tuple[str, ...]:
    masks = out.lanes(address.mask) if address.mask else ("",)
    return masks * (lanes // len(masks))


def _pointer(out: CWriter, address: Address) -> str:
    return f"{base_of(out, address)} + {out.pieces(address.offset)[0]}"


def base_of(out: CWriter, address: Address) -> str:
    memory = address.memory
    if memory.scratch is None:
        return out.names[memory][0]
    pointer = out.dialect.pointer.format(type=out.type(stored_type(memory.dtype)))
    return f"(({pointer})(scratch + {out.pieces(memory.scratch)[0]}))"


def _elements(out: CWriter, address: Address, lanes: int) -> list[str]:
    base, offsets = base_of(out, address), out.lanes(address.offset)
    if len(offsets) == lanes:
        return [f"{base}[{offset}]" for offset in offsets]
    stride = f" * {out.pieces(address.stride)[0]}" if address.stride else ""
    return [f"{base}[{offsets[0]} + {lane}{stride}]" for lane in range(lanes)]
