"""Factorising one small matrix, written out entry by entry.

There are no branches: a row exchange is a `select`. So a kernel keeps a matrix in registers, and a vector's lanes can
each work on a different matrix.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from opwright.ir.dtypes import INT32
from opwright.ir.expressions import Expr, const
from opwright.ir.primitives import eq, select, sqrt

Vector = list[Expr]
Matrix = list[Vector]


def transposed(a: Matrix) -> Matrix:
    return [list(column) for column in zip(*a, strict=True)]


def substituted(a: Matrix, b: Vector, upper: bool, unit: bool = False) -> Vector:
    """The solution of a triangular system. The other triangle is not read, nor is a `unit` diagonal."""
    x: dict[int, Expr] = {}
    for i in sorted(range(len(b)), reverse=upper):
        rest = b[i]
        for j, known in x.items():
            rest = rest - a[i][j] * known
        x[i] = rest if unit else rest / a[i][i]
    return [x[i] for i in range(len(b))]


def first_failure(failures: Sequence[Expr]) -> Expr:
    """LAPACK's `info`: the number of the first step that failed, from one, or else zero."""
    info: Expr = const(0, INT32)
    for step, has_failed in reversed(list(enumerate(failures, 1))):
        info = select(has_failed, step, info)
    return info


def _exchanged(condition: Expr, a: Expr, b: Expr) -> tuple[Expr, Expr]:
    return select(condition, b, a), select(condition, a, b)


@dataclass(frozen=True)
class LU:
    """Gaussian elimination with partial pivoting.

    Step `k` exchanges row `k` with each later row whose entry is larger, and then subtracts multiples of it.
    """

    exchanges: dict[tuple[int, int], Expr]  # by step and row, in order
    factors: Matrix  # U, and below it each step's multipliers, which later exchanges do not move

    @staticmethod
    def of(matrix: Matrix) -> "LU":
        a, n, exchanges = [list(row) for row in matrix], len(matrix), {}
        for k in range(n):
            for i in range(k + 1, n):
                exchanges[k, i] = is_larger = abs(a[i][k]) > abs(a[k][k])
                for j in range(k, n):
                    a[k][j], a[i][j] = _exchanged(is_larger, a[k][j], a[i][j])
            for i in range(k + 1, n):
                # A true quotient and an unfused product, so that equal rows cancel exactly.
                a[i][k] = select(eq(a[k][k], 0), 0, a[i][k] / a[k][k])
                for j in range(k + 1, n):
                    a[i][j] = a[i][j] - a[i][k] * a[k][j]
        return LU(exchanges, a)

    @property
    def pivots(self) -> Vector:
        return [row[k] for k, row in enumerate(self.factors)]

    def signed(self, x: Expr) -> Expr:
        """`x`, negated for each exchange."""
        return select(reduce(Expr.__xor__, self.exchanges.values()), -x, x) if self.exchanges else x

    def solve(self, b: Vector) -> Vector:
        return substituted(self.factors, self._eliminated(b), upper=True)

    def solve_transposed(self, b: Vector) -> Vector:
        x = substituted(transposed(self.factors), b, upper=False)
        for k in reversed(range(len(x))):
            for i in range(k + 1, len(x)):
                x[k] = x[k] - self.factors[i][k] * x[i]
            for i in reversed(range(k + 1, len(x))):
                x[k], x[i] = _exchanged(self.exchanges[k, i], x[k], x[i])
        return x

    def adjugate_times(self, b: Vector) -> Vector:
        """`det(A) * solve(b)` with no division by a pivot, so that it holds for a singular matrix too.

        Each unknown is first found times the product of the pivots from its own onwards.
        """
        x, u = self._eliminated(b), self.factors
        for i in reversed(range(len(x))):
            for j in reversed(range(i + 1, len(x))):
                x[i] = x[i] * u[j][j] - u[i][j] * x[j]
        earlier = self.signed(const(1, b[0].dtype))
        for i, pivot in enumerate(self.pivots):
            x[i], earlier = x[i] * earlier, earlier * pivot
        return x

    def _eliminated(self, b: Vector) -> Vector:
        x = list(b)
        for k in range(len(x)):
            for i in range(k + 1, len(x)):
                x[k], x[i] = _exchanged(self.exchanges[k, i], x[k], x[i])
            for i in range(k + 1, len(x)):
                x[i] = x[i] - self.factors[i][k] * x[k]
        return x


def cholesky(a: Matrix) -> tuple[Matrix, Expr]:
    """The lower factor, from the lower triangle alone, and `info`."""
    lower: Matrix = [[const(0, entry.dtype) for entry in row] for row in a]
    failures = []
    for j in range(len(a)):
        for i in range(j, len(a)):
            rest = a[i][j]
            for k in range(j):
                rest = rest - lower[i][k] * lower[j][k]
            lower[i][j] = sqrt(rest) if i == j else rest / lower[j][j]
        failures.append(~(lower[j][j] > 0))
    return lower, first_failure(failures)
