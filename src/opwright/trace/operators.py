"""A lowering as a body calls it: with autocast's casts made, and its arguments checked."""

from dataclasses import dataclass
from typing import Any

from opwright.ir.dtypes import DType
from opwright.trace.autocast import autocast
from opwright.trace.complex import Complex
from opwright.trace.context import TraceContext, Unsupported
from opwright.trace.lowerings.complex_numbers.table import COMPLEX_OPERATORS, is_complex
from opwright.trace.lowerings.elementwise.casts import with_float8_rounded
from opwright.trace.table import OPERATORS, Lowering
from opwright.trace.trees import leaves_of, tree_map
from opwright.trace.value import Value


@dataclass(frozen=True, eq=False)
class Operator:
    """It depends on nothing but its arguments, so it may be called long after the body did."""

    name: str
    lowering: Lowering
    cast_to: DType | None  # by autocast

    def __call__(self, context: TraceContext, /, *args: Any, **options: Any) -> Any:
        name, lowering = self.name, self.lowering
        values, options = autocast(name, self.cast_to, (list(args), options))
        tensors = [leaf for leaf in leaves_of([values, options]) if isinstance(leaf, Value | Complex)]
        if tensors and isinstance(tensors[0], Value) and tensors[0].dtype.kind not in lowering.kinds:
            raise NotImplementedError(f"{name} is not implemented for {tensors[0].dtype}")
        if lowering.wants_context:
            values = [context, *values]
        elif lowering.is_pointwise and not tensors:
            table = COMPLEX_OPERATORS if context.takes_complex and is_complex(values[0]) else OPERATORS
            values = [table["tensor"].function(context, values[0]), *values[1:]]
        try:
            bound = lowering.signature.bind(*values, **options)
        except TypeError as error:
            raise Unsupported(f"`{name}` is not supported with these arguments ({error}). Leave them out.") from None
        for key in lowering.plain_ints.intersection(bound.arguments):
            bound.arguments[key] = context.static(bound.arguments[key])
        return tree_map(_as_held, lowering.function(*bound.args, **bound.kwargs))


def _as_held(item: Any) -> Any:
    return with_float8_rounded(item) if isinstance(item, Value) else item
