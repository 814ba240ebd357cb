"""Which of ATen's overloads the operator table covers.

A covered overload, called inside a traced function, gives PyTorch's values, dtypes and shapes. It raises `TraceError`
for arguments that it cannot do, such as a boolean index or a generator.
"""

from functools import cache
from typing import Any

import torch

from opwright.trace import lowerings  # noqa: F401  (fills the table)
from opwright.trace.overloads import own_lowering
from opwright.trace.table import OPERATORS
from opwright.trace.torch_internals import Overload, is_decomposed, is_dispatched, schema_of

# These share a name with an entry that means something else, or could never be traced. In an op `bincount` has
# a fixed size, and `_grouped_mm` lacks the padded strides that PyTorch gives its result.
_OTHER_MEANINGS = frozenset(
    "addmm.dtype baddbmm.dtype bmm.dtype mm.dtype repeat_interleave.Tensor randint_like.Tensor "
    "randint_like.Tensor_generator native_channel_shuffle.default bincount.default _grouped_mm.default".split()
)


@cache
def is_lowered(overload: Overload) -> bool:
    """True only of overloads that write to no argument, and that reach a back end without being decomposed."""
    if not isinstance(overload, Overload) or not is_dispatched(overload):
        return False
    if overload.namespace != "aten":
        return str(overload) == "prims.convert_element_type.default"
    if schema_of(overload).is_mutable or overload.__name__ in _OTHER_MEANINGS:
        return False
    name = overload.__name__.partition(".")[0].removeprefix("special_")
    return own_lowering(overload) is not None or (name in OPERATORS and not is_decomposed(overload))


@cache
def lowered_overloads() -> tuple[Overload, ...]:
    """All of them, views and constructors included."""
    names = {key.partition(".")[0] for key in OPERATORS}
    packets: list[Any] = [getattr(torch.ops.aten, p + name, None) for name in sorted(names) for p in ("", "special_")]
    overloads = (
        getattr(packet, variant)
        for packet in packets
        if hasattr(packet, "overloads")
        for variant in packet.overloads()
        if not variant.endswith("out")
    )
    return tuple(filter(is_lowered, overloads))
