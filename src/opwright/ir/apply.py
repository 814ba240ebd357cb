"""Applying a program to arguments (beta reduction), which is how one program is inlined into another."""

from collections.abc import Mapping, Sequence
from typing import Any

from opwright.ir.definitions import Definition, Program
from opwright.ir.expressions import Expr, Scalar
from opwright.ir.index import Index, Shape, Size
from opwright.ir.node import rewrite


def input_shapes(program: Program, sizes: Mapping[Size, Index]) -> list[Shape]:
    """The shapes that `apply` needs its inputs to have, for these sizes."""
    extents = rewrite([extent for declared in program.inputs for extent in declared.shape], given=sizes)
    return [tuple(extents[extent] for extent in declared.shape) for declared in program.inputs]


def apply(
    program: Program,
    inputs: Sequence[Definition],
    sizes: Mapping[Size, Index] | None = None,
    scalars: Sequence[Expr] = (),
) -> tuple[Definition, ...]:
    """The program's outputs, in terms of the caller's `inputs`, `sizes` and `scalars`.

    All are substituted at once, so the caller's may have the same names and slots as the program's own. A size or a
    scalar that is not given stays as it is.
    """
    given: dict[Any, Any] = dict(sizes or {})
    given.update(zip(program.inputs, inputs, strict=True))
    given.update((Scalar(slot), value) for slot, value in enumerate(scalars))
    outputs = rewrite(program.outputs, given=given)
    return tuple(outputs[output] for output in program.outputs)
