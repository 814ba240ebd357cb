"""Finding an operand of a tile that is worth copying, so that its terms lie next to each other.

A tile broadcasts a few elements of one operand for each term. If that operand is transposed, every term has a cache
line and often a page to itself, and each panel of the other operand fetches them all again.
"""

from collections.abc import Callable

from opwright.ir.definitions import Definition, Load
from opwright.ir.index import ONE, Index, Shape, volume
from opwright.ir.sizes import Sizes
from opwright.schedule.layout import Order
from opwright.schedule.statements import Statement
from opwright.schedule.traits import is_gathered

_MANY_USES = 768  # of each element; below this, prefetching costs less than the copy
_LARGE = 1 << 18  # elements


def operand_to_turn(
    statement: Statement, offset_of: Callable[[Definition, Shape], Index], sizes: Sizes
) -> tuple[Load, Order] | None:
    """Its load, and the order of dimensions for the copy."""
    if len(statement.over) != 1 or statement.nested or len(statement.loads) != 2:
        return None
    (term,) = statement.over
    written = offset_of(statement.target, statement.indices)
    across = [axis for axis in statement.axes if written.stride(axis) is ONE]
    for load in statement.loads:
        dims = [dim for dim, position in enumerate(load.indices) if term in position.axes]
        if len(dims) != 1 or not load.axes.isdisjoint(across):
            continue
        if (
            is_gathered(offset_of(load.source, load.indices), term)
            and load.indices[dims[0]].stride(term) is ONE
            and sizes.at_least(volume(set(statement.axes) - load.axes), _MANY_USES)
            and sizes.at_least(load.source.numel, _LARGE)
            and sizes.at_least(volume(load.axes), load.source.numel)
        ):
            return load, (*(dim for dim in range(len(load.indices)) if dim != dims[0]), dims[0])
    return None
