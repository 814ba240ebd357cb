import gc
import io
import os
import subprocess
import sys
from collections import namedtuple
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import opwright as ow

SCALE = 2.0
Pair = namedtuple("Pair", "low high")


@ow.op
def normed(x, weight, eps=1e-6):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps) * weight


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.linspace(1, 2, 8))
        self.shift = 1.0

    @ow.op
    def gate(self, x):
        return torch.where(x > 0, x.sqrt(), x) * self.weight + self.shift

    def forward(self, x):
        return self.gate(normed(x + 1, self.weight)).cos()


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()


def result_and_gradients(function, x, module):
    result = function(x)
    return result, torch.autograd.grad(result.sum(), [x, *module.parameters()])


@pytest.mark.parametrize("backend", ["eager", "aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("dynamic", [None, True])
def test_ops_run_their_own_kernels_inside_a_full_graph(backend, dynamic):
    block = Block()
    compiled = torch.compile(block, backend=backend, fullgraph=True, dynamic=dynamic)
    for rows in (3, 5, 9):
        x = torch.randn(rows, 8, requires_grad=True)
        before = ow.cache_info().launches
        found = result_and_gradients(compiled, x, block)
        assert ow.cache_info().launches - before >= 4
        assert_close(found, result_and_gradients(block, x, block))
        assert found[1][0].isfinite().all()


def test_a_dynamic_size_does_not_recompile_the_graph():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    compiled = torch.compile(lambda x: normed(x, x[0]), backend=backend, fullgraph=True, dynamic=True)
    for shape in ((5, 8), (6, 9), (30, 17)):
        x = torch.randn(shape)
        assert_close(compiled(x), normed.reference(x, x[0]))
    assert len(graphs) == 1


def test_a_compiled_graph_follows_the_state_that_an_op_reads(monkeypatch):
    offset = torch.zeros(3)
    f = ow.op(lambda x: x * SCALE + offset)
    compiled, x = torch.compile(lambda x: f(x) + 1, backend="aot_eager", fullgraph=True), torch.ones(3)
    for scale in (2.0, 3.0, 4.0, 5):
        monkeypatch.setattr(sys.modules[__name__], "SCALE", scale)
        offset = offset + 10
        assert_close(compiled(x), scale + offset + 1)


def test_two_modules_share_a_compiled_function_but_not_their_state():
    first, second, x = Block(), Block(), torch.randn(3, 8)
    second.shift = 5.0
    with torch.no_grad():
        second.weight.mul_(3)
    compiled = torch.compile(lambda block, x: block(x), backend="aot_eager", fullgraph=True)
    for block in (first, second, first):
        assert_close(compiled(block, x), block(x))


def test_any_arguments_and_results_pass_through_a_graph():
    @ow.op
    def f(parts, *, scale=1.0, dims=(0,), bias=None, mode="sum"):
        total = getattr(parts[0] * parts[1] * scale, mode)(dims)
        return {"total": total if bias is None else total + bias, "range": Pair(total.min(), total.max()), "none": None}

    def caller(a, b, scale):
        return f([a, b], scale=scale, dims=(1,), mode="mean"), f((a, a), bias=b[0])

    compiled = torch.compile(caller, backend="aot_eager", fullgraph=True)
    a, b = torch.randn(4, 5), torch.randn(4, 5)
    for scale in (0.5, 1.5, 2.5):
        assert_close(compiled(a, b, scale), caller(a, b, scale))


def test_floats_and_sizes_may_change_without_end_in_a_graph():
    f = ow.op(lambda x, k: x * k)
    by_float = torch.compile(lambda x, k: f(x, k), backend="aot_eager", fullgraph=True)
    by_size = torch.compile(lambda x: f(x, x.shape[0] ** -0.5), backend="aot_eager", fullgraph=True, dynamic=True)
    for step in range(2, 14):
        x = torch.randn(step, 3)
        assert_close((by_float(x[0], step / 10), by_size(x)), (x[0] * step / 10, x * step**-0.5))
    assert_close(
        torch.compile(lambda x: f(x, x.shape[0]), backend="aot_eager", fullgraph=True, dynamic=True)(x), x * 13
    )


def test_state_that_the_compiled_code_changes_is_seen():
    block, x = Block(), torch.rand(3, 8)

    def step(x):
        before = block.gate(x)
        block.shift += 2
        return block.gate(x) - before

    assert_close(torch.compile(step, backend="aot_eager")(x), torch.full((3, 8), 2.0))


def test_a_float_that_a_body_reads_is_specialised_in_one_more_pass():
    from opwright.ops import under_compile

    f, before = ow.op(lambda x, scale=2.5: x * scale), len(vars(under_compile._SITES))
    assert torch.compile(lambda x: f(x), backend="aot_eager", fullgraph=True, dynamic=True)(torch.ones(2)).sum() == 5
    assert len(vars(under_compile._SITES)) - before <= 3


def test_a_backward_registered_after_compiling_is_seen():
    f, x = ow.op(lambda x: x * 2), torch.ones(1, requires_grad=True)
    compiled = torch.compile(lambda x: f(x), backend="aot_eager", fullgraph=True)
    compiled(x)
    f.register_backward(lambda g, x: g * 5)
    assert torch.autograd.grad(compiled(x), x)[0].item() == 5


def test_an_op_may_be_made_or_transformed_inside_compiled_code():
    x = torch.randn(5)
    assert_close(torch.compile(lambda x: ow.op(lambda y: y * 2)(x), backend="aot_eager")(x), x * 2)
    tangent = torch.compile(lambda x: torch.func.jvp(ow.cube, (x,), (x,))[1], backend="aot_eager", fullgraph=True)
    assert_close(tangent(x), 3 * x**3)


def test_an_op_can_be_compiled_directly():
    x = torch.randn(5)
    assert_close(torch.compile(ow.cube, backend="aot_eager", fullgraph=True)(x), x**3)


def test_random_ops_draw_afresh_in_a_graph():
    f = ow.op(lambda x: x * torch.rand_like(x))
    compiled, x = torch.compile(lambda x: f(x), backend="aot_eager", fullgraph=True), torch.ones(50, requires_grad=True)
    first, second = compiled(x), compiled(x)
    assert not torch.equal(first, second)
    assert_close(torch.autograd.grad(first.sum(), x)[0], first)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_module_runs_and_trains_at_other_sizes(strict):
    block = Block()
    shapes = [{0: torch.export.Dim("rows", min=2)}]
    exported = torch.export.export(block, (torch.randn(3, 8),), dynamic_shapes=shapes, strict=strict)
    assert sum("opwright.run" in str(node.target) for node in exported.graph.nodes) == 2
    saved = io.BytesIO()
    torch.export.save(exported, saved)
    saved.seek(0)
    module, x = torch.export.load(saved).module(), torch.randn(7, 8, requires_grad=True)
    assert_close(result_and_gradients(module, x, module), result_and_gradients(block, x, block))


def test_a_program_saved_in_format_1_still_runs():
    """The fixture is `F.leaky_relu(x, slope).softmax(-1)[index]`, with a registered backward that triples."""
    text = (Path(__file__).parent / "fixtures" / "program-1.txt").read_text().strip()
    x, index = torch.randn(4, 6, requires_grad=True), torch.tensor([2, 0, 2])
    (found,) = torch.ops.opwright.run(text, [4, 6, 3], [0.1], [x, index])
    expected = torch.nn.functional.leaky_relu(x, 0.1).softmax(-1)[index]
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(y.sin().sum() * k, x) for y, k in ((found, 1), (expected, 3))))


@pytest.mark.parametrize("text", ["", "opwright-9:AAAA", "opwright-1:AAAA", "opwright-1:!"])
def test_a_damaged_program_is_refused(text):
    with pytest.raises(ow.OpwrightError, match="this graph holds an op"):
        torch.ops.opwright.run(text, [], [], [torch.ones(1)])


_WITH_FACTOR = """
import sys, torch, opwright as ow
@ow.op
def scale(x):
    return x * 1
factor = int(sys.argv[1])
scale.register_backward(lambda g, x: g * factor)
x = torch.ones(1, requires_grad=True)
torch.compile(lambda x: scale(x), fullgraph=True)(x).backward()
print(x.grad.item())
"""


@pytest.mark.thorough
def test_the_compile_cache_does_not_keep_an_old_backward(tmp_path):
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    for factor in (3, 5):
        command = [sys.executable, "-c", _WITH_FACTOR, str(factor)]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.stdout.strip() == f"{factor}.0", done.stderr


def test_what_a_compiled_graph_knows_of_an_op_goes_when_the_op_does():
    from opwright.ops import under_compile

    def run():
        weight = torch.ones(2)
        f = ow.op(lambda x: x * weight)
        assert torch.compile(lambda x: f(x), backend="aot_eager", fullgraph=True)(torch.ones(2)).sum() == 2

    before = set(vars(under_compile._SITES))
    run()
    torch.compiler.reset()
    gc.collect()
    assert set(vars(under_compile._SITES)) <= before
