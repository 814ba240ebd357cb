import itertools
import math
import random

import numpy as np
import pytest

from opwright.errors import OpwrightError
from opwright.ir.definitions import Define, Input, program
from opwright.ir.dtypes import FLOAT32, FLOAT64
from opwright.ir.expressions import IndexValue
from opwright.ir.index import Axis, Size, axes_of, flatten, index, indices_of, never_negative, unflatten
from opwright.ir.interpreter import evaluate
from opwright.ir.inversion import invert
from opwright.ir.verifier import verify

M, N = index(Size("m")), index(Size("n"))
AXES = Axis("i", M), Axis("j", N), Axis("k", index(3))


def random_index(rng, depth):
    """An index, and a function that computes the same thing with Python's own arithmetic."""
    if not depth:
        leaf = rng.choice([*AXES, M.atom, N.atom, rng.randint(-4, 4)])
        return index(leaf), lambda values: values.get(leaf, leaf)
    (a, f), (b, g) = random_index(rng, depth - 1), random_index(rng, rng.randrange(depth))
    by = rng.choice([index(2), index(3), index(6), M, N, M * N, N * 2, N + 1])
    return rng.choice(
        [
            (a + b, lambda v: f(v) + g(v)),
            (a - b, lambda v: f(v) - g(v)),
            (a * by + b, lambda v: f(v) * by.evaluate(v) + g(v)),
            (a // by, lambda v: f(v) // by.evaluate(v)),
            (a % by, lambda v: f(v) % by.evaluate(v)),
        ]
    )


def points():
    for m, n in itertools.product((1, 2, 5), (1, 3, 4)):
        for place in itertools.product(range(m), range(n), range(3)):
            yield {M.atom: m, N.atom: n, **dict(zip(AXES, place, strict=True))}


def test_simplified_indices_keep_their_values_and_proofs_hold():
    rng, proofs = random.Random(0), 0
    for _ in range(600):
        simplified, plain = random_index(rng, rng.randint(1, 4))
        found = [simplified.evaluate(values) for values in points()]
        assert found == [plain(values) for values in points()]
        if never_negative(simplified):
            proofs += 1
            assert min(found) >= 0
    assert proofs > 100


def test_a_reshape_cancels_against_contiguous_strides():
    shape = (M, N, index(7))
    (position,) = indices_of([M * N * 7])
    assert flatten(unflatten(position, shape), shape) is position
    assert unflatten(flatten(indices_of(shape), shape), shape) == indices_of(shape)


@pytest.mark.parametrize("seed", range(40))
def test_an_inverse_finds_exactly_the_points_that_touch_each_element(seed):
    rng = random.Random(seed)
    extents = [rng.randint(2, 4) for _ in range(3)]
    domain = axes_of(map(index, extents))
    access = sum((index(axis) * rng.randint(-4, 4) for axis in domain), index(40))
    inverse = invert((access,), (index(80),), domain)
    found = set()
    for element, *searched in itertools.product(range(80), *(range(axis.extent.constant) for axis in inverse.over)):
        known = {axes_of([index(80)])[0]: element, **dict(zip(inverse.over, searched, strict=True))}
        if evaluate(inverse.mask, known):
            found.add((element, *(int(evaluate(IndexValue.build(inverse.point[axis]), known)) for axis in domain)))
    places = np.ndindex(*extents)
    assert found == {(access.evaluate(dict(zip(domain, place, strict=True))), *place) for place in places}
    assert len(found) == math.prod(extents)


def test_the_verifier_refuses_unbound_axes_and_mixed_types():
    x, y = Input(0, (M,), FLOAT32), Input(1, (M,), FLOAT64)
    verify(program([x, y], [Define((M,), x.element + 1)]))
    for output, breach in ((Define((), x.element), "unbound"), (Define((M,), x.element + y.element), "mixes")):
        with pytest.raises(OpwrightError, match=breach):
            verify(program([x, y], [output]))
