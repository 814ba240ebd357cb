"""Residuals: the forward results that are saved for backward, where the others are rematerialised."""

from collections.abc import Sequence

from opwright.autodiff.transforms import gradient_definitions
from opwright.ir.definitions import Define, Definition, Program, Scan
from opwright.ir.index import volume
from opwright.ir.node import postorder
from opwright.ir.reductions import Reduce
from opwright.ir.sizes import Sizes

# A reduction of so few terms is cheaper to compute again than to write out and read back.
_RECOMPUTED_TERMS = 4


def choose_residuals(forward: Program, wanted: Sequence[bool], sizes: Sizes) -> tuple[Definition, ...]:
    """The forward results that backward reads and should not compute again: reductions and scans within the budget."""
    computed = set(forward.definitions)

    def is_saved(tensor: Definition) -> bool:
        if isinstance(tensor, Scan):
            return tensor in computed and sizes.at_least(forward.budget, tensor.numel)
        if tensor not in computed or not (isinstance(tensor, Define) and isinstance(tensor.body, Reduce)):
            return False
        long = tensor.body.reducer.finds_position or not sizes.at_least(_RECOMPUTED_TERMS, volume(tensor.body.over))
        return long and sizes.at_least(forward.budget, tensor.numel)

    return tuple(
        filter(is_saved, postorder(gradient_definitions(forward, wanted), lambda t: () if is_saved(t) else t.sources))
    )
