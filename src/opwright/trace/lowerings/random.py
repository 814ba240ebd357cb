"""Random numbers as a pure function of a seed and an element's position, so that backward draws the same ones."""

import math
from collections.abc import Sequence
from typing import Any

from opwright.ir import elementary as el
from opwright.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, INT32, INT64, UINT32, DType
from opwright.ir.expressions import Expr, IndexValue
from opwright.ir.index import IndexLike, Shape, flatten
from opwright.ir.primitives import cast, select, sqrt
from opwright.trace.context import Context, Unsupported
from opwright.trace.lowerings.constructors import chosen_dtype
from opwright.trace.table import Aliasing, lowers
from opwright.trace.value import Number, Value, elementwise, listed, make, scalar

_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_ROUNDS = 13  # the fewest with which Threefry-2x32 passes BigCrush (Salmon et al., SC 2011)
_DIGITS = {FLOAT16: 11, BFLOAT16: 8, FLOAT32: 24}


def threefry(key: Expr, counter: Expr, rounds: int = _ROUNDS) -> tuple[Expr, Expr]:
    """Two uint32 words from an int64 key and an int64 counter."""
    keys = [cast(key, UINT32), cast(key >> 32, UINT32)]
    keys.append(keys[0] ^ keys[1] ^ 0x1BD11BDA)
    a, b = cast(counter, UINT32) + keys[0], cast(counter >> 32, UINT32) + keys[1]
    for step in range(rounds):
        turn = _ROTATIONS[step % 8]
        a = a + b
        b = ((b << turn) | (b >> (32 - turn))) ^ a
        if step % 4 == 3:
            n = step // 4 + 1
            a, b = a + keys[n % 3], b + (keys[(n + 1) % 3] + n)
    return a, b


def _drawn(context: Context, size: Sequence[IndexLike], dtype: DType, is_normal: bool, generator: Any) -> Value:
    if generator is not None:
        raise Unsupported("an op draws from PyTorch's default generator. Leave `generator` out.")
    if not dtype.is_float:
        raise NotImplementedError(f"random numbers need a floating-point dtype, but got {dtype}")
    context.seed = context.seed or context.add_input((), INT64)
    shape, seed = context.shape(size), context.seed.element

    def words(i: Shape) -> tuple[Expr, Expr]:
        context.random_draws += 1
        return threefry(seed + context.random_draws, IndexValue.build(flatten(i, shape)))

    def uniform(a: Expr, b: Expr, own: DType) -> Expr:
        """On a grid that the type holds exactly, so rounding never gives 1."""
        if own is FLOAT64:
            return cast(cast(a >> 5, INT32), own) * 2.0**-27 + cast(cast(b >> 6, INT32), own) * 2.0**-53
        return cast(cast(a >> (32 - _DIGITS[own]), INT32), FLOAT32) * 2.0 ** -_DIGITS[own]

    def element(i: Shape) -> Expr:
        a, b = words(i)
        if not is_normal:
            return uniform(a, b, dtype)
        turn = uniform(*words(i), FLOAT64) if dtype is FLOAT64 else uniform(b, a, FLOAT32)
        return sqrt(el.log(1 - uniform(a, b, dtype.compute)) * -2) * el.cos(turn * (2 * math.pi))  # Box and Muller

    return make(context, shape, element, dtype)


def _register(name: str, is_normal: bool) -> None:
    def plain(context: Context, *sizes: Any, size: Any = None, dtype: Any = None, **rest: Any) -> Value:
        own = chosen_dtype(dtype, context.default_dtype)
        return _drawn(context, listed(sizes) if size is None else size, own, is_normal, rest.get("generator"))

    def like(x: Value, *, dtype: Any = None, **rest: Any) -> Value:
        return _drawn(x.context, x.shape, chosen_dtype(dtype, x.dtype), is_normal, rest.get("generator"))

    lowers(name)(plain)
    lowers(f"{name}_like")(like)


_register("rand", is_normal=False)
_register("randn", is_normal=True)


def _fine_uniform(x: Value, generator: Any = None) -> Value:
    dtype = x.dtype.compute if x.dtype.is_float else FLOAT32
    return _drawn(x.context, x.shape, dtype, False, generator)


@lowers("bernoulli")
def bernoulli(x: Value, p: Value | Number | None = None, *, generator: Any = None) -> Value:
    drawn = elementwise(lambda u, chance: u < chance, _fine_uniform(x, generator), x if p is None else p)
    return drawn.map(lambda hit: cast(hit, x.dtype.compute), x.dtype)


@lowers("dropout", aliasing=Aliasing.SELF)
def dropout(x: Value, p: Any, train: bool) -> Value:
    if not train or x.context.holds(p <= 0):
        return x
    chance, uniform = scalar(p, x.dtype), _fine_uniform(x)
    scale = select(chance < 1, 1 / (1 - chance), 0)
    return x.new(x.shape, lambda i: x.at(i) * select(uniform.at(i) >= chance, scale, 0))
