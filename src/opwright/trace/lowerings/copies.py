"""ATen's copying forms of views, and the backward operators of views and padding."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from opwright.ir.index import IndexLike
from opwright.trace.lowerings.elementwise.casts import clone, contiguous
from opwright.trace.lowerings.pullbacks import backward_of, transpose_of
from opwright.trace.lowerings.shapes import padding, slices, views
from opwright.trace.table import OPERATORS, Aliasing, lowers
from opwright.trace.trees import tree_map
from opwright.trace.value import Value

lowers("alias lift_fresh", aliasing=Aliasing.VIEW)(lambda x: clone(x))
lowers("lift_fresh_copy _conj_physical")(lambda x: clone(x))
lowers("_unsafe_view", aliasing=Aliasing.MAYBE)(lambda x, size: views.reshape(x, size))
lowers("unsafe_split_with_sizes", aliasing=Aliasing.VIEW)(slices.split)


def _copy_of(view: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, *args, **kwargs: tree_map(contiguous, view(x, *args, **kwargs))


for _name in (
    "alias detach diagonal expand narrow permute select slice split split_with_sizes squeeze t transpose unbind unfold "
    "unsqueeze view".split()
):
    lowers(f"{_name}_copy")(_copy_of(OPERATORS[_name].function))

for _name in "diagonal select slice unfold".split():
    lowers(f"{_name}_backward")(_copy_of(transpose_of(OPERATORS[_name].function)))


def _padded(mode: str, x: Value, widths: Sequence[IndexLike]) -> Value:
    return padding.pad(x, widths, mode)


for _name, _mode in (("reflection", "reflect"), ("replication", "replicate")):
    for _rank in (1, 2, 3):
        lowers(f"{_name}_pad{_rank}d")(partial(_padded, _mode))
        lowers(f"{_name}_pad{_rank}d_backward", kinds="f")(backward_of(partial(_padded, _mode)))
