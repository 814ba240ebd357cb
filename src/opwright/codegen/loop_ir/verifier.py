"""The rules that every function of the loop IR obeys. A breach is a bug in the lowering."""

from collections.abc import Sequence

from opwright.codegen.loop_ir import nodes as ir
from opwright.errors import OpwrightError
from opwright.ir.dtypes import BOOL
from opwright.ir.primitives import BITCAST, CAST


def verify_function(function: ir.Function) -> None:
    parameters = (function.begin, function.end, function.item, *function.scalars.values(), *function.integers.values())
    _verify_block(function, function.body, set(parameters), set())


def _verify_block(function: ir.Function, block: ir.Block, visible: set[object], defined: set[object]) -> None:
    """What a block defines is `visible` to the rest of it, and no further."""
    own: list[object] = []
    for statement in block:
        for register in filter(None, _operands(statement)):
            _require(isinstance(register, ir.Literal) or register in visible, "a register is used out of its scope")
        _verify_types(function, statement)
        if isinstance(statement, ir.For):
            visible.add(statement.counter)
            _verify_block(function, statement.body, visible, defined)
            visible.remove(statement.counter)
        elif isinstance(statement, ir.If | ir.DoWhile):
            _verify_block(function, statement.body, visible, defined)
        elif (result := getattr(statement, "result", None)) is not None:
            _require(result not in defined, "a register is assigned twice")
            defined.add(result)
            visible.add(result)
            own.append(result)
    visible.difference_update(own)


def _operands(statement: ir.Operation) -> Sequence[ir.Register | None]:
    match statement:
        case ir.Arithmetic(_, _, operands) | ir.Shuffle(_, operands) | ir.MultiplyAccumulate(_, _, operands):
            return operands
        case ir.AnyLane(_, source) | ir.WarpShuffle(_, source) | ir.Assign(_, source) | ir.If(source):
            return [source]
        case ir.MemoryRead(_, address) | ir.Prefetch(address) | ir.LoadTile(_, address) | ir.StoreTile(_, address):
            return (address.offset, address.stride, address.mask, address.memory.scratch) if address else ()
        case ir.MemoryWrite(address, value):
            return address.offset, address.stride, address.mask, address.memory.scratch, value
        case ir.For(_, start, stop, step):
            return start, stop, step
    return ()


def _verify_types(function: ir.Function, statement: ir.Operation) -> None:
    match statement:
        case ir.Arithmetic(result, primitive, operands):
            _require(all(operand.lanes == result.lanes for operand in operands), f"{primitive} mixes widths")
            types = {operand.dtype for operand in operands[primitive.conditions :]}
            _require(len(types) == 1 or primitive in (CAST, BITCAST), f"{primitive} mixes the types {types}")
        case ir.Shuffle(result, sources, picks):
            is_inside = all(0 <= pick < sum(source.lanes for source in sources) for pick in picks)
            _require(is_inside and len(picks) == result.lanes, "a shuffle picks a lane that is not there")
        case ir.MemoryRead(value, address) | ir.MemoryWrite(address, value):
            _require(value.dtype is address.memory.dtype, "memory is accessed as another type")
            _require(address.offset.lanes in (1, value.lanes), "an access has offsets of another width")
            mask = address.mask
            _require(mask is None or (mask.dtype, mask.lanes) == (BOOL, value.lanes), "a mask does not fit its access")
        case ir.Fetch(value, local) | ir.Assign(local, value):
            _require((value.dtype, value.lanes) == (local.dtype, local.lanes), "a local changes its type")
        case ir.For(counter, start, stop, step):
            is_alike = all((bound.dtype, bound.lanes) == (counter.dtype, 1) for bound in (start, stop, step))
            _require(is_alike, "a loop's bounds are not scalars of its counter's type")
        case ir.If(condition):
            _require((condition.dtype, condition.lanes) == (BOOL, 1), "a branch is not on one boolean")
        case ir.Fail():
            _require(function.can_fail, "a function fails without saying that it can")


def _require(holds: bool, breach: str) -> None:
    if not holds:
        raise OpwrightError(f"invalid loop IR: {breach}")
