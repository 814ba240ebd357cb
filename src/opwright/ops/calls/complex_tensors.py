"""Running a program, which is real, for a call that takes or gives complex tensors.

Both ways are views, so nothing is copied, and PyTorch itself carries gradients, tangents and batches across them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from opwright.ops.calls.instance import Tensors
from opwright.trace.complex import Form, real_view

Run = Callable[..., Tensors]  # from the floats and the inputs to the tensors in the body's result


def real_views(tensors: Sequence[Any]) -> list[Any]:
    """A tensor that is given twice has one view. A seed that is yet to be drawn stays None."""
    views = {id(tensor): real_view(tensor) for tensor in tensors if tensor is not None}
    return [views.get(id(tensor)) for tensor in tensors]


def through_real_views(run: Run, forms: Sequence[Form]) -> Run:
    """`forms` are those of the results."""

    def viewed(floats: Sequence[float], *tensors: torch.Tensor) -> Tensors:
        views = real_views(tensors)
        given = {id(view): tensor for view, tensor in zip(views, tensors, strict=True)}  # for an updated one
        results = zip(run(floats, *views), forms, strict=True)
        return [given[id(result)] if id(result) in given else form.viewed(result) for result, form in results]

    return viewed
