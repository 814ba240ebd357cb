"""The reductions that see only how far elements are from zero, or from their mean."""

from typing import Any

from opwright.trace.complex import Complex
from opwright.trace.lowerings.complex_numbers.linear import joined
from opwright.trace.lowerings.complex_numbers.pointwise import absolute, nonzero, subtract
from opwright.trace.lowerings.complex_numbers.table import extends, part_dtype
from opwright.trace.lowerings.elementwise.powers import sqrt_of_squares
from opwright.trace.lowerings.reductions.aggregates import variance_and_mean, vector_norm
from opwright.trace.table import Lowering
from opwright.trace.trees import tree_map
from opwright.trace.value import Value

extends("any all count_nonzero")(lambda real, x, *args, **kwargs: real.function(nonzero(x), *args, **kwargs))
extends("dist")(lambda real, x, other, p=2: vector_norm(absolute(subtract(x, other)), p))


@extends("linalg_vector_norm linalg_matrix_norm linalg_norm frobenius_norm norm")
def norm(real: Lowering, x: Complex | Value, *args: Any, **kwargs: Any) -> Value:
    return real.function(absolute(x), *args, **tree_map(part_dtype, kwargs))


def _variance_and_mean(x: Complex, *args: Any, **kwargs: Any) -> tuple[Value, Complex]:
    (across, real), (up, imag) = (variance_and_mean(part, *args, **kwargs) for part in (x.real, x.imag))
    return across + up, joined(real, imag)


def _deviation_and_mean(*args: Any, **kwargs: Any) -> tuple[Value, Complex]:
    variance, centre = _variance_and_mean(*args, **kwargs)
    return variance.map(sqrt_of_squares), centre


extends("var_mean")(lambda real, *args, **kwargs: _variance_and_mean(*args, **kwargs))
extends("std_mean")(lambda real, *args, **kwargs: _deviation_and_mean(*args, **kwargs))
extends("var")(lambda real, *args, **kwargs: _variance_and_mean(*args, **kwargs)[0])
extends("std")(lambda real, *args, **kwargs: _deviation_and_mean(*args, **kwargs)[0])
