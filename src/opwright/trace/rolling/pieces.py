"""A call that cuts a tensor into many pieces, as one call for each. Those are a loop, which other loops can read."""

from collections.abc import Callable, Sequence
from typing import Any

from opwright.trace.complex import Complex, memory_of
from opwright.trace.lowerings.shapes import slices
from opwright.trace.rolling.calls import FEWEST_STEPS, Kind
from opwright.trace.rolling.domains import placeholders
from opwright.trace.table import OPERATORS
from opwright.trace.value import Value

CUTS: dict[str, Callable[..., Any]] = {"unbind": slices.unbound, "chunk": slices.chunk_ranges}
CUTS |= {"split": slices.split_ranges, "split_with_sizes": slices.split_ranges}


def cuts_of(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> list[tuple[Any, ...]] | None:
    """For each piece, what `select` or `narrow` takes after the tensor. None if there are few, or this is no cut."""
    if name not in CUTS or not args or not isinstance(x := args[0], Value | Complex):
        return None
    if max(x.context.hints(x.shape), default=0) < FEWEST_STEPS:
        return None
    try:
        OPERATORS[name].signature.bind(*args, **kwargs)
    except TypeError:
        return None
    (like,) = placeholders(x.context, [Kind(x.shape, memory_of(x).dtype, ())])
    cuts = CUTS[name](like, *args[1:], **kwargs)
    return cuts if len(cuts) >= FEWEST_STEPS else None
