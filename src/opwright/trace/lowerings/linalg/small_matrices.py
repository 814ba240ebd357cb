"""Solves, inverses, determinants and Cholesky factors of batches of small matrices."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any

from opwright.ir import elementary as el
from opwright.ir import primitives as p
from opwright.ir.dtypes import INT32
from opwright.ir.expressions import Expr, Primitive, same_index
from opwright.ir.index import ZERO, Shape
from opwright.trace.context import Unsupported
from opwright.trace.lowerings.creation.constructors import filled, pick
from opwright.trace.lowerings.elementwise.casts import convert, detach
from opwright.trace.lowerings.linalg import eliminations
from opwright.trace.lowerings.linalg.contractions import matmul
from opwright.trace.lowerings.linalg.eliminations import LU, Matrix, Vector
from opwright.trace.lowerings.linalg.matrices import tril, triu
from opwright.trace.lowerings.rules import Gradients, cotangent_for, with_gradients
from opwright.trace.lowerings.shapes.views import expand, matrix_transpose, squeeze, unsqueeze
from opwright.trace.table import Autocast, lowers
from opwright.trace.value import Value, broadcast_shape, elementwise

LARGEST_SIDE = 8
# Derivatives up to this order use the formulas for whole matrices. Higher ones differentiate the elimination itself,
# which is as right, and slow to compile.
_ORDERS = 2
_WIDE: dict[str, Any] = {"autocast": Autocast.FLOAT32}


@dataclass(frozen=True)
class _General:
    def solve(self, a: Matrix, b: Vector, transposes: bool) -> Vector:
        return LU.of(a).solve_transposed(b) if transposes else LU.of(a).solve(b)

    def gradient(self, a: Value, of_matrix: Value) -> Value:
        return of_matrix


@dataclass(frozen=True)
class _Triangular:
    upper: bool
    unit: bool = False

    def solve(self, a: Matrix, b: Vector, transposes: bool) -> Vector:
        a = eliminations.transposed(a) if transposes else a
        return eliminations.substituted(a, b, self.upper != transposes, self.unit)

    def gradient(self, a: Value, of_matrix: Value) -> Value:
        return triu(of_matrix, int(self.unit)) if self.upper else tril(of_matrix, -int(self.unit))


@dataclass(frozen=True)
class _Factored:
    """The matrix is given by its Cholesky factor. As in PyTorch, both triangles of that get a gradient."""

    upper: bool

    def solve(self, a: Matrix, b: Vector, transposes: bool) -> Vector:
        factor = _Triangular(self.upper)
        return factor.solve(a, factor.solve(a, b, self.upper), not self.upper)

    def gradient(self, a: Value, of_matrix: Value) -> Value:
        symmetric = of_matrix + matrix_transpose(of_matrix)
        return matmul(a, symmetric) if self.upper else matmul(symmetric, a)


_Structure = _General | _Triangular | _Factored  # how a tensor stands for the matrix of a system


def _require_small(name: str, a: Value) -> None:
    """The side becomes a constant of the trace."""
    context = a.context
    if a.ndim < 2 or not context.same(a.shape[-2], a.shape[-1]):
        raise RuntimeError(f"{name}: A must be batches of square matrices, but its shape is {context.hints(a.shape)}")
    if not a.dtype.is_float:
        raise RuntimeError(f"{name}: Expected a floating point tensor as input. Got {a.dtype}")
    side = context.hint(a.shape[-1])
    if not context.at_least(LARGEST_SIDE, a.shape[-1]):
        raise Unsupported(
            f"`{name}` takes matrices of up to {LARGEST_SIDE} x {LARGEST_SIDE} inside an op, "
            f"and these are {side} x {side}. Call it outside the op, and pass the result."
        )
    context.same(a.shape[-1], side)


def _entries(a: Value, batch: Shape) -> Matrix:
    side = range(a.context.hint(a.shape[-1]))
    return [[a.at((*batch, row, column)) for column in side] for row in side]


def _for_each(a: Value, function: Callable[[Matrix], Expr], of_nothing: float, dtype: Any = None) -> Value:
    """One number for each matrix."""
    if a.shape[-1] is ZERO:
        return filled(a.context, a.shape[:-2], of_nothing, dtype or a.dtype)
    return a.new(a.shape[:-2], lambda batch: function(_entries(a, batch)), dtype)


def _by_columns(a: Value, b: Value, function: Callable[[Matrix, Vector], Vector]) -> Value:
    def element(i: Shape) -> Expr:
        matrix = _entries(a, i[:-2])
        return pick(function(matrix, [b.at((*i[:-2], row, i[-1])) for row in range(len(matrix))]), i[-2])

    return b if a.shape[-1] is ZERO else b.new(b.shape, element)


def _identity(a: Value) -> Value:
    return a.new(a.shape, lambda i: p.cast(same_index(i[-2], i[-1]), a.dtype.compute))


def _as_matrices(numbers: Value) -> Value:
    return unsqueeze(unsqueeze(numbers, -1), -1)


def _checked(check: Primitive, info: Value, x: Value) -> Value:
    """The batch of `info` broadcasts to that of the matrices `x`."""
    return x.new(x.shape, lambda i: check(p.eq(info.broadcast_at(i[:-2]), 0), x.at(i)))


def _with_rule(result: Value, arguments: tuple[Value, ...], gradients: Callable[[Value], Gradients]) -> Value:
    cotangent = cotangent_for(result)
    return with_gradients([detach(result)], arguments, [cotangent], gradients(cotangent))[0]


def _solved(a: Value, b: Value, structure: _Structure, transposes: bool = False, orders: int = _ORDERS) -> Value:
    """For X = A⁻¹ B, the gradients are dB = A⁻ᵀ dX and dA = -dB Xᵀ. `a` and `b` have the same batch."""

    def gradients(g: Value) -> tuple[Value, Value]:
        x = _solved(a, b, structure, transposes, orders - 1)
        of_b = _solved(a, g, structure, not transposes, orders - 1)
        left, right = (x, of_b) if transposes else (of_b, x)
        return structure.gradient(a, matmul(left, matrix_transpose(right)).map(p.neg)), of_b

    x = _by_columns(a, b, lambda matrix, column: structure.solve(matrix, column, transposes))
    return _with_rule(x, (a, b), gradients) if orders else x


def _solution(name: str, a: Value, b: Value, structure: _Structure, left: bool = True) -> Value:
    """Of A X = B, or of X A = B unless `left`."""
    context = a.context
    _require_small(name, a)
    if a.dtype is not b.dtype:
        raise RuntimeError(f"{name}: Expected A and B to have the same dtype, but found {a.dtype} and {b.dtype}")
    if b.ndim < 2 or not context.same(a.shape[-1], b.shape[-2 if left else -1]):
        raise RuntimeError(
            f"{name}: Incompatible shapes of A and B for the equation {'AX' if left else 'XA'} = B "
            f"({context.hints(a.shape)} and {context.hints(b.shape)})"
        )
    batch = broadcast_shape(context, [a.shape[:-2], b.shape[:-2]])
    a, b = (expand(x, [*batch, *x.shape[-2:]]) for x in (a, b))
    if left:
        return _solved(a, b, structure)
    return matrix_transpose(_solved(a, matrix_transpose(b), structure, transposes=True))


def _zero_pivot(a: Value) -> Value:
    return _for_each(a, lambda m: eliminations.first_failure([p.eq(x, 0) for x in LU.of(m).pivots]), 0, INT32)


def _zero_on_diagonal(a: Value) -> Value:
    return _for_each(a, lambda m: eliminations.first_failure([p.eq(r[k], 0) for k, r in enumerate(m)]), 0, INT32)


@lowers("linalg_solve_ex")
def solve_ex(A: Value, B: Value, *, left: bool = True, check_errors: bool = False) -> dict[str, Value]:
    _require_small("linalg.solve", A)
    context = A.context
    is_vector = B.ndim == 1 or (B.ndim == A.ndim - 1 and all(map(context.equal, B.shape, A.shape)))
    if is_vector and not left:
        raise RuntimeError("linalg.solve: Vector broadcasting of the left hand side is not supported for left=False.")
    x, info = _solution("linalg.solve", A, unsqueeze(B, -1) if is_vector else B, _General(), left), _zero_pivot(A)
    x = _checked(p.check_invertible, info, x) if check_errors else x
    return {"result": squeeze(x, -1) if is_vector else x, "info": info}


@lowers("linalg_solve", **_WIDE)
def solve(A: Value, B: Value, *, left: bool = True) -> Value:
    return solve_ex(A, B, left=left, check_errors=True)["result"]


@lowers("linalg_inv_ex", **_WIDE)
def inv_ex(A: Value, *, check_errors: bool = False) -> dict[str, Value]:
    _require_small("linalg.inv", A)
    x, info = _solved(A, _identity(A), _General()), _zero_pivot(A)
    return {"inverse": _checked(p.check_invertible, info, x) if check_errors else x, "info": info}


lowers("linalg_inv inverse", **_WIDE)(lambda A: inv_ex(A, check_errors=True)["inverse"])


@lowers("linalg_solve_triangular")
def solve_triangular(A: Value, B: Value, *, upper: bool, left: bool = True, unitriangular: bool = False) -> Value:
    """As in PyTorch, a zero on the diagonal gives infinities and no error, and `B` takes the dtype of `A`."""
    return _solution("linalg.solve_triangular", A, convert(B, A.dtype), _Triangular(upper, unitriangular), left)


@lowers("cholesky_solve", **_WIDE)
def cholesky_solve(b: Value, input2: Value, upper: bool = False) -> Value:
    return _solution("cholesky_solve", input2, b, _Factored(upper))


@lowers("cholesky_inverse", **_WIDE)
def cholesky_inverse(factor: Value, upper: bool = False) -> Value:
    _require_small("cholesky_inverse", factor)
    return _checked(p.check_invertible, _zero_on_diagonal(factor), cholesky_solve(_identity(factor), factor, upper))


def _lower_factor(a: Value, orders: int = _ORDERS) -> Value:
    """dA = L⁻ᵀ S L⁻¹, where S is half of the symmetric matrix that has the lower triangle of Lᵀ dL."""

    def element(i: Shape) -> Expr:
        lower, _ = eliminations.cholesky(_entries(source, i[:-2]))
        return pick([pick(row, i[-1]) for row in lower], i[-2])

    def gradients(g: Value) -> tuple[Value]:
        lower = _lower_factor(a, orders - 1)
        product = matmul(matrix_transpose(lower), tril(g))
        middle = (tril(product) + matrix_transpose(tril(product, -1))) * 0.5
        half = _solved(lower, middle, _Triangular(False), True, orders - 1)
        return (_solved(lower, matrix_transpose(half), _Triangular(False), True, orders - 1),)

    source = a if orders else elementwise(p.with_gradient_of, a, (a + matrix_transpose(a)) * 0.5)
    lower = a.new(a.shape, element)
    return _with_rule(lower, (a,), gradients) if orders else lower


@lowers("linalg_cholesky_ex", **_WIDE)
def cholesky_ex(A: Value, *, upper: bool = False, check_errors: bool = False) -> dict[str, Value]:
    _require_small("linalg.cholesky", A)
    a = matrix_transpose(A) if upper else A
    lower = a if a.shape[-1] is ZERO else _lower_factor(a)
    info = _for_each(a, lambda matrix: eliminations.cholesky(matrix)[1], 0, INT32)
    lower = _checked(p.check_definite, info, lower) if check_errors else lower
    return {"L": matrix_transpose(lower) if upper else lower, "info": info}


lowers("linalg_cholesky cholesky", **_WIDE)(lambda A, upper=False: cholesky_ex(A, upper=upper, check_errors=True)["L"])


def _inverse_transposed(a: Value, orders: int) -> Value:
    return _solved(a, _identity(a), _General(), True, orders)


def _determinant(a: Value, orders: int = _ORDERS) -> Value:
    """Its gradient is the matrix of cofactors, which is det(A) A⁻ᵀ wherever there is an inverse."""

    def product_of_pivots(matrix: Matrix) -> Expr:
        lu = LU.of(matrix)
        return lu.signed(reduce(p.mul, lu.pivots))

    def gradients(g: Value) -> tuple[Value]:
        cofactors = matrix_transpose(_by_columns(a, _identity(a), lambda m, column: LU.of(m).adjugate_times(column)))
        proxy = _as_matrices(_determinant(a, orders - 1)) * _inverse_transposed(a, orders - 1)
        return (_as_matrices(g) * elementwise(p.with_gradient_of, cofactors, proxy),)

    value = _for_each(a, product_of_pivots, 1)
    return _with_rule(value, (a,), gradients) if orders else value


@lowers("linalg_det det")
def det(A: Value) -> Value:
    _require_small("linalg.det", A)
    return _determinant(A)


@lowers("linalg_slogdet slogdet")
def slogdet(A: Value) -> dict[str, Value]:
    def sign(matrix: Matrix) -> Expr:
        lu = LU.of(matrix)
        return lu.signed(reduce(p.mul, map(p.sign, lu.pivots)))

    _require_small("linalg.slogdet", A)
    logarithm = _for_each(A, lambda m: reduce(p.add, [el.log(abs(pivot)) for pivot in LU.of(m).pivots]), 0)
    logarithm = _with_rule(logarithm, (A,), lambda g: (_as_matrices(g) * _inverse_transposed(A, _ORDERS - 1),))
    return {"sign": _for_each(A, sign, 1), "logabsdet": logarithm}


@lowers("logdet")
def logdet(A: Value) -> Value:
    return elementwise(lambda sign, logarithm: p.select(sign < 0, math.nan, logarithm), *slogdet(A).values())
