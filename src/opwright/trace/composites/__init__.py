"""PyTorch's operators that loop over time, written in PyTorch on `scan`. A body that calls one traces the function."""

from collections.abc import Callable
from functools import partial
from typing import Any

from opwright.trace.composites.ctc import ctc_loss
from opwright.trace.composites.recurrent_layers import CELLS, layers, one_step

COMPOSITES: dict[str, Callable[..., Any]] = {
    "ctc_loss": ctc_loss,
    **{name: partial(layers, cell) for name, cell in CELLS.items()},
    **{f"{name}_cell": partial(one_step, cell) for name, cell in CELLS.items()},
}
