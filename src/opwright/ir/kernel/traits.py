"""What passes read off a kernel: its strides and its cost."""

from collections import Counter
from collections.abc import Iterable
from functools import cmp_to_key

from opwright.ir.definitions import Load, reads_data
from opwright.ir.expressions import Apply
from opwright.ir.index import ONE, ZERO, Axis, Index, capacity, index, never_negative, product, total
from opwright.ir.kernel.buckets import TINY
from opwright.ir.kernel.nodes import Buffer, Kernel, Write
from opwright.ir.node import Node
from opwright.ir.reductions import Reduce
from opwright.ir.sizes import Sizes


def is_gathered(offset: Index, axis: Axis) -> bool:
    """Whether a vector along `axis` has to be put together lane by lane."""
    stride = offset.stride(axis)
    return stride is None or stride.constant is None or not -1 <= stride.constant <= TINY


def is_tiny(axis: Axis) -> bool:
    """Whether it is so in every call."""
    return (axis.extent.constant or TINY + 1) <= TINY


def is_sliding(kernel: Kernel, axis: Axis) -> bool:
    """Whether it is a window's position or a place in the window, so that the two meet the same elements."""
    for offset in kernel.offsets:
        stride = offset.stride(axis) if axis in offset.axes else None
        for other in offset.axes - {axis} if stride else ():
            theirs = offset.stride(other)
            if (
                stride
                and theirs
                and any(a * n is b for a, b in ((stride, theirs), (theirs, stride)) for n in (1, 2, 3, 4))
            ):
                return not (axis.extent.constant and stride * axis.extent is theirs)
    return False


def table_row(load: Load, vector: Axis) -> tuple[Index, Index, Index] | None:
    """If the load reads along a row of a matrix, chosen by data: the row, how many there are, and their stride."""
    offset = load.indices[0]
    along = offset.stride(vector)
    if not isinstance(load.source, Buffer) or along in (None, ZERO) or not reads_data(offset):
        return None
    across = [pair for pair in load.source.layout if pair != (vector.extent, along)]
    if len(across) != 1 or len(load.source.layout) != 2:
        return None
    row, inexact = (offset - index(vector) * (along or ZERO)).divided(across[0][1])
    return (row, *across[0]) if inexact is ZERO else None


def largest_load(loads: Iterable[Load], sizes: Sizes) -> Load | None:
    """The first of those that read the most elements."""
    largest = None
    for load in loads:
        if largest is None or not sizes.at_least(*(product(map(capacity, x.axes)) for x in (largest, load))):
            largest = load
    return largest


def contiguity(kernel: Kernel, axis: Axis) -> int:
    """Higher for a better vector axis. Accesses count by their rank, since small ones are hoisted or cached."""
    score = 0
    for position, offset in enumerate(kernel.offsets):
        weight = 4 ** len(offset.axes) + (position < len(kernel.writes))
        if axis in offset.axes:
            score += -2 * weight if is_gathered(offset, axis) else 2 * weight if offset.stride(axis) is ONE else weight
    return score


def best_vector_axis(kernel: Kernel, axes: Iterable[Axis], sizes: Sizes) -> Axis | None:
    best, axes = None, list(axes)
    for axis in [axis for axis in axes if not is_tiny(axis)] or axes:
        lead = 1 if best is None else contiguity(kernel, axis) - contiguity(kernel, best)
        # A window and its position are both contiguous in one access, and the window is usually short.
        if best is not None and any(offset.stride(best) is offset.stride(axis) is ONE for offset in kernel.offsets):
            lead = sizes.at_least(axis.extent, 16) - sizes.at_least(best.extent, 16) or lead
        if lead >= 0:
            best = axis
    return best


def crossed_axis(kernel: Kernel, vector: Axis, others: list[Axis]) -> Axis | None:
    """The axis along which an access is contiguous, if the vector axis cuts across it."""
    rank = max(len(offset.axes) for offset in kernel.offsets)
    for offset in kernel.offsets:
        if len(offset.axes) == rank and offset.stride(vector) is not None and is_gathered(offset, vector):
            for axis in others:
                if offset.stride(axis) is ONE:
                    return axis
    return None


def memory_order(kernel: Kernel, axes: Iterable[Axis], sizes: Sizes) -> list[Axis]:
    """Outermost first, by the widest access that tells two axes apart."""
    offsets = sorted(kernel.offsets, key=lambda offset: -len(offset.axes))

    def compare(a: Axis, b: Axis) -> int:
        for offset in offsets:
            first, second = offset.stride(a) or ZERO, offset.stride(b) or ZERO
            if ZERO not in (first, second) and first is not second:
                return -1 if sizes.at_least(_magnitude(first), _magnitude(second)) else 1
        return 0

    return sorted(axes, key=cmp_to_key(compare))


def _magnitude(stride: Index) -> Index:
    return -stride if never_negative(-stride) else stride


def cost(nodes: Iterable[Node], axis: Axis | None = None) -> int:
    """Roughly the instructions for one element, or those of them that vary along `axis`."""
    varying = [node for node in nodes if node.axes and (axis is None or axis in node.axes)]
    return sum(node.primitive.cost if isinstance(node, Apply) else isinstance(node, Load) for node in varying)


def work_of(kernel: Kernel) -> Index:
    """Roughly how many operations on single elements the kernel does. A memory access counts as several."""
    counts: Counter[frozenset[Axis]] = Counter()
    for node in kernel.nodes:
        if isinstance(node, Write):
            counts[frozenset(node.loops)] += 4
        elif isinstance(node, Reduce):
            counts[node.axes.union(node.over)] += 1
        elif isinstance(node, Apply | Load):
            counts[node.axes] += node.primitive.cost if isinstance(node, Apply) else 2
    return total(product(map(capacity, axes)) * count for axes, count in counts.items())
