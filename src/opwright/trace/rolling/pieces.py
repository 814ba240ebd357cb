"""A call that cuts a tensor into many pieces, as one call for each. Those are a loop, which other loops can read."""

from collections.abc import Sequence
from typing import Any

from opwright.trace.lowerings.shapes import slices
from opwright.trace.rolling.calls import FEWEST_STEPS
from opwright.trace.table import Lowering
from opwright.trace.value import Value

_CUTS: dict[Any, Any] = {
    slices.unbind: slices.unbound,
    slices.split: slices.split_ranges,
    slices.chunk: slices.chunk_ranges,
}


def cuts_of(lowering: Lowering, args: Sequence[Any], kwargs: dict[str, Any]) -> list[tuple[Any, ...]] | None:
    """For each piece, what `select` or `narrow` takes after the tensor. None if there are few, or this is no cut."""
    if (cut := _CUTS.get(lowering.function)) is None or not args or not isinstance(args[0], Value):
        return None
    if max(args[0].hints, default=0) < FEWEST_STEPS:
        return None
    try:
        lowering.signature.bind(*args, **kwargs)
    except TypeError:
        return None
    cuts = cut(*args, **kwargs)
    return cuts if len(cuts) >= FEWEST_STEPS else None
