"""Which calls are of complex operators. Importing this module fills their table."""

from typing import Any

from opwright.trace.context import Unsupported
from opwright.trace.lowerings.complex_numbers import contractions, linear, magnitudes, pointwise, products, views  # noqa: F401
from opwright.trace.lowerings.complex_numbers.table import COMPLEX_OPERATORS, is_complex
from opwright.trace.table import OPERATORS, Lowering
from opwright.trace.trees import leaves_of


def is_complex_call(name: str, arguments: Any) -> bool:
    return (name in COMPLEX_OPERATORS and name not in OPERATORS) or any(map(is_complex, leaves_of(arguments)))


def complex_lowering(name: str) -> Lowering:
    if name not in COMPLEX_OPERATORS:
        raise Unsupported(
            f"`{name}` is not supported for complex numbers inside an op. "
            "Write it in terms of .real and .imag, or call it outside the op."
        )
    return COMPLEX_OPERATORS[name]
