"""Control flow and memory access as LLVM instructions."""

from opwright.codegen.llvm.arithmetic import compute
from opwright.codegen.llvm.matrix_instructions import dot_product
from opwright.codegen.llvm.text import LlvmWriter, constant, suffix_of, type_of, vector_of
from opwright.codegen.loop_ir import nodes as ir
from opwright.ir.dtypes import BOOL, INT8, INT64, DType
from opwright.ir.primitives import CHECKS


class Printer:
    """`names` gives the text of each value, variable and buffer that exists before the first statement."""

    def __init__(self, out: LlvmWriter, names: dict[object, str]) -> None:
        self.out = out
        self.names = names
        self.block = "entry"

    def text(self, value: ir.Register) -> str:
        return constant(value.dtype, value.items) if isinstance(value, ir.Literal) else self.names[value]

    def typed(self, value: ir.Register) -> str:
        return f"{type_of(value.dtype, value.lanes)} {self.text(value)}"

    def print(self, block: ir.Block) -> None:
        out, names = self.out, self.names
        for statement in block:
            match statement:
                case ir.Arithmetic(result, _, operands):
                    names[result] = compute(out, statement, [self.text(operand) for operand in operands])
                case ir.Shuffle(result, sources, picks):
                    texts = [self.text(source) for source in sources]
                    names[result] = out.shuffle(type_of(result.dtype), sources[0].lanes, texts, list(picks))
                case ir.AnyLane(result, source):
                    name = f"llvm.vector.reduce.or.{suffix_of(BOOL, source.lanes)}"
                    names[result] = out.call(name, "i1", self.typed(source))
                case ir.MultiplyAccumulate(instruction, (sums,), words):
                    kind = type_of(sums.dtype, sums.lanes)
                    before = out.value(f"load {kind}, ptr {names[sums]}")
                    after = dot_product(out, instruction, before, *map(self.text, words))
                    out.line(f"store {kind} {after}, ptr {names[sums]}")
                case ir.LoadTile(tile, None):
                    out.call("llvm.x86.tilezero", "void", f"i8 {tile}")
                case ir.LoadTile(tile, ir.Address() as address):
                    self._move_tile("llvm.x86.tileloadd64", tile, address)
                case ir.StoreTile(tile, address):
                    self._move_tile("llvm.x86.tilestored64", tile, address)
                case ir.MultiplyTiles(instruction, tile, left, right):
                    out.call(instruction.spelling, "void", *(f"i8 {number}" for number in (tile, left, right)))
                case ir.MemoryRead(result, address):
                    names[result] = self._read(address, result.lanes)
                case ir.MemoryWrite(address, value):
                    self._store(address, value)
                case ir.Prefetch(address, level):
                    pointer = f"ptr {self._pointer(address)}"
                    out.call("llvm.prefetch.p0", "void", pointer, "i32 0", f"i32 {4 - level}", "i32 1")
                case ir.Fetch(result, variable):
                    names[result] = out.value(f"load {type_of(result.dtype, result.lanes)}, ptr {names[variable]}")
                case ir.Assign(variable, value):
                    out.line(f"store {self.typed(value)}, ptr {names[variable]}")
                case ir.For():
                    self._loop(statement)
                case ir.If(condition, body, likely):
                    then, after = out.fresh("then"), out.fresh("after")
                    weights = "" if likely else ', !prof !{!"branch_weights", i32 1, i32 2000}'
                    out.line(f"br {self.typed(condition)}, label %{then}, label %{after}{weights}")
                    self.enter(then)
                    self.print(body)
                    out.line(f"br label %{after}")
                    self.enter(after)
                case ir.Fail(check):
                    out.line(f"store atomic i32 {list(CHECKS).index(check) + 1}, ptr %status monotonic, align 4")

    def enter(self, label: str) -> None:
        self.out.label(label)
        self.block = label

    def _loop(self, loop: ir.For) -> None:
        out = self.out
        body, latch, after, following = out.fresh("loop"), out.fresh("latch"), out.fresh("after"), out.fresh("%next")
        start, stop, before = self.text(loop.start), self.text(loop.stop), self.block
        out.line(f"br i1 {out.value(f'icmp slt i64 {start}, {stop}')}, label %{body}, label %{after}")
        self.enter(body)
        counter = self.names[loop.counter] = out.value(f"phi i64 [{start}, %{before}], [{following}, %{latch}]")
        self.print(loop.body)
        out.line(f"br label %{latch}")
        self.enter(latch)
        out.line(f"{following} = add nsw i64 {counter}, {self.text(loop.step)}")
        out.line(f"br i1 {out.value(f'icmp slt i64 {following}, {stop}')}, label %{body}, label %{after}")
        self.enter(after)

    def _move_tile(self, intrinsic: str, tile: int, address: ir.Address) -> None:
        assert address.stride is not None
        pitch = self.out.value(f"mul {self.typed(address.stride)}, {address.memory.dtype.size}")
        self.out.call(intrinsic, "void", f"i8 {tile}", f"ptr {self._pointer(address)}", f"i64 {pitch}")

    def _pointer(self, address: ir.Address) -> str:
        memory = address.memory.whole or address.memory
        base = self.names.get(memory)
        if base is None:
            assert memory.scratch is not None
            base = self.out.value(f"getelementptr i8, ptr %scratch, {self.typed(memory.scratch)}")
        return self.out.value(f"getelementptr {type_of(_stored(address))}, ptr {base}, {self.typed(address.offset)}")

    def _read(self, address: ir.Address, lanes: int) -> str:
        out, dtype, pointer = self.out, _stored(address), self._pointer(address)
        kind, scalar = type_of(dtype, lanes), type_of(dtype)
        alignment = (address.memory.whole or address.memory).dtype.size
        if address.stride is not None:  # plain loads beat the gather instruction when the addresses are this regular
            value = "poison"
            for lane in range(lanes):
                element = out.value(f"load {scalar}, ptr {pointer}, align {alignment}")
                value = out.value(f"insertelement {kind} {value}, {scalar} {element}, i32 {lane}")
                pointer = out.value(f"getelementptr {scalar}, ptr {pointer}, {self.typed(address.stride)}")
        elif address.offset.lanes > 1 or (address.mask and lanes > 1):
            name, place, mask = self._masked("gather", "load", address, pointer, lanes)
            value = out.call(name, kind, place, f"i32 {alignment}", mask, f"{kind} zeroinitializer")
        else:
            if address.mask:
                pointer = out.value(f"select {self.typed(address.mask)}, ptr {pointer}, ptr @zero")
            value = out.value(f"load {kind}, ptr {pointer}, align {alignment}")
        return out.value(f"icmp ne {kind} {value}, zeroinitializer") if address.memory.dtype is BOOL else value

    def _store(self, address: ir.Address, value: ir.Register) -> None:
        out, dtype, lanes, pointer = self.out, _stored(address), value.lanes, self._pointer(address)
        kind, text = type_of(dtype, lanes), self.text(value)
        if value.dtype is BOOL:
            text = out.value(f"zext {self.typed(value)} to {kind}")
        if address.stride is not None:
            stride = out.shuffle("i64", 1, [self.text(address.stride)], [0] * lanes)
            steps = out.value(f"mul <{lanes} x i64> {stride}, {constant(INT64, tuple(range(lanes)))}")
            pointer = out.value(f"getelementptr {type_of(dtype)}, ptr {pointer}, <{lanes} x i64> {steps}")
        if address.stride is not None or address.offset.lanes > 1 or (address.mask and lanes > 1):
            name, place, mask = self._masked("scatter", "store", address, pointer, lanes)
            out.call(name, "void", f"{kind} {text}", place, f"i32 {dtype.size}", mask)
            return
        if address.mask:
            pointer = out.value(f"select {self.typed(address.mask)}, ptr {pointer}, ptr %unwanted")
        out.line(f"store {kind} {text}, ptr {pointer}, align {dtype.size}")

    def _masked(
        self, scattered: str, contiguous: str, address: ir.Address, pointer: str, lanes: int
    ) -> tuple[str, str, str]:
        """An intrinsic's name, and its pointer and mask arguments."""
        mask = self.typed(address.mask) if address.mask else f"<{lanes} x i1> splat (i1 true)"
        suffix = suffix_of(_stored(address), lanes)
        if address.offset.lanes > 1 or address.stride is not None:
            return f"llvm.masked.{scattered}.{suffix}.v{lanes}p0", f"{vector_of('ptr', lanes)} {pointer}", mask
        return f"llvm.masked.{contiguous}.{suffix}.p0", f"ptr {pointer}", mask


def _stored(address: ir.Address) -> DType:
    return INT8 if address.memory.dtype is BOOL else address.memory.dtype
