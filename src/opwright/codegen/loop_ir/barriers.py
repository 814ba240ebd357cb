"""Dropping the barriers that follow another with no access to shared memory between them."""

from opwright.codegen.loop_ir import nodes as ir


def drop_idle_barriers(block: ir.Block, is_clean: bool = True) -> None:
    """`is_clean` says that nothing which work-items share has been touched since the last barrier."""
    kept: ir.Block = []
    for statement in block:
        if isinstance(statement, ir.For | ir.DoWhile | ir.If):
            comes_round = not isinstance(statement, ir.If)
            drop_idle_barriers(statement.body, _after(statement, is_clean) if comes_round else is_clean)
        if not (is_clean and isinstance(statement, ir.Barrier)):
            kept.append(statement)
        is_clean = _after(statement, is_clean)
    block[:] = kept


def _after(statement: ir.Operation, is_clean: bool) -> bool:
    match statement:
        case ir.Barrier():
            return True
        case ir.MemoryRead(_, address) | ir.MemoryWrite(address):
            return is_clean and (bool(address.memory.private) or not address.memory.is_written)
        case ir.For(body=body) | ir.DoWhile(body) | ir.If(body=body) if is_clean:
            for inner in body:
                is_clean = _after(inner, is_clean)
    return is_clean
