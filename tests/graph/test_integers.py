"""Integer ops, over each dtype's whole range, against NumPy."""

import numpy as np
import pytest
from graph.programs import evaluate

import opwright.graph as popxl
from opwright.graph import ops
from opwright.graph.ops import var_updates

# For each op: the graph's form and NumPy's. `top` is the dtype's largest value.
CASES = {
    "add": (lambda a, b, top: a + b + top, None),
    "sub": (lambda a, b, top: 3 - (a - b), None),
    "mul": (lambda a, b, top: -a * b**2, None),
    "abs": (lambda a, b, top: abs(a) + ops.sign(b), lambda a, b, top: abs(a) + np.sign(b)),
    "relu": (lambda a, b, top: ops.relu(a), lambda a, b, top: np.maximum(a, 0)),
    "div": (lambda a, b, top: a / b + a / 7, lambda a, b, top: a // b + a // 7),
    "fmod": (lambda a, b, top: a % b + top % b, None),
    "order": (lambda a, b, top: (a > b) | (a >= top - 1) & (b < 2), None),
    "not": (lambda a, b, top: ~a, lambda a, b, top: a == 0),
    "maximum": (lambda a, b, top: ops.maximum(a, b, 9), lambda a, b, top: np.maximum(np.maximum(a, b), 9)),
    "clip": (lambda a, b, top: ops.clip(a, 2, top - 1), lambda a, b, top: a.clip(2, top - 1)),
    "where": (lambda a, b, top: ops.where(a, b, top), lambda a, b, top: np.where(a, b, top).astype(a.dtype)),
    "l1": (lambda a, b, top: ops.l1(a) + ops.sumsquare(b), lambda a, b, top: (a + b * b).sum(dtype=a.dtype)),
    "max": (lambda a, b, top: ops.max(a[1:]), lambda a, b, top: a[1:].max()),
    "gather": (lambda a, b, top: ops.gather(a, [0, 99], zero_OOR=True), lambda a, b, top: a[[0, 2]]),
    "concat": (lambda a, b, top: ops.concat([a, b]), lambda a, b, top: np.concatenate([a, b])),
    "scaled_add": (lambda a, b, top: ops.scaled_add(a, b), lambda a, b, top: a + b),
    "increment": (lambda a, b, top: ops.increment_mod(a / 2, 1.0, 7.0), lambda a, b, top: (a // 2 + 1) % 7),
    "accumulate": (lambda a, b, top: var_updates.accumulate_(a + 0, b), lambda a, b, top: a + b),
    "accumulate_by": (lambda a, b, top: var_updates.accumulate_(a + 0, b, b[3]), lambda a, b, top: a + b[3] * b),
    "square": (lambda a, b, top: var_updates.accumulate_square_(a + 0, b), lambda a, b, top: a + b * b),
    "scale": (lambda a, b, top: var_updates.accumulator_scale_(a + 0, 3.0), lambda a, b, top: a * 3),
}


@pytest.mark.parametrize("kind", ["uint8", "uint16", "uint32", "uint64", "int32"])
def test_integer_ops_are_exact(kind, device):
    top, random = int(np.iinfo(kind).max), np.random.default_rng(0)
    a, b = (random.integers(1, top, 24, kind) >> random.integers(0, top.bit_length(), 24, kind) for _ in range(2))
    a[:4], b[:4], b[4:] = (top, top - 1, 0, top // 2 + 1), (top - 1, top, 1, 3), b[4:] | 1
    results = evaluate(lambda a, b: [ours(a, b, top) for ours, _ in CASES.values()], a, b, device=device)
    expected = [(theirs or ours)(a, b, top) for ours, theirs in CASES.values()]

    def described(arrays):
        return {name: (array.dtype, array.tolist()) for name, array in zip(CASES, arrays, strict=True)}

    assert described(results) == described(expected)


def test_unsigned_integers_mix_with_floats_and_signed_integers():
    def function(word, signed):
        total = var_updates.accumulate_(popxl.variable([0.5]), word)
        mean = var_updates.accumulate_mean_(popxl.variable([1.0]), popxl.constant([4], popxl.uint32), word[0] / word[0])
        return total, mean, word * 0.5, ops.concat([ops.cast(word, popxl.uint32), signed])

    results = evaluate(function, np.uint64([2**63]), np.int32([-1]))
    assert [result.tolist() for result in results] == [[2.0**63], [2.5], [2.0**62], [0, -1]]


def test_a_counter_keeps_counting_between_runs(device):
    ir = popxl.Ir()
    with ir.main_graph:
        counter = popxl.variable(2**32 - 3, popxl.uint32)
        var_updates.accumulate_(counter, popxl.constant(1, popxl.uint32))
    session = popxl.Session(ir, device)
    session.run()
    session.run()
    assert session.get_tensor_data(counter) == 2**32 - 1
