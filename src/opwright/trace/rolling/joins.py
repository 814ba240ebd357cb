"""Calls of `stack` and `cat`, under any of their names."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from opwright.trace.complex import Complex, Form, form_of, memory_of
from opwright.trace.lowerings.complex_numbers.operators import COMPLEX_OPERATORS
from opwright.trace.operators import Operator
from opwright.trace.recording import OnValues
from opwright.trace.rolling.calls import Call, Function
from opwright.trace.table import OPERATORS

CAT, STACK = (OnValues(OPERATORS[name].function) for name in ("cat", "stack"))
_NAMES = {
    table[name].function: name
    for name in "cat concat concatenate stack vstack row_stack hstack dstack column_stack".split()
    for table in (OPERATORS, COMPLEX_OPERATORS)
}
# By name and the rank of the tensors: whether it stacks, and along which dimension. The last is for all higher ranks.
_BY_RANK: dict[str, list[tuple[bool, int] | None]] = {
    "vstack": [None, (True, 0), (False, 0)],
    "row_stack": [None, (True, 0), (False, 0)],
    "hstack": [(True, 0), (False, 0), (False, 1)],
    "dstack": [None, None, (True, 2), (False, 2)],
    "column_stack": [None, (True, 1), (False, 1)],
}


class Join(NamedTuple):
    dim: int  # of the result
    is_stack: bool


def _name_of(function: Function) -> str | None:
    lowering = function.lowering.function if isinstance(function, Operator) else getattr(function, "function", None)
    return _NAMES.get(lowering)  # type: ignore[arg-type]


def is_join(function: Function) -> bool:
    return _name_of(function) is not None


def as_join(function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Join | None:
    """The tensors among `args` are calls. None for any other function, and for arguments that may be in error."""
    name = _name_of(function)
    if name is None or not args or not isinstance(args[0], list | tuple) or len(args) + len(kwargs) > 2:
        return None
    if not all(isinstance(memory_of(item), Call) for item in args[0]) or not set(kwargs) <= {"dim"}:
        return None
    ranks = {(len(memory_of(item).kind.shape), form_of(item)) for item in args[0]}  # type: ignore[attr-defined]
    if len(ranks) != 1 or form_of(args[0][0]) is Form.CONJUGATE:
        return None
    rank = ranks.pop()[0] - isinstance(
        args[0][0], Complex
    )  # complex tensors are joined as the real ones that hold them
    if name in _BY_RANK:
        meaning = _BY_RANK[name][min(rank, len(_BY_RANK[name]) - 1)]
        return meaning and Join(meaning[1], meaning[0])
    dim, rank = args[1] if len(args) > 1 else kwargs.get("dim", 0), rank + (name == "stack")
    return Join(dim % rank, name == "stack") if isinstance(dim, int) and -rank <= dim < rank else None
