"""Cases from the choices that Hypothesis makes. Each step is tried in PyTorch, and kept if it is valid and tame."""

import math
import re

import torch
from fuzz.cases import GAIN, NAMES, Argument, Case, latest, operands_of, quietly
from fuzz.grammar import FAMILIES, UPDATES
from hypothesis import strategies as st
from torch.overrides import TorchFunctionMode

# Primes, and both sides of the widths of vectors, tiles and blocks.
EXTENTS = [2, 3, 1, 4, 5, 7, 8, 9, 13, 15, 16, 17, 0, 24, 31, 32, 33, 47, 48, 63, 64, 65, 97, 127, 128, 129, 255, 257]
LONG_EXTENTS = [256, 300, 511, 1009, 1025, 4097, 5000, 20011, 70001]
FLOATS = ["float32", "float64", "float32", "float32", "bfloat16", "float16"]
OTHERS = ["int64", "int32", "bool", "int16", "int8", "uint8"]
NUMBERS = ["2", "0.5", "s", "1", "0", "-1.5", "x.shape[-1]"]
SLICES = [":", "1:", ":-1", "::2", "1::2", "::3", "0", "-1", ":3", "2:2", "None"]
_MOST_ELEMENTS, _MOST_WORK = 400_000, 3_000_000
_LARGEST = 1e4  # so that float32 does not overflow, in a result or in a gradient
_TRIES = 6


# The choices for the arguments, and those for each step. Hypothesis shrinks by dropping steps and lowering bytes.
RECIPES = st.tuples(
    st.binary(min_size=96, max_size=96),
    st.lists(st.binary(min_size=80, max_size=80), min_size=1, max_size=16),
)


class _Draws:
    """A byte for each choice. The first option is the simplest."""

    def __init__(self, choices):
        self._choices = iter(choices)

    def among(self, choices):
        return choices[self.below(len(choices))]

    def below(self, count):
        return next(self._choices, 0) % count if count > 1 else 0

    def one_in(self, count):
        return self.below(count) == count - 1

    def shuffled(self, items):
        items = list(items)
        return [items.pop(self.below(len(items))) for _ in range(len(items))]

    def seed(self, rarity):
        return 1 + self.below(200) if self.one_in(rarity) else 0


class _Settings(dict):
    """The settings of one step on `x`, each drawn when it is first needed."""

    def __init__(self, draws, x):
        self.draws, self.rank = draws, max(x.ndim, 1)

    def __missing__(self, name):
        draws, rank = self.draws, self.rank
        settings = {
            "dim": lambda: rank - 1 - draws.below(rank),
            "other": lambda: draws.below(rank),
            "dims": lambda: draws.shuffled(range(rank))[: 1 + draws.below(rank)],
            "order": lambda: draws.shuffled(range(rank)),
            "keep": lambda: draws.one_in(2),
            "number": lambda: draws.among(NUMBERS),
            "key": lambda: "..., " * draws.below(2) + ", ".join(draws.among(SLICES) for _ in range(1 + draws.below(2))),
            "padding": lambda: [draws.below(4) for _ in range(2 + 2 * draws.below(min(2, rank)))],
        }
        return self.setdefault(name, settings[name]())


def _arguments(draws):
    is_large = draws.one_in(3)
    extents = []
    for _ in range(draws.among([1, 2, 2, 2, 3, 3, 4])):
        room = (150_000 if is_large else 6_000) // math.prod(filter(None, extents))
        extents.append(draws.among([n for n in EXTENTS + LONG_EXTENTS * (1 + 2 * is_large) if n <= room]))
    if is_large and 0 < math.prod(extents) < 20_000:  # enough for threads, and for sums in parts
        extents[-1] *= 70_000 // math.prod(extents) + draws.below(2)
    extents = draws.shuffled(extents)
    usual, values = draws.among(FLOATS), draws.among(["normal", "normal", "grid", "special"])
    for position in range(1 + draws.below(3)):
        shape = extents
        if position and draws.one_in(2):  # it broadcasts, or has other rows for a pairwise form
            shape = [1 if draws.one_in(4) else n for n in extents][draws.among([0, 0, *range(len(extents) + 1)]) :]
        elif position and len(shape) > 1 and draws.one_in(3):
            shape = [*shape[:-2], draws.among([n for n in EXTENTS if n <= 4 * shape[-2] + 8]), shape[-1]]
        dtype = draws.among(OTHERS + FLOATS) if draws.one_in(7) else usual
        repeats = draws.below(len(shape)) if shape and draws.one_in(12) else None
        yield Argument(tuple(shape), dtype, values, draws.seed(2), not (position and draws.one_in(5)), repeats)


class _Work(TorchFunctionMode):
    """Refuses a call that would make too large a tensor, or too many products."""

    def __torch_function__(self, function, kinds, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            work = result.numel()
            if re.search("matmul|linear|einsum|conv", function.__name__):
                work = max(work, math.sqrt(work * math.prod(a.numel() for a in args if torch.is_tensor(a))) / 8)
            if work > _MOST_WORK:
                raise MemoryError
        return result


def _evaluated(step, values):
    """Where operands could multiply into something huge, it is rehearsed without data."""
    text, used = step.partition(": ")[2], operands_of(step)
    if math.prod(math.prod(filter(None, values[n].shape)) for n in used) > _MOST_WORK and len(used) > 1:
        with torch.device("meta"), _Work():
            eval(text, NAMES | {"s": GAIN} | {f"v{n}": values[n].to("meta") for n in used})
    return eval(text, NAMES | {"s": GAIN} | {f"v{n}": values[n] for n in used})


def _check_if_empty(step, values):
    """On empty tensors PyTorch lets wrong dtypes through, and gives odd shapes for windows over nothing."""
    used = operands_of(step)
    if all(values[n].numel() for n in used):
        return
    if "conv" in step or ("pool" in step and 0 in values[used[0]].shape[1:]):
        raise ValueError("a window over nothing")
    small = {n: values[n].new_ones([extent or 2 for extent in values[n].shape]) for n in used}
    if any(tensor.numel() > _MOST_ELEMENTS for tensor in small.values()):
        raise MemoryError
    _evaluated(step, small)


def _is_tame(value):
    if value.numel() > _MOST_ELEMENTS or value.ndim > 6:
        return False
    return not value.numel() or value.double().nan_to_num(0, 0, 0).abs().max() <= _LARGEST


def _step(draws, family, values, writable):
    """Its text and its value, or None if PyTorch refuses it."""
    last = len(values) - 1
    numbers = {"x": last - min(draws.below(last + 1), draws.below(last + 1), draws.below(last + 1))}
    if family is UPDATES and writable and not draws.one_in(6):
        numbers["x"] = draws.among(sorted(writable))
    text = re.sub("«(.*?)»", lambda match: draws.among(match[1].split("|")), draws.among(family))
    text = text.format_map(_Settings(draws, values[numbers["x"]]))
    numbers |= {name: draws.below(last + 1) for name in "yz" if re.search(rf"\b{name}\b", text)}
    step = re.sub(r"\b[xyz]\b", lambda match: f"v{numbers[match[0]]}", text)
    try:
        with quietly():
            _check_if_empty(step, values)
            value = _evaluated(step, values)
    except Exception:  # PyTorch refuses in many ways
        return None
    return (step, value) if _is_tame(value) else None


def case_of(recipe):
    """None if PyTorch refuses every step."""
    draws = _Draws(recipe[0])
    order, schedules = draws.among([0, 1, 1, 1, 1, 1, 1, 2, 2, 2]), draws.seed(2)
    growth, seed = draws.among([1, 3, 16, 48]) if draws.one_in(3) else 0, draws.below(100)
    extra = draws.below(16) if draws.one_in(4) else None
    case = Case(tuple(_arguments(draws)), (), (), order, seed, schedules, growth)
    values, steps = case.tensors(), []
    for draws in map(_Draws, recipe[1]):
        family = draws.among(FAMILIES)
        writable = latest(case._replace(steps=tuple(steps)).versions())
        if found := next(filter(None, (_step(draws, family, values, writable) for _ in range(_TRIES))), None):
            steps.append(found[0])
            values.append(found[1])
    unused = set(range(len(case.arguments), len(values))) - {n for step in steps for n in operands_of(step)}
    outputs = (*sorted(unused, reverse=True)[:3], *([] if extra is None else [extra % len(values)]))
    updated = latest(case._replace(steps=tuple(steps)).versions()) - {*range(len(case.arguments)), *outputs}
    outputs += tuple(sorted(updated))
    if not steps:
        return None
    case = case._replace(steps=tuple(steps), outputs=outputs).without_dead_steps()
    return case if not growth or _can_grow(case) else case._replace(growth=0)


def _can_grow(case):
    """PyTorch may refuse the new sizes, as long as it does so before they have cost much."""
    grown = case.grown()
    if any(math.prod(argument.shape) > _MOST_ELEMENTS for argument in grown.arguments):
        return False
    values = grown.tensors()
    try:
        with quietly():
            for step in grown.steps:
                values.append(_evaluated(step, values))
    except Exception as refusal:
        return isinstance(refusal, RuntimeError | IndexError | ValueError)
    return all(map(_is_tame, values))
