"""What a session compiles, allocates, accepts and shows."""

import numpy as np
import pytest
import torch
from graph.programs import assert_all_close, normal, session_of

import opwright as ow
import opwright.graph as popxl
from opwright.graph import ops
from opwright.graph.running import routines


class Block(popxl.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = popxl.Linear(48), popxl.Linear(12)

    def build(self, x):
        return x + self.down(ops.tanh(self.up(x)))


def stack(depth, recompute=False, trains=True):
    def function(x):
        args, forward = Block().create_graph(x)
        backward = popxl.autodiff(forward, grads_required=[forward.graph.inputs[0], *forward.args.tensors])
        backward = popxl.recompute_graph(backward) if recompute else backward
        calls = []
        for variables in [args.init() for _ in range(depth)]:
            calls.append((variables, forward.bind(variables).call_with_info(x)))
            x = calls[-1][1].outputs[0] * 0.5
        for variables, call in reversed(calls) if trains else ():
            x, *gradients = backward.call(x, args=backward.grad_graph_info.inputs_dict(call))
            popxl.SGD().step(variables, gradients)
        return x

    np.random.seed(0)
    return session_of(function, [np.random.randn(256, 12).astype(np.float32)])


def kernels_made():
    return ow.cache_info().compiles + ow.cache_info().disk_hits


def test_a_deep_stack_compiles_no_more_than_a_shallow_one():
    start = kernels_made()
    stack(2)
    shallow = kernels_made()
    session, inputs, _ = stack(48)
    session.run(inputs)
    assert start < shallow == kernels_made()


def test_a_graph_is_planned_once_however_often_it_is_called(monkeypatch):
    planned, compose = [], routines.compose
    monkeypatch.setattr(routines, "compose", lambda nodes, live: planned.append(nodes) or compose(nodes, live))
    stack(5)
    assert sum(any(node.name == "tanh" for node in nodes) for nodes in planned) == 1


def test_recomputation_halves_the_activations_and_changes_no_result():
    (kept, inputs, (sink,)), (recomputed, same_inputs, (same_sink,)) = stack(24), stack(24, recompute=True)
    assert recomputed.memory_info.activations <= kept.memory_info.activations / 2
    assert kept.memory_info.activations >= 24 * 256 * 48 * 4
    np.testing.assert_array_equal(kept.run(inputs)[sink], recomputed.run(same_inputs)[same_sink])


def test_memory_for_inference_does_not_grow_with_depth():
    def in_line(depth):
        def function(x, w):
            for _ in range(depth):
                x = ops.tanh(x @ w)
            return x

        return session_of(function, [normal(64, 32), normal(32, 32)])

    for build in in_line, lambda depth: stack(depth, trains=False):
        assert build(4)[0].memory_info.activations == build(12)[0].memory_info.activations


def test_a_warm_run_launches_kernels_and_allocates_no_tensor():
    session, inputs, _ = stack(2)
    before = ow.cache_info().launches
    with torch.profiler.profile(profile_memory=True) as profile:
        session.run(inputs)
    assert ow.cache_info().launches > before
    assert [event.name for event in profile.events() if event.cpu_memory_usage > 0] == []
    assert {e.name for e in profile.events()} <= {
        "aten::copy_",
        "aten::lift_fresh",
        "aten::to",
        "aten::detach",
        "detach",
        "aten::resolve_conj",
        "aten::resolve_neg",
    }


def test_neighbouring_ops_are_one_kernel_and_unused_ones_are_none(device):
    def function(x):
        ops.call(popxl.gir().create_graph(ops.exp, x), x @ x)
        return ops.sum(ops.relu(x * 2 + 1), 1)

    session, inputs, (sink,) = session_of(function, [x := normal(8, 8)], device)
    before = ow.cache_info().launches
    assert_all_close([session.run(inputs)[sink]], [np.maximum(2 * x + 1, 0).sum(1)])
    assert ow.cache_info().launches == before + 1


@pytest.fixture
def counter():
    with (ir := popxl.Ir()).main_graph:
        total, other = popxl.variable([0, 0], name="total"), popxl.variable(0.0)
        total += 1
        source = popxl.h2d_stream((2,), popxl.int32, "source")
        total += ops.host_load(source)
        return ir, total, other, source, popxl.host_store(total)


def test_variables_stay_and_results_are_copies(counter, device):
    ir, total, _, source, sink = counter
    session = popxl.Session(ir, device)
    first, held = session.run({source: [1, 2]})[sink], session.get_tensor_data(total)
    session.run({source: torch.tensor([10, 20])})
    assert first.tolist() == held.tolist() == [2, 3] and session.get_tensor_data(total).tolist() == [13, 24]
    assert popxl.Session(ir, device).get_tensor_data(total).tolist() == [0, 0]


def test_inputs_may_be_reversed_broadcast_or_byte_swapped(counter):
    ir, _, _, source, sink = counter
    with torch.inference_mode():
        session = popxl.Session(ir, "ipu_model")
    outputs = session.create_host_outputs()
    for data in np.int32([1, 2])[::-1], np.broadcast_to(np.int32(10), 2), np.array([100, 200], ">i4"):
        session.run_with_outputs({source: data}, outputs)
    assert outputs[sink].tolist() == [115, 214]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (None, "input for the stream source is missing"),
        ([1, 2, 3], r"stream source takes the shape \(2,\), but got \(3,\)"),
        ([0.5, 1], "stream source takes int32, but got float64"),
        ([2**40, 1], "stream source has values that int32 cannot hold"),
        (["a", "b"], "stream source must be an array of real numbers"),
    ],
)
def test_a_bad_input_is_named_and_changes_nothing(counter, data, message):
    ir, total, _, source, _ = counter
    session = popxl.Session(ir)
    with pytest.raises(popxl.GraphError, match=message):
        session.run({} if data is None else {source: data})
    assert session.get_tensor_data(total).tolist() == [0, 0]


def test_a_bad_write_changes_nothing(counter):
    ir, total, other, _, _ = counter
    session = popxl.Session(ir)
    with pytest.raises(popxl.GraphError, match=r"total has the shape \(2,\)"):
        session.write_variables_data({other: 1.0, total: [1]})
    assert session.get_tensor_data(other) == 0


def test_devices_are_named_or_refused(counter):
    with pytest.raises(popxl.GraphError, match="'tpu' is not a device"):
        popxl.Session(counter[0], "tpu")
    with pytest.warns(UserWarning, match="runs on the CPU"):
        assert popxl.Session(counter[0], "ipu_hw").device.type == "cpu"


def test_printing_and_drawing_show_each_graph_once():
    with (ir := popxl.Ir()).main_graph:
        x = popxl.variable([1.0, 2.0], name='say "x"\\')
        graph = ir.create_graph(lambda t: ops.tanh(t), x)
        with popxl.name_scope("block"):
            ops.repeat(graph, 3, *ops.call(graph, x))
    assert str(ir).splitlines() == [
        "graph main():",
        '    variable say "x"\\: float32[2]',
        '    block/tanh: float32[2] = call <lambda>(say "x"\\)',
        "    block/tanh_1: float32[2] = repeat 3 x <lambda>(block/tanh)",
        "",
        "graph <lambda>(t: float32[2]):",
        "    tanh: float32[2] = tanh(t)",
        "    return tanh",
    ]
    drawing = ir.to_dot()
    assert drawing.count("subgraph") == 2 and drawing.count('label="tanh"') == 1 and drawing.count("->") == 4
    assert r'label="say \"x\"\\: float32[2]"' in drawing
