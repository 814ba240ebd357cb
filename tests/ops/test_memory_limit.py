import copy
import io
import pickle
import re

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import opwright as ow

LIMIT = 200_000


def gaussian(x, y):
    return (x @ y.T).tanh() @ y


@ow.op(memory_limit=LIMIT)
def limited(x, y):
    return gaussian(x, y)


class Layer(nn.Module):
    def __init__(self, limit=LIMIT):
        super().__init__()
        self.y = nn.Parameter(torch.randn(300, 8))
        self.bound = ow.op(self.plain, memory_limit=limit)

    def plain(self, x):
        return gaussian(x, self.y)

    @ow.op(memory_limit=LIMIT)
    def forward(self, x):
        return gaussian(x, self.y)


def limit_of(f, *args):
    return f._resolve(args, {}).trace.program.memory.limit


def points():
    return torch.randn(400, 8, requires_grad=True), torch.randn(300, 8, requires_grad=True)


def test_a_limit_bounds_the_peak_and_keeps_the_values():
    x, y = points()
    size, unit = re.search(r"peak memory: (\S+) (k?)B .* memory_limit of 200 kB", limited.explain(x, y)).groups()
    assert float(size) * (1000 if unit else 1) <= LIMIT < 400 * 300 * 4
    ow.check(limited, x, y)


@pytest.mark.parametrize("limit", [0, np.int64(5), 1 << 70])
def test_any_whole_number_of_bytes_is_a_limit(limit):
    f = ow.op(lambda x: x * 2, memory_limit=limit)
    assert limit_of(f, torch.ones(3)) == limit
    x = torch.ones(3, requires_grad=True)
    f(x).sum().backward()
    assert x.grad.tolist() == [2, 2, 2]


@pytest.mark.parametrize("limit", [1e6, "1 MB", True, torch.tensor(5), -1])
def test_anything_else_is_refused_at_once(limit):
    for make in (lambda: ow.op(memory_limit=limit), lambda: ow.op(gaussian, memory_limit=limit)):
        with pytest.raises(ValueError if limit == -1 else TypeError, match=r"memory_limit is a .*number of bytes"):
            make()


def test_a_limit_must_be_named():
    with pytest.raises(TypeError, match="takes a function"):
        ow.op(1000)


def test_a_new_limit_makes_a_copy_of_an_op():
    tight, x = ow.op(ow.rms_norm, memory_limit=LIMIT), torch.ones(3, 4)
    assert (limit_of(ow.rms_norm, x), limit_of(tight, x)) == (None, LIMIT)
    assert ow.op(tight) is ow.op(tight, memory_limit=LIMIT) is tight
    assert (limit_of(pickle.loads(pickle.dumps(tight)), x), limit_of(ow.rms_norm, x)) == (LIMIT, None)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_copies_keep_the_limit(clone):
    x, y = points()
    layer = clone(Layer(limit=123_456))
    assert limit_of(layer.bound, x) == 123_456
    assert limit_of(layer.forward.__func__, layer, x) == LIMIT
    assert limit_of(clone(limited), x, y) == limit_of(clone(ow.op(gaussian, memory_limit=LIMIT)), x, y) == LIMIT


def limits_in(graph):
    from opwright.ir import serialise

    runs = [node for node in graph.nodes if node.target is torch.ops.opwright.run.default]
    return [serialise.loads(node.args[0]).memory.limit for node in runs]


def test_an_exported_graph_keeps_the_limit():
    layer, x = Layer(), torch.randn(400, 8)
    torch.export.save(torch.export.export(layer, (x,)), file := io.BytesIO())
    loaded = torch.export.load(io.BytesIO(file.getvalue()))
    assert limits_in(loaded.graph) == [LIMIT]
    assert_close(loaded.module()(x), layer.plain(x), atol=1e-4, rtol=1e-4)


def test_a_compiled_graph_keeps_the_limit():
    from functorch.compile import make_boxed_func
    from torch._dynamo.backends.common import aot_autograd

    found, (x, y) = [], points()
    backend = aot_autograd(fw_compiler=lambda gm, _: found.extend(limits_in(gm.graph)) or make_boxed_func(gm))
    result = torch.compile(lambda x, y: limited(x, y) + 1, backend=backend, fullgraph=True)(x, y)
    result.sum().backward()
    assert len(found) == 2 and all(limit is not None and limit <= LIMIT for limit in found)
    assert_close(result, gaussian(x, y) + 1, atol=1e-4, rtol=1e-4)


def test_inside_another_op_the_outer_limit_is_the_one_that_holds():
    limited(*points())  # so that the outer body meets a warm op
    assert limit_of(ow.op(lambda x, y: limited(x, y) + 1), *points()) is None
    assert limit_of(ow.op(lambda x, y: limited(x, y) + 1, memory_limit=7), *points()) == 7


@pytest.mark.parametrize("rows", [1, 4])
def test_a_sum_down_columns_is_not_split_past_the_limit(rows):
    x, w = torch.randn(rows, 2048), torch.randn(2048, 1024)
    torch.testing.assert_close(ow.op(torch.mm, memory_limit=50_000)(x, w), x @ w, rtol=0, atol=1e-3)
