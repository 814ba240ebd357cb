"""Passing ints to kernels at run time. A static int is part of the source, so each new value would compile again."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from opwright.ocl.arguments.schemas import Operator, Place, name_of, parameters
from opwright.ocl.plans import Args, Kwargs
from opwright.trace.trees import tensors_of, tree_map

_SIZES = frozenset(
    "size sizes input_size input_sizes output_size bias_sizes normalized_shape N C HxW num_weights numel index start "
    "end steps n m k num_samples diagonal low high from to shifts".split()
)
_SETTINGS = frozenset(("ord", "p", "correction", "beta"))  # their values choose the formula


class AsFloat(int):
    """Marks an int that may as well be a float."""


class AsSize(int):
    """Marks an int that the function should see as a symbolic one."""


class _FloatAt(int):
    pass


class _SizeAt(int):
    pass


class _NegatedSizeAt(int):
    pass


def marker_for(operator: Operator) -> Callable[[Args, Kwargs], tuple[Args, Kwargs]]:
    """A function that marks those of the operator's ints that programs tend to vary."""

    def mark(args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        tensors = [tensor for tensor in tensors_of(args) if tensor.dtype is not torch.bool]
        is_float = bool(tensors) and tensors[0].is_floating_point()

        def marked(place: Place, value: Any) -> Any:
            name, kind = parameters(operator)[place].name, str(parameters(operator)[place].type)
            if kind in ("number", "Optional[number]", "Tensor") and name not in _SETTINGS:
                label = AsFloat if is_float else int if name in ("exponent", "step") else AsSize
            else:
                label = AsSize if name in _SIZES and "pool" not in name_of(operator) else int
            return tree_map(lambda n: label(n) if type(n) is int else n, value)

        return tuple(map(marked, range(len(args)), args)), {name: marked(name, n) for name, n in kwargs.items()}

    return mark


def extracted(tree: Any) -> tuple[Any, list[float], list[torch.Tensor]]:
    """The tree with a reference in place of each marked int. A size travels as the length of a tensor without data."""
    floats: list[float] = []
    sizes: list[torch.Tensor] = []

    def extract(item: Any) -> Any:
        if type(item) is AsFloat and abs(item) <= 2**53:
            floats.append(float(item))
            return _FloatAt(len(floats) - 1)
        if type(item) is AsSize and 1 < abs(item) < 2**31:
            sizes.append(torch.empty(abs(item), dtype=torch.uint8, device="meta"))
            return (_SizeAt if item > 0 else _NegatedSizeAt)(len(sizes) - 1)
        return int(item) if type(item) in (AsFloat, AsSize) else item

    return tree_map(extract, tree), floats, sizes


def restored(tree: Any, floats: Sequence[float], sizes: Sequence[torch.Tensor]) -> Any:
    def restore(item: Any) -> Any:
        if type(item) in (_SizeAt, _NegatedSizeAt):
            return sizes[item].shape[0] if type(item) is _SizeAt else -sizes[item].shape[0]
        return floats[item] if type(item) is _FloatAt else item

    return tree_map(restore, tree)
