"""Random numbers as a pure function of a seed and an element's position, so that backward draws the same ones."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from opwright.ir import elementary as el
from opwright.ir.dtypes import (
    BFLOAT16,
    BOOL,
    FLOAT8_E4M3FN,
    FLOAT8_E5M2,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    UINT32,
    DType,
)
from opwright.ir.expressions import Expr, IndexValue
from opwright.ir.index import ONE, IndexLike, Shape, flatten
from opwright.ir.primitives import cast, check_probability, select, sqrt
from opwright.trace.context import TraceContext, Unsupported
from opwright.trace.lowerings.creation.constructors import chosen_dtype, filled
from opwright.trace.lowerings.elementwise.casts import as_step, clone, labelled
from opwright.trace.table import OPERATORS, Aliasing, lowers
from opwright.trace.value import Number, Value, broadcast_shape, elementwise, listed, make, scalar, to_torch

_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_ROUNDS = 13  # the fewest with which Threefry-2x32 passes BigCrush (Salmon et al., SC 2011)
DIGITS = {FLOAT8_E5M2: 3, FLOAT8_E4M3FN: 4, FLOAT16: 11, BFLOAT16: 8, FLOAT32: 24, FLOAT64: 53}
_SELU_FLOOR = -1.7580993408473766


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


def random_words(context: TraceContext, shape: Shape, generator: Any) -> Callable[[Shape], tuple[Expr, Expr]]:
    """Each call of the result is a new draw of two uint32 words for each element, at each step of a loop."""
    if generator is not None:
        raise Unsupported("an op draws from PyTorch's default generator. Leave `generator` out.")
    context.seed = context.seed or context.add_input((), INT64)
    seed = context.seed.element

    def words(i: Shape) -> tuple[Expr, Expr]:
        context.random_draws += 1
        positions, lengths = [step.position for step in context.steps], [step.length for step in context.steps]
        return threefry(seed + context.random_draws, IndexValue.build(flatten((*positions, *i), (*lengths, *shape))))

    return words


@contextmanager
def drawing_from(seed: Value) -> Iterator[None]:
    """The draws made meanwhile depend on this 0-d int64 alone, and not on what else the trace draws."""
    context = seed.context
    outer = context.seed, context.random_draws
    context.seed, context.random_draws = seed.definition, 0
    try:
        yield
    finally:
        context.seed, context.random_draws = outer


def _drawn(context: TraceContext, size: Sequence[IndexLike], dtype: DType, is_normal: bool, generator: Any) -> Value:
    if not dtype.is_float:
        raise NotImplementedError(f"random numbers need a floating-point dtype, but got {dtype}")
    shape = context.shape(size)
    words = random_words(context, shape, generator)

    def share(a: Expr, b: Expr, own: DType) -> Expr:
        """On a grid that the type holds exactly, so rounding never gives 1."""
        if own is FLOAT64:
            return cast(cast(a >> 5, INT32), own) * 2.0**-27 + cast(cast(b >> 6, INT32), own) * 2.0**-53
        return cast(cast(a >> (32 - DIGITS[own]), INT32), FLOAT32) * 2.0 ** -DIGITS[own]

    def element(i: Shape) -> Expr:
        a, b = words(i)
        if not is_normal:
            return share(a, b, dtype)
        turn = share(*words(i), FLOAT64) if dtype is FLOAT64 else share(b, a, FLOAT32)
        return sqrt(el.log(1 - share(a, b, dtype.compute)) * -2) * el.cos(turn * (2 * math.pi))  # Box and Muller

    return make(context, shape, element, dtype)


def _register(name: str, is_normal: bool) -> None:
    def plain(context: TraceContext, *sizes: Any, size: Any = None, dtype: Any = None, **rest: Any) -> Value:
        own = chosen_dtype(dtype, context.default_dtype)
        return _drawn(context, listed(sizes) if size is None else size, own, is_normal, rest.get("generator"))

    def like(x: Value, *, dtype: Any = None, **rest: Any) -> Value:
        return _drawn(x.context, x.shape, chosen_dtype(dtype, x.dtype), is_normal, rest.get("generator"))

    lowers(name)(plain)
    lowers(f"{name}_like")(like)


_register("rand", is_normal=False)
_register("randn", is_normal=True)


def fine_uniform(x: Value, generator: Any = None) -> Value:
    dtype = x.dtype.compute if x.dtype.is_float else FLOAT32
    return _drawn(x.context, x.shape, dtype, False, generator)


@lowers("bernoulli")
def bernoulli(x: Value, p: Value | Number | None = None, *, generator: Any = None) -> Value:
    def is_hit(u: Expr, chance: Expr) -> Expr:
        return u < check_probability((chance >= 0) & (chance <= 1), chance)

    drawn = elementwise(is_hit, fine_uniform(x, generator), x if p is None else p)
    return drawn.map(lambda hit: cast(hit, x.dtype.compute), x.dtype)


lowers("bernoulli_ bernoulli.p")(lambda x, p=0.5, *, generator=None: bernoulli(x, p, generator=generator))


@lowers("uniform", kinds="f")
def uniform(x: Value, low: Number = 0.0, high: Number = 1.0, *, generator: Any = None, **named: Number) -> Value:
    start, end = scalar(named.get("from", low), x.dtype), scalar(named.get("to", high), x.dtype)
    if x.context.holds(start > end):
        raise RuntimeError("uniform_ expects to return a [from, to) range, but found from > to")

    def element(share: Expr) -> Expr:
        value = cast(cast(start + share * (end - start), x.dtype), x.dtype.compute)
        return select(value < end, value, start)  # rounding may reach the open end

    return fine_uniform(x, generator).map(element, x.dtype)


@lowers("normal")
def normal(context: TraceContext, *given: Any, **named: Any) -> Value:
    """`torch.normal(mean, std)`, with a size if both are numbers. The result has no gradient but zero."""
    named = {"mean": 0.0, "std": 1.0, **dict(zip(("mean", "std", "size"), given, strict=False)), **named}
    mean, std = named["mean"], named["std"]
    tensors = [operand for operand in (mean, std) if isinstance(operand, Value)]
    if not isinstance(std, Value) and context.holds(scalar(std, FLOAT64) < 0):
        raise RuntimeError("normal expects std >= 0.0")
    shape = broadcast_shape(context, (tensor.shape for tensor in tensors)) if tensors else named["size"]
    dtype = tensors[0].dtype if tensors else chosen_dtype(named.get("dtype"), context.default_dtype)
    noise = _drawn(context, shape, dtype, True, named.get("generator"))
    return labelled(noise * std + mean, dtype).map(lambda value: as_step(value, value))


@lowers("normal_ normal_functional", kinds="f")
def normal_in_place(x: Value, mean: Number = 0.0, std: Number = 1.0, *, generator: Any = None) -> Value:
    return normal(x.context, mean, std, x.shape, dtype=to_torch(x.dtype), generator=generator)


def _register_dropouts(prefix: str, mask_shape: Callable[[Shape], Shape]) -> None:
    def kept(x: Value, chance: Expr) -> Value:
        return _drawn(x.context, mask_shape(x.shape), x.dtype.compute, False, None).map(lambda u: u >= chance, BOOL)

    def is_off(x: Value, p: Number, train: bool) -> bool:
        chance = scalar(p, FLOAT64)
        if not x.context.holds((chance >= 0) & (chance <= 1)):
            raise RuntimeError("dropout probability has to be between 0 and 1")
        if not train or x.context.holds(chance <= 0):
            return True
        if not x.dtype.is_float:
            raise RuntimeError(f"dropout needs a floating-point tensor, but got {x.dtype}")
        return False

    @lowers(f"{prefix}dropout", aliasing=Aliasing.SELF)
    def plain(x: Value, p: Number, train: bool) -> Value:
        if is_off(x, p, train):
            return x
        chance = scalar(p, x.dtype)
        mask, scale = kept(x, chance), select(chance < 1, 1 / (1 - chance), 0)
        return x.new(x.shape, lambda i: x.at(i) * select(mask.broadcast_at(i), scale, 0))

    @lowers(f"{prefix}alpha_dropout", aliasing=Aliasing.SELF)
    def alpha(x: Value, p: Number, train: bool) -> Value:
        """Dropped elements take SELU's lowest value, and an affine map restores the mean and the variance."""
        if is_off(x, p, train):
            return x
        chance = scalar(p, x.dtype)
        mask, scale = kept(x, chance), select(chance < 1, 1 / sqrt((_SELU_FLOOR**2 * chance + 1) * (1 - chance)), 0)
        return x.new(
            x.shape, lambda i: (select(mask.broadcast_at(i), x.at(i), _SELU_FLOOR) - _SELU_FLOOR * chance) * scale
        )


_register_dropouts("", lambda shape: shape)
_register_dropouts("feature_", lambda shape: (*shape[:2], *[ONE] * (len(shape) - 2)))
dropout = OPERATORS["dropout"].function


@lowers("native_dropout", kinds="f")
def native_dropout(x: Value, p: Number, train: bool | None) -> tuple[Value, Value]:
    if train is False:
        return clone(x), filled(x.context, x.shape, True, BOOL)
    chance = scalar(p, x.dtype)
    mask = fine_uniform(x).map(lambda u: u >= chance, BOOL)
    return native_dropout_backward(x, mask, select(chance < 1, 1 / (1 - chance), 0)), mask


@lowers("native_dropout_backward")
def native_dropout_backward(grad: Value, mask: Value, scale: Number) -> Value:
    return elementwise(lambda keeps, a, factor: a * select(keeps, factor, 0), mask, grad, scale, conditions=1)
