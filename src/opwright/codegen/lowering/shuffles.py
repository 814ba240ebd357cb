"""Strided memory access in whole vectors and shuffles, which are several times faster than a gather."""

from collections.abc import Sequence

from opwright.codegen.loop_ir.builder import Builder, literal
from opwright.codegen.loop_ir.nodes import Address, Memory, Register
from opwright.ir.dtypes import BOOL
from opwright.ir.primitives import add


def read_strided(build: Builder, memory: Memory, start: Register, stride: int, lanes: int) -> Register:
    """For a small stride, or -1. The last vector is moved back so that nothing past the last lane is read."""
    wanted = [lane * stride for lane in range(lanes)]
    low, high = min(wanted), max(wanted) + 1
    firsts = [min(first, high - lanes) for first in range(low, high, lanes)]
    vectors = [build.read(Address(memory, build.compute(add, start, first)), lanes) for first in firsts]
    which = [(place - low) // lanes for place in wanted]
    return pick(build, vectors, [n * lanes + place - firsts[n] for n, place in zip(which, wanted, strict=True)])


def read_strided_where(build: Builder, memory: Memory, start: Register, stride: int, mask: Register) -> Register:
    """For a small positive stride. Only the wanted elements are read."""
    lanes, vectors = mask.lanes, []
    for first in range(0, (lanes - 1) * stride + 1, lanes):
        picks = [lanes if place % stride else place // stride for place in range(first, first + lanes)]
        wanted = build.shuffle([mask, literal(False, BOOL, lanes)], picks)
        vectors.append(build.read(Address(memory, build.compute(add, start, first), mask=wanted), lanes))
    return pick(build, vectors, range(0, lanes * stride, stride))


def read_transposed(
    build: Builder, memory: Memory, start: Register, stride: Register, count: int, lanes: int
) -> list[Register]:
    """`count` vectors whose lanes are `stride` apart, and which start at consecutive elements."""
    rows = []
    for _ in range(lanes):
        rows.append(build.read(Address(memory, start), count))
        start = build.compute(add, start, stride)
    while rows[0].lanes < lanes:
        rows = [build.shuffle(rows[n : n + 2], range(2 * rows[0].lanes)) for n in range(0, len(rows), 2)]
    # The vectors hold a lanes x count matrix row by row. Each round of unzipping moves one bit of the column number
    # from the bottom of an element's position to the top.
    for _ in range(count.bit_length() - 1):
        pairs = [rows[n : n + 2] for n in range(0, count, 2)]
        rows = [build.shuffle(pair, range(parity, 2 * lanes, 2)) for parity in (0, 1) for pair in pairs]
    return rows


def store_transposed(
    build: Builder, memory: Memory, start: Register, stride: Register, vectors: Sequence[Register]
) -> None:
    """The inverse of `read_transposed`."""
    count, lanes, rows = len(vectors), vectors[0].lanes, list(vectors)
    zips = [[first + lane // 2 + lane % 2 * lanes for lane in range(lanes)] for first in (0, lanes // 2)]
    for _ in range(count.bit_length() - 1):
        rows = [build.shuffle([rows[n], rows[n + count // 2]], picks) for n in range(count // 2) for picks in zips]
    for row in rows:
        for first in range(0, lanes, count):
            build.store(Address(memory, start), build.shuffle([row], range(first, first + count)))
            start = build.compute(add, start, stride)


def store_interleaved(
    build: Builder, memory: Memory, start: Register, vectors: Sequence[Register], mask: Register | None
) -> None:
    count, lanes = len(vectors), vectors[0].lanes
    for first in range(0, count * lanes, lanes):
        picks = [place % count * lanes + place // count for place in range(first, first + lanes)]
        wanted = build.shuffle([mask], [place % lanes for place in picks]) if mask else None
        build.store(Address(memory, build.compute(add, start, first), mask=wanted), pick(build, vectors, picks))


def pick(build: Builder, vectors: Sequence[Register], picks: Sequence[int]) -> Register:
    """Lanes from any number of vectors laid end to end, by shuffles of two."""
    lanes = vectors[0].lanes
    result = build.shuffle(vectors[:2], [place if place < 2 * lanes else 0 for place in picks])
    for n in range(2, len(vectors)):
        merged = [lanes + place % lanes if place // lanes == n else lane for lane, place in enumerate(picks)]
        result = build.shuffle([result, vectors[n]], merged)
    return result
