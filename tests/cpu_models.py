"""Plain models of the CPUs' matrix instructions, from their manuals, so that any host runs the code around them."""

import ctypes
import re
import threading

import numpy as np

# The types of the two operands' elements, by a part of the intrinsic's name.
_DOTS = {
    "vpdpbusd": ("uint8", "int8"),
    "pmadd.wd": ("int16", "int16"),
    "sdot": ("int8", "int8"),
    "udot": ("uint8", "uint8"),
    "dpbf16ps.512": ("bfloat16", "bfloat16"),
    "bfdot": ("bfloat16", "bfloat16"),
}
_TILE_PRODUCTS = {
    "tdpbssd": ("int8", "int8"),
    "tdpbsud": ("int8", "uint8"),
    "tdpbusd": ("uint8", "int8"),
    "tdpbuud": ("uint8", "uint8"),
    "tdpbf16ps": ("bfloat16", "bfloat16"),
    "tdpfp16ps": ("float16", "float16"),
}
_DECLARATION = re.compile(r"^declare (void|<(\d+) x \w+>) @llvm\.((?:x86|aarch64)\.[\w.]+)\((.*)\)$", re.M)


def _dot(name, result, lanes, parameters, types):
    """Each lane's sum gains the products of the elements that lie in that lane of the two operands."""
    words, is_float = f"<{lanes} x i32>", types[0] == "bfloat16"
    bits = int(re.search(r"\d+", types[0])[0])
    lines, total = [], "%p0" if len(parameters) == 3 else "zeroinitializer"
    for side, number in enumerate(range(len(parameters))[-2:]):
        lines.append(f"%w{side} = bitcast {parameters[number]} %p{number} to {words}")
    for n in range(32 // bits):
        for side, kind in enumerate(types):
            lines.append(f"%top{side}{n} = shl {words} %w{side}, splat (i32 {32 - bits * (n + 1)})")
            if is_float:
                lines.append(f"%bits{side}{n} = and {words} %top{side}{n}, splat (i32 -65536)")
                lines.append(f"%x{side}{n} = bitcast {words} %bits{side}{n} to {result}")
            else:
                shift = "lshr" if kind.startswith("u") else "ashr"
                lines.append(f"%x{side}{n} = {shift} {words} %top{side}{n}, splat (i32 {32 - bits})")
        lines.append(f"%product{n} = {'f' * is_float}mul {result} %x0{n}, %x1{n}")
        lines.append(f"%sum{n} = {'f' * is_float}add {result} {total}, %product{n}")
        total = f"%sum{n}"
    head = ", ".join(f"{kind} %p{n}" for n, kind in enumerate(parameters))
    return "\n".join([f"define internal {result} @model.{name}({head}) #0 {{", *lines, f"ret {result} {total}", "}"])


class _Amx:
    """Each thread has eight registers, once it has configured them."""

    def __init__(self):
        self.registers, self.faults = {}, []

    def run(self, name, *arguments):
        try:
            self._run(name, threading.get_ident(), *arguments)
        except Exception as error:  # it cannot pass through the kernel
            self.faults.append(error)

    def _run(self, name, thread, first=0, second=0, third=0):
        if name == "ldtilecfg":
            table = ctypes.string_at(first, 64)
            assert table[0] == 1 and not any(table[1:16] + table[32:48] + table[56:])
            shapes = zip(table[48:56], np.frombuffer(table[16:32], "<u2"), strict=True)
            self.registers[thread] = [np.zeros(shape, np.uint8) for shape in shapes]
            return
        tiles = self.registers.pop(thread) if name == "tilerelease" else self.registers[thread]
        if name == "tilezero":
            tiles[first][:] = 0
        elif name in ("tileloadd64", "tilestored64"):
            for n, row in enumerate(tiles[first]):
                places = row.ctypes.data, second + n * third
                ctypes.memmove(*places[:: 1 if name == "tileloadd64" else -1], len(row))
        elif name in _TILE_PRODUCTS:
            assert len({first, second, third}) == 3
            a, b = map(self._elements, (tiles[second], tiles[third]), _TILE_PRODUCTS[name])
            sums = tiles[first].view(np.float32 if a.dtype == np.float64 else np.int32)
            with np.errstate(all="ignore"):
                sums[:] = sums + np.einsum("mkt,knt->mn", a, b)

    @staticmethod
    def _elements(tile, kind):
        """By row, by word and by place in the word."""
        with np.errstate(all="ignore"):
            own = (tile.view("<u2").astype("<u4") << 16).view("<f4") if kind == "bfloat16" else tile.view(kind)
            return own.astype(np.float64 if "float" in kind else np.int64).reshape(len(tile), tile.shape[1] // 4, -1)


AMX = _Amx()
_TILE_INTRINSICS = [*_TILE_PRODUCTS, "ldtilecfg", "tilerelease", "tilezero", "tileloadd64", "tilestored64"]
_CALLBACK = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)(lambda n, *rest: AMX.run(_TILE_INTRINSICS[n], *rest))


def _tile_call(name, parameters):
    head = ", ".join(f"{kind} %p{n}" for n, kind in enumerate(parameters))
    casts = {"ptr": "ptrtoint", "i8": "zext", "i64": "bitcast"}
    lines = [f"%a{n} = {casts[kind]} {kind} %p{n} to i64" for n, kind in enumerate(parameters)]
    numbers = [_TILE_INTRINSICS.index(name.split(".")[1]), *(f"%a{n}" for n in range(len(parameters))), 0, 0, 0][:4]
    address = ctypes.cast(_CALLBACK, ctypes.c_void_p).value
    lines.append(f"call void inttoptr (i64 {address} to ptr)({', '.join(f'i64 {n}' for n in numbers)})")
    return "\n".join([f"define internal void @model.{name}({head}) #0 {{", *lines, "ret void", "}"])


def with_models(source):
    """A kernel's LLVM IR, with a function in place of each of these intrinsics."""
    for match in _DECLARATION.finditer(source):
        declaration, result, lanes, name, parameters = match[0], *match.groups()
        parameters = parameters.split(", ") if parameters else []
        if name.split(".")[1] in _TILE_INTRINSICS:
            model = _tile_call(name, parameters)
        elif types := next((types for part, types in _DOTS.items() if f".{part}" in name), None):
            model = _dot(name, result, lanes, parameters, types)
        else:
            continue
        source = source.replace(declaration, model).replace(f"@llvm.{name}(", f"@model.{name}(")
    return source
