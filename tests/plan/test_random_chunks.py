"""Any program gives the same numbers in chunks as whole, in the interpreter and so without compiling a kernel."""

import random

import numpy as np
import pytest
from fuzz.cases import GAIN
from fuzz.generator import case_of

import opwright as ow
from opwright.autodiff.transforms import gradient_definitions, with_outputs
from opwright.ir.definitions import Define, Input
from opwright.ir.expressions import const
from opwright.ir.index import ONE, product
from opwright.ir.interpreter import interpret
from opwright.ir.sizes import Sizes
from opwright.plan.chunks import Chunker
from opwright.plan.memory import ANY_TARGET
from opwright.plan.rows import region_around
from opwright.plan.storage import stored_definitions


def agrees_in_a_loop(seed):
    draw = random.Random(seed)
    case = case_of((draw.randbytes(96), [draw.randbytes(80) for _ in range(draw.randint(3, 8))]))
    tensors = [x.double() if x.is_floating_point() else x for x in case.tensors()] if case else []
    if not tensors or not 0 < max(x.numel() for x in tensors) < 3000:
        return False
    try:
        call = ow.op(case.body())._resolve([*tensors, GAIN], {})
    except (RuntimeError, ow.TraceError):  # a step that needs its operands' own dtypes
        return False
    forward, sizes = call.instance.program, Sizes(call.instance.values)
    ones = {
        Input(len(forward.inputs) + n, y.shape, y.dtype): Define(y.shape, const(1, y.dtype))
        for n, y in enumerate(forward.outputs)
    }
    both = with_outputs(forward, gradient_definitions(forward, [x.dtype.is_float for x in forward.inputs])).rewritten(
        given=ones
    )
    both = both.without_rules()
    pivots = [t for t in both.definitions if not isinstance(t, Input) and sizes.hint(t.numel) > 1]
    for pivot in draw.sample(pivots, min(len(pivots), 20)):
        long, least = (
            [dim for dim, n in enumerate(pivot.shape) if n is not ONE],
            draw.choice([2, sizes.hint(pivot.numel)]),
        )
        dims = tuple(sorted(draw.sample(long, min(len(long), draw.randint(1, 2)))))
        if region := region_around(
            pivot, dims, both, lambda t, n=least: not isinstance(t, Input) and sizes.hint(t.numel) >= n
        ):
            break
    else:
        return False
    chunker = Chunker(both, region, set(stored_definitions(both, set(), sizes, ANY_TARGET)), sizes)
    rows = sizes.hint(product(pivot.shape[dim] for dim in dims))
    chunked = chunker.chunked(sizes.hint(chunker.row_bytes) * max(1, rows // 3), is_limited=True).program
    inputs = [np.zeros((), np.int64) if x is None else x.numpy() for x in call.inputs]
    try:
        whole = interpret(both, inputs, sizes.values, call.floats)
    except RuntimeError:  # a step has no gradient, or divides by zero
        return False
    for found, expected in zip(interpret(chunked, inputs, sizes.values, call.floats), whole, strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-7, err_msg=case.source())
    return True


@pytest.mark.parametrize("seeds", [range(80), pytest.param(range(80, 3000), marks=pytest.mark.slow)], ids=len)
def test_chunks_change_no_result(seeds):
    assert sum(map(agrees_in_a_loop, seeds)) >= len(seeds) // 5
