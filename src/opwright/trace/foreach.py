"""PyTorch's operators on lists of tensors, `torch._foreach_*`, as loops."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from opwright.trace.context import Unsupported

PREFIX = "_foreach_"

# Those that differ from the method of the same name.
_EACH: dict[str, Callable[..., Any]] = {
    "norm": lambda x, ord=2, dtype=None: torch.linalg.vector_norm(x, ord, dtype=dtype),
    "pow": lambda x, exponent: x**exponent,
    "maximum": lambda x, other: x.clamp(min=other),
    "minimum": lambda x, other: x.clamp(max=other),
    "maximum_": lambda x, other: x.clamp_(min=other),
    "minimum_": lambda x, other: x.clamp_(max=other),
    **{
        name: lambda x, a, b, value=1, scalars=None, name=name: getattr(x, name)(
            a, b, value=value if scalars is None else scalars
        )
        for name in ("addcmul", "addcmul_", "addcdiv", "addcdiv_")
    },
}


def for_each(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Every list is taken item by item, and any other argument is given to each call."""
    method = name.removeprefix(PREFIX)
    if method not in _EACH and not hasattr(torch.Tensor, method):
        raise Unsupported(f"`{name}` is not supported inside an op. Write it as a loop over the tensors.")
    function = _EACH.get(method) or getattr(torch.Tensor, method)
    counts = {len(given) for given in (*args, *kwargs.values()) if isinstance(given, list | tuple)}
    if len(counts) != 1 or 0 in counts:
        raise RuntimeError(f"{name} needs lists of one length, which are not empty, but got lengths {sorted(counts)}")

    def item(given: Any, n: int) -> Any:
        return given[n] if isinstance(given, list | tuple) else given

    results = [
        function(*(item(given, n) for given in args), **{key: item(given, n) for key, given in kwargs.items()})
        for n in range(counts.pop())
    ]
    return results if method.endswith("_") else tuple(results)
