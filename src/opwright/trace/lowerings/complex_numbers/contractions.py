"""Matrix products and convolutions.

Where each operand has a dimension of its own, the product is one real one with twice the rows and twice the columns:

    R[2i + p, 2j + q] = sum(a[i, k].part(p) * b[k, j].part(q) for k)
    out[i, j] = (R[2i, 2j] - R[2i + 1, 2j + 1]) + (R[2i, 2j + 1] + R[2i + 1, 2j]) 1j

A row of `b` is then contiguous, and the gradients are plain products too. Any other product is four real ones.
"""

import functools
from collections.abc import Callable
from typing import Any

from opwright.ir.primitives import neg
from opwright.trace.complex import Complex, Form
from opwright.trace.lowerings.complex_numbers.linear import joined, partwise, real_part
from opwright.trace.lowerings.complex_numbers.pointwise import add, multiply
from opwright.trace.lowerings.complex_numbers.scalars import Pair
from opwright.trace.lowerings.complex_numbers.table import extends
from opwright.trace.lowerings.linalg import contractions
from opwright.trace.lowerings.shapes.views import expand, transpose
from opwright.trace.table import OPERATORS, Lowering
from opwright.trace.value import Value, listed, replaced

Tensor = Complex | Value
Bilinear = Callable[[Value, Value], Value]


def _by_parts(function: Bilinear, x: Any, other: Any, with_bias: tuple[Bilinear, Bilinear] | None = None) -> Tensor:
    """`with_bias` are the versions of `function` that add each part of a bias."""
    if isinstance(x, Value):
        return function(x, other) if isinstance(other, Value) else other.map(functools.partial(function, x))
    if isinstance(other, Value):
        return x.map(lambda part: function(part, other))
    with_real, with_imag = with_bias or (function, function)
    return joined(
        with_real(x.real, other.real) - function(x.imag, other.imag),
        with_imag(x.real, other.imag) + function(x.imag, other.real),
    )


def _dim_of(letter: str, term: str, ndim: int) -> int:
    before, _, after = term.partition(letter)
    return ndim - 1 - len(after) if "." in before else len(before)


def _folded(z: Complex, dim: int) -> Value:
    """With the parts of each element side by side along `dim`."""
    shape = replaced(z.shape, dim, z.shape[dim] * 2)
    return z.memory.view(shape, lambda i: (*replaced(i, dim, i[dim] // 2), i[dim] % 2))


def _contracted(terms: tuple[str, str], result: str, x: Tensor, other: Tensor) -> Tensor:
    by_equation = functools.partial(contractions.einsum, f"{','.join(terms)}->{result}")
    both = "".join(terms)
    rows, columns = ([c for c in term if c.isalpha() and c in result and both.count(c) == 1] for term in terms)
    is_summed = any(letter in terms[1] and letter not in result for letter in terms[0])
    if isinstance(x, Value) or isinstance(other, Value) or not (is_summed and rows and columns):
        return _by_parts(by_equation, x, other)
    folded = by_equation(
        _folded(x, _dim_of(rows[-1], terms[0], x.ndim)), _folded(other, _dim_of(columns[-1], terms[1], other.ndim))
    )
    row, column = (_dim_of(letters[-1], result, folded.ndim) for letters in (rows, columns))
    shape = replaced(replaced(folded.shape, row, folded.shape[row] // 2), column, folded.shape[column] // 2)

    def of_parts(p: int, q: int) -> Value:
        term = folded.view(shape, lambda i: replaced(replaced(i, row, i[row] * 2 + p), column, i[column] * 2 + q))
        negations = p * (x.form is Form.CONJUGATE) + q * (other.form is Form.CONJUGATE)
        return term.map(neg) if negations % 2 else term

    return joined(of_parts(0, 0) - of_parts(1, 1), of_parts(0, 1) + of_parts(1, 0))


@extends("einsum")
def einsum(real: Lowering, equation: str, *tensors: Any, path: Any = None) -> Tensor:
    operands = listed(tensors)
    if len(operands) == 1:
        return operands[0].map(functools.partial(real.function, equation))
    real.function(equation, *map(real_part, operands))  # for its errors, which are about the equation as it was given
    left, arrow, right = equation.replace(" ", "").partition("->")
    if not arrow:
        right = "..." * ("." in left) + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    (term, result), *rest = zip(left.split(","), operands, strict=True)
    for place, (other_term, other) in enumerate(rest, 1):
        both, needed = term + other_term, right + "".join(later for later, _ in rest[place:])
        kept = "..." * ("." in both) + "".join(c for c in dict.fromkeys(both) if c.isalpha() and c in needed)
        kept = right if place == len(rest) else kept
        term, result = kept, _contracted((term, other_term), kept, result, other)
    return result


def _require_complex(*operands: Any) -> None:
    if any(isinstance(operand, Value) for operand in operands):
        raise RuntimeError("expected operands of one dtype, but only some are complex. Convert the others with .to().")


@extends("matmul linalg_matmul mm bmm mv dot")
def matmul(real: Lowering, *args: Any, **kwargs: Any) -> Any:
    x, other = real.signature.bind(*args, **kwargs).args
    _require_complex(x, other)
    real.function(x.real, other.real)  # for its errors
    rows, columns = "i" * (x.ndim > 1), "j" * (other.ndim > 1)
    return _contracted((f"...{rows}k", f"...k{columns}"), f"...{rows}{columns}", x, other)


def _of(name: str) -> Callable[[Any, Any], Any]:
    return functools.partial(matmul, OPERATORS[name])


@extends("linear")
def linear(real: Lowering, x: Any, weight: Any, bias: Any = None) -> Complex:
    _require_complex(x, weight, bias)
    real.function(x.real, weight.real, bias and bias.real)  # for its errors
    result = _of("matmul")(x, weight.map(lambda part: transpose(part, 0, -1)))
    return result if bias is None else add(result, bias)


@extends("tensordot inner cross linalg_cross conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d")
def bilinear(real: Lowering, *args: Any, **kwargs: Any) -> Tensor:
    bound = real.signature.bind(*args, **kwargs)
    (first, x), (second, other), bias = *list(bound.arguments.items())[:2], bound.arguments.get("bias")
    _require_complex(x, other, bias)

    def adding(part: Value | None) -> Bilinear:
        def function(a: Value, b: Value) -> Value:
            bound.arguments.update({first: a, second: b} | ({"bias": part} if bias else {}))
            return real.function(*bound.args, **bound.kwargs)

        return function

    return _by_parts(adding(None), x, other, bias and (adding(bias.real), adding(bias.imag)))


def _conjugate(x: Tensor) -> Tensor:
    return x.conjugate() if isinstance(x, Complex) else x


extends("outer ger")(lambda real, x, vec2: _by_parts(real.function, x, vec2))
extends("kron")(lambda real, x, other: _by_parts(real.function, x, other))
extends("vdot")(lambda real, x, other: _of("dot")(_conjugate(x), other))
extends("linalg_multi_dot")(lambda real, tensors: functools.reduce(_of("matmul"), tensors))
extends("linalg_vecdot")(lambda real, x, y, *, dim=-1: partwise(OPERATORS["sum"], multiply(_conjugate(x), y), dim))


def _register_added(name: str, product: Callable[[Any, Any], Any]) -> None:
    @extends(name)
    def added(real: Lowering, x: Complex, *factors: Tensor, beta: Any = 1, alpha: Any = 1, **named: Tensor) -> Complex:
        """With a `beta` of zero, NaNs in `x` are ignored."""
        _require_complex(x)
        result = product(*factors, *(named[key] for key in sorted(named)))
        result = result if type(alpha) is int and alpha == 1 else multiply(result, alpha)
        bias = x.map(lambda part: expand(part, result.shape))
        return result if x.context.holds(Pair.of(beta, x.memory.dtype).is_zero) else add(result, bias, alpha=beta)


for _name, _product in (("addmm", "mm"), ("baddbmm", "bmm"), ("addmv", "mv")):
    _register_added(_name, _of(_product))
_register_added("addr", functools.partial(_by_parts, contractions.outer))
