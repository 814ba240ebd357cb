"""The index IR: tensors defined element by element, as `T[i, j] = expression`."""

# Expression operators find their primitives by name, so the records must exist before any expression is built.
from opwright.ir import elementary, primitives, special

__all__ = ["elementary", "primitives", "special"]
