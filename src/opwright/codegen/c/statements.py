"""Blocks of the loop IR in C."""

from opwright.codegen.c.arithmetic import compute
from opwright.codegen.c.matrix_instructions import matrix_function
from opwright.codegen.c.memory import base_of, read, store
from opwright.codegen.c.text import CWriter, Pieces
from opwright.codegen.loop_ir import nodes as ir
from opwright.ir.dtypes import BOOL
from opwright.ir.primitives import CHECKS


def print_block(out: CWriter, block: ir.Block) -> None:
    names = out.names
    for statement in block:
        match statement:
            case ir.Arithmetic(result, _, operands):
                width = out.width(result.lanes)
                kind, lanes = out.type(result.dtype, width), list(zip(*map(out.pieces, operands), strict=True))
                known = {x: out.define(kind, compute(out, statement, width, *x)) for x in dict.fromkeys(lanes)}
                names[result] = tuple([known[x] for x in lanes])
            case ir.Shuffle(result):
                names[result] = _shuffle(out, statement)
            case ir.AnyLane(result, source):
                names[result] = (out.define("bool", _any_lane(out, source)),)
            case ir.WarpShuffle(result, source, distance):
                kind, promote = out.type(source.dtype), "+" * (source.dtype.size < 4)
                texts = (out.dialect.exchange.format(x=promote + x, distance=distance) for x in out.pieces(source))
                names[result] = tuple([out.define(kind, text) for text in texts])
            case ir.MultiplyAccumulate(instruction, sums, fragments):
                arguments = [*(names[variable][0] for variable in sums), *(out.pieces(x)[0] for x in fragments)]
                out.line(f"{matrix_function(out, instruction)}({', '.join(arguments)});")
            case ir.MemoryRead(result, address):
                names[result] = read(out, address, result.lanes)
            case ir.MemoryWrite(address, value):
                store(out, address, value)
            case ir.Prefetch(address, level):
                out.helpers["prefetch"] = _PREFETCH
                out.line(f"PREFETCH({base_of(out, address)} + {out.pieces(address.offset)[0]}, {level});")
            case ir.Fetch(result, variable):
                kind = out.type(result.dtype, out.width(result.lanes))
                names[result] = tuple([out.define(kind, name) for name in names[variable]])
            case ir.Assign(variable, value):
                for name, text in zip(names[variable], out.pieces(value), strict=True):
                    out.line(f"{name} = {text};")
            case ir.For():
                _loop(out, statement)
            case ir.DoWhile(body, again):
                _nested(out, "do", body, f" while ({names[again][0]});")
            case ir.If(condition, body):
                _nested(out, f"if ({out.pieces(condition)[0]})", body)
            case ir.Barrier():
                out.line(out.dialect.barrier_for_buffers if out.shares_writes else out.dialect.barrier)
            case ir.Fail(check):
                message = f"{type(CHECKS[check]).__name__}: {CHECKS[check]}"
                out.line(out.dialect.fail.format(number=list(CHECKS).index(check) + 1, message=message))


_PREFETCH = """#ifdef __x86_64__
#define PREFETCH(p, level) __builtin_prefetch((const void *)(ulong)(p), 0, 4 - level)
#else
#define PREFETCH(p, level)
#endif"""


def _loop(out: CWriter, loop: ir.For) -> None:
    """PoCL copies all the code after a barrier that might be passed over, so it is told which loops are entered."""
    (name,) = out.names[loop.counter] = (out.fresh("i"),)
    first, last, by = (out.pieces(bound)[0] for bound in (loop.start, loop.stop, loop.step))
    start, unroll = f"{out.type(loop.counter.dtype)} {name} = {first};", out.dialect.unroll.format(n=loop.unroll)
    if loop.is_entered and out.shares_writes:
        out.line(start)
        out.line(unroll)
        _nested(out, "do", loop.body, f" while (({name} += {by}) < {last});")
    else:
        out.line(unroll)
        _nested(out, f"for ({start} {name} < {last}; {name} += {by})", loop.body)


def _nested(out: CWriter, head: str, body: ir.Block, tail: str = "") -> None:
    out.line(f"{head} {{")
    out.depth += 1
    print_block(out, body)
    out.depth -= 1
    out.line("}" + tail)


def _shuffle(out: CWriter, shuffle: ir.Shuffle) -> Pieces:
    result, lanes = shuffle.result, [lane for source in shuffle.sources for lane in out.lanes(source)]
    picked = [lanes[pick] for pick in shuffle.picks]
    if not out.target.has_simd_registers:
        return tuple(picked)
    if result.lanes == 1:
        return (out.define(out.type(result.dtype), picked[0]),)
    return (out.define(out.type(result.dtype, result.lanes), out.vector(result.dtype, picked)),)


def _any_lane(out: CWriter, mask: ir.Register) -> str:
    pieces, lanes = out.pieces(mask), mask.lanes
    if len(pieces) == lanes:
        return " | ".join(dict.fromkeys(pieces))
    body = f"return {' | '.join(f'm.s{lane:x}' for lane in range(lanes))};"
    if lanes == 16:
        body = f"\n#ifdef __AVX512DQ__\n  return __builtin_ia32_cvtd2mask512(m);\n#else\n  {body}\n#endif\n"
    return f"{out.helper(f'any_of_{lanes}', 'bool', f'{out.type(BOOL, lanes)} m', body)}({pieces[0]})"
