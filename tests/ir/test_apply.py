"""Inlining one program into another."""

from opwright.ir.apply import apply, input_shapes
from opwright.ir.definitions import Input, defined, program
from opwright.ir.dtypes import FLOAT64
from opwright.ir.expressions import Scalar
from opwright.ir.index import Size, index


def axpy(x, y, a, b):
    return defined(x.shape, x.element * a - y.element * b)


def test_inputs_sizes_and_scalars_are_substituted_at_once():
    n, m = Size("n"), Size("m")
    x, y = (Input(slot, (index(n), index(m)), FLOAT64) for slot in (0, 1))
    inner, swapped = program([x, y], [axpy(x, y, Scalar(0), Scalar(1))]), {n: index(m), m: index(n)}
    assert input_shapes(inner, swapped) == [(index(m), index(n))] * 2
    u, v = (Input(slot, (index(m), index(n)), FLOAT64) for slot in (1, 0))
    assert apply(inner, [u, v], swapped, [Scalar(1), Scalar(0)]) == (axpy(u, v, Scalar(1), Scalar(0)),)
    assert apply(inner, [y, x]) == (axpy(y, x, Scalar(0), Scalar(1)),)
