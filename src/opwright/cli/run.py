"""`opwright run`."""

from argparse import Namespace
from collections.abc import Sequence

import torch

from opwright.cli.errors import UsageError
from opwright.cli.loading import load
from opwright.cli.tensors import dtype_name
from opwright.ops.reports.columns import aligned
from opwright.trace.trees import tensors_of


def command(options: Namespace) -> str:
    """Print an op's outputs and gradients for some numbers."""
    named = load(options.op)
    if not options.numbers:
        raise UsageError(f"give some numbers, as in `opwright run {options.op} 0.3 -2.7`.")
    x = _vector(options.numbers, options.dtype).to(options.device).requires_grad_(options.dtype.is_floating_point)
    given = x.clone()  # which the op may update
    args, kwargs = named.arguments([given], options.settings, "The numbers make one tensor")
    with named.reporting_errors(options.settings):
        outputs = tensors_of(named.op(*args, **kwargs))
        updated = [] if torch.allclose(given, x, 0, 0, equal_nan=True) else [given]
        gradient = _gradient_of_sum(outputs or updated, x)
    labels = ["output"] if len(outputs) == 1 else [f"output {n}" for n in range(len(outputs))]
    rows = zip(
        ["input", *["updated"] * len(updated), *labels, "gradient"], [x, *updated, *outputs, gradient], strict=True
    )
    return aligned([[label, *_cells(tensor)] for label, tensor in rows])


def _vector(numbers: Sequence[int | float], dtype: torch.dtype) -> torch.Tensor:
    if dtype.is_floating_point:
        return torch.tensor([float(str(number)) for number in numbers], dtype=dtype)  # a huge integer is infinite
    least, most = (0, 1) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    for number in numbers:
        if not least <= number <= most or number != int(number):
            raise UsageError(f"{dtype_name(dtype)} cannot hold {number}.")
    return torch.tensor(list(map(int, numbers)), dtype=dtype)


def _gradient_of_sum(outputs: Sequence[torch.Tensor], x: torch.Tensor) -> torch.Tensor | None:
    live = [output.sum() for output in outputs if output.requires_grad]
    try:
        return torch.autograd.grad(live, x, allow_unused=True)[0] if live and x.requires_grad else None
    except NotImplementedError:  # the op declares that it has none
        return None


def _cells(tensor: torch.Tensor | None) -> list[str]:
    """Floats have as many digits as their type is sure of, so that 0.3 prints as it was typed."""
    if tensor is None:
        return ["none"]
    spec = ".15g" if tensor.dtype is torch.float64 else ".6g" if tensor.is_floating_point() else ""
    return [format(value, spec) for value in tensor.flatten().tolist()]
