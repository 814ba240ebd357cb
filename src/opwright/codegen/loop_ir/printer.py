"""A function of the loop IR as text."""

from opwright.codegen.loop_ir import nodes as ir
from opwright.ir.printer import format_node


def format_function(function: ir.Function) -> str:
    return _Printer(function).text


class _Printer:
    def __init__(self, function: ir.Function) -> None:
        self._names: dict[object, str] = {function.begin: "begin", function.end: "end", function.item: "item"}
        self._names |= {memory: f"buffer{slot}" for slot, memory in function.buffers.items()}
        self._names |= {memory: f"shared{n}" for n, memory in enumerate(function.local_arrays)}
        self._names |= {memory: f"private{n}" for n, memory in enumerate(function.private_arrays.values())}
        self._names |= {local: f"local{n}" for n, local in enumerate(function.variables)}
        self._first = len(self._names)
        self._lines = [f"tasks begin to end, of {format_node(function.tasks)}:"]
        for meaning, register in (*function.scalars.items(), *function.integers.items()):
            self._lines.append(f"  {self._declared(register)} = argument {format_node(meaning)}")
        self._block(function.body, "  ")
        self.text = "\n".join(self._lines)

    def _block(self, block: ir.Block, indent: str) -> None:
        for statement in block:
            self._lines.append(indent + self._statement(statement))
            if isinstance(statement, ir.For | ir.DoWhile | ir.If):
                self._block(statement.body, indent + "  ")

    def _statement(self, statement: ir.Operation) -> str:
        name, declared = self._name, self._declared
        match statement:
            case ir.Arithmetic(result, primitive, operands):
                return f"{declared(result)} = {primitive}({', '.join(map(name, operands))})"
            case ir.Shuffle(result, sources, picks):
                return f"{declared(result)} = shuffle({', '.join(map(name, sources))}, {list(picks)})"
            case ir.AnyLane(result, source):
                return f"{declared(result)} = any({name(source)})"
            case ir.WarpShuffle(result, source, distance):
                return f"{declared(result)} = exchange({name(source)}, {distance})"
            case ir.MultiplyAccumulate(instruction, sums, fragments):
                return f"{', '.join(map(name, sums))} += {instruction}({', '.join(map(name, fragments))})"
            case ir.LoadTile(tile, source):
                return f"tile{tile} = {self._address(source) if source else 0}"
            case ir.StoreTile(tile, address):
                return f"{self._address(address)} = tile{tile}"
            case ir.MultiplyTiles(instruction, tile, left, right):
                return f"tile{tile} += {instruction}(tile{left}, tile{right})"
            case ir.MemoryRead(result, address):
                return f"{declared(result)} = {self._address(address)}"
            case ir.MemoryWrite(address, value):
                return f"{self._address(address)} = {name(value)}"
            case ir.Prefetch(address, level):
                return f"prefetch {self._address(address)} to level {level}"
            case ir.Fetch(result, local):
                return f"{declared(result)} = {name(local)}"
            case ir.Assign(local, value):
                return f"{name(local)} = {name(value)}"
            case ir.For(counter, start, stop, step):
                return f"for {name(counter)} in range({name(start)}, {name(stop)}, {name(step)}):"
            case ir.DoWhile(_, again):
                return f"do while {name(again)}:"
            case ir.If(condition):
                return f"if {name(condition)}:"
            case ir.Fail(check):
                return f"fail {check}"
            case ir.Barrier():
                return "barrier"

    def _address(self, address: ir.Address) -> str:
        memory = address.memory.whole or address.memory
        place = self._name(memory) if memory.scratch is None else f"(scratch + {self._name(memory.scratch)})"
        place += f".as({address.memory.dtype})" * (memory is not address.memory)
        stride = f" by {self._name(address.stride)}" if address.stride else ""
        mask = f" if {self._name(address.mask)}" if address.mask else ""
        return f"{place}[{self._name(address.offset)}{stride}{mask}]"

    def _declared(self, register: ir.Register) -> str:
        return f"{self._name(register)}: {register.dtype}{f'x{register.lanes}' * (register.lanes > 1)}"

    def _name(self, item: object) -> str:
        if isinstance(item, ir.Literal):
            return str(item.items[0] if len(set(map(repr, item.items))) == 1 else list(item.items))
        return self._names.setdefault(item, f"r{len(self._names) - self._first}")
