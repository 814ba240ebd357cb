"""A scan inside a pairwise formula, as in alpha compositing, becomes a recurrence, whose readers need not store it.

Its readers must all go along it in step: at `t`, which is the state that leaves the step, or at `t - 1`, the one that
enters it. They may have one step more than the scan, or fewer.
"""

from typing import Any

from opwright.ir.definitions import Carry, Define, Definition, Load, Program, Scan, domain_of, is_local, loads_in
from opwright.ir.expressions import Expr, within
from opwright.ir.index import ONE, ZERO, Axis, Index, Shape, axes_of, index, indices_of, volume
from opwright.ir.inlining import open_load, under_mask
from opwright.ir.kernel.buckets import REUSE
from opwright.ir.node import Node, rewrite
from opwright.ir.primitives import where
from opwright.ir.recurrences import Recurrence, State
from opwright.ir.sizes import Sizes

_DEEPEST_SHIFT = 3  # definitions between a scan and the slice or the concatenation that it reads


def with_recurrences_for_scans(program: Program, sizes: Sizes) -> Program:
    """For the scans that are over the program's allowance."""
    kept: set[Definition] = set()
    while scan := next((t for t in reversed(program.definitions) if isinstance(t, Scan) and t not in kept), None):
        is_large = not sizes.at_least(program.memory.allowance, scan.numel)
        if (
            is_large
            and not _has_wide_products(program, scan, sizes)
            and (changed := _replaced(scan, program)) is not None
        ):
            program = changed
        else:
            kept.add(scan)
    return program


def _has_wide_products(program: Program, scan: Scan, sizes: Sizes) -> bool:
    """A step at a time, they would be products by a vector, which are several times slower."""
    sums = (tensor for tensor in program.definitions if isinstance(tensor, Define) and tensor.is_reduction)
    return any(not sizes.at_least(scan.numel * REUSE, volume(domain_of(tensor))) for tensor in sums)


def _replaced(scan: Scan, program: Program) -> Program | None:
    direct: dict[Definition, Definition] = {scan: scan}  # what reads nothing else, and the same reading the scan itself
    reads: dict[Load, Expr] = {}

    def opened(load: Load) -> Expr:
        return load if load.source is scan else open_load(Load(direct[load.source], load.indices, load.mask))

    for tensor in (tensor for tensor in program.definitions if not direct.keys().isdisjoint(tensor.sources)):
        if not isinstance(tensor, Define):
            return None
        own = {load: opened(load) for load in tensor.loads if load.source in direct}
        if len(tensor.loads) == 1 and not tensor.is_reduction:
            direct[tensor] = Define(tensor.shape, rewrite([tensor.body], given=own, enter=is_local)[tensor.body])
        else:
            reads.update(own)
    steps = {load: _step_read(load.indices[scan.along]) for load in loads_in(reads.values()) if load.source is scan}
    lengths = {step and step[0].extent for step in steps.values()}
    if len(lengths) != 1 or (length := lengths.pop()) is None or not direct.keys().isdisjoint(program.outputs):
        return None
    # With a step to spare, as after a leading 1, each step can take the next one's element, which is not shifted.
    is_ahead = scan.shape[scan.along] is length + 1 and not any(step and step[1] for step in steps.values())
    recurrence = _recurrence(scan, length, is_ahead)

    def read(load: Load, axis: Axis, is_entering: bool) -> Expr:
        place = (index(axis), *_time_first(load.indices, scan)[1:])
        return (recurrence.histories if is_entering or is_ahead else recurrence.opened)[0].at(place, load.mask)

    given = {load: read(load, *step) for load, step in steps.items() if step}
    new = rewrite(reads.values(), given=given, enter=is_local)
    return program.rewritten(given={load: new[expr] for load, expr in reads.items()})


def _step_read(position: Index) -> tuple[Axis, bool] | None:
    """The reader's axis, and whether it reads the step before."""
    for is_entering in (False, True):
        if isinstance(axis := (position + int(is_entering)).atom, Axis):
            return axis, is_entering
    return None


def _time_first(items: tuple[Any, ...], scan: Scan) -> tuple[Any, ...]:
    return (items[scan.along], *items[: scan.along], *items[scan.along + 1 :])


def _recurrence(scan: Scan, length: Index, is_ahead: bool) -> Recurrence:
    shape: Shape = (length, *_time_first(scan.shape, scan)[1:])
    state, (time, *lanes) = State(0, shape, scan.dtype, 0), indices_of(shape)

    def step(carry: Expr, position: Index) -> Expr:
        moved = dict(zip(_time_first(axes_of(scan.shape), scan), (position, *lanes), strict=True))
        return rewrite([scan.body], given={**moved, Carry(scan.dtype): carry}, enter=is_local)[scan.body]

    if is_ahead:
        following, start = step(state.element, time + 1), _in_step(step(scan.start, ZERO), time, length)
    else:
        exists, start = within(time, scan.shape[scan.along]), scan.start
        following = where(exists, under_mask(step(state.element, time), exists), state.element)
    nexts, starts = (Define(shape, _in_step(following, time, length)),), (Define((ONE, *shape[1:]), start),)
    return Recurrence((state,), nexts, starts, length, False)


def _in_step(expr: Expr, time: Index, length: Index) -> Expr:
    """With the slices and concatenations written out that stand between it and tensors of its own steps."""

    def opened(original: Node, node: Node) -> Node:
        if not (isinstance(node, Load) and isinstance(node.source, Define)) or node.source.is_reduction:
            return node
        return node if (time, length) in zip(node.indices, node.source.shape, strict=True) else open_load(node)

    for _ in range(_DEEPEST_SHIFT):
        expr = rewrite([expr], opened, enter=is_local)[expr]
    return expr
