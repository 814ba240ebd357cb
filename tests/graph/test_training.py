"""Gradient graphs, their transforms, and the optimisers."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from graph.programs import assert_all_close, evaluate, in_pytorch, normal, session_of, weights_like, with_gradients

import opwright.graph as popxl
from opwright.graph import ops


class Layer(popxl.Module):
    def build(self, x):
        w = self.add_variable_input("w", partial(normal, x.shape[-1], x.shape[-1]))
        return ops.tanh(x @ w + self.add_variable_input("b", partial(normal, x.shape[-1])))


class Stack(popxl.Module):
    def build(self, x):
        args, graph = Layer().create_graph(x)
        for depth in range(2):
            (x,) = graph.bind(self.add_variable_inputs(depth, args)).call(x)
        return x


def stack(x, b0, w0, b1, w1):
    return torch.tanh(torch.tanh(x @ w0 + b0) @ w1 + b1)


def as_leaves(session, variables):
    return [
        torch.tensor(session.get_tensor_data(v), dtype=torch.float64, requires_grad=True) for v in variables.tensors
    ]


OPTIMISERS = {
    "adam": (popxl.Adam(0.01), partial(torch.optim.Adam, lr=0.01)),
    "adamw": (
        popxl.Adam(0.02, 0, 0.9, 1e-3, 0.1),
        partial(torch.optim.AdamW, lr=0.02, betas=(0.0, 0.9), eps=1e-3, weight_decay=0.1),
    ),
    "sgd": (popxl.SGD(0.1), partial(torch.optim.SGD, lr=0.1)),
    "momentum": (popxl.SGD(0.1, 0.8, 0.05), partial(torch.optim.SGD, lr=0.1, momentum=0.8, weight_decay=0.05)),
}


@pytest.mark.parametrize("name", OPTIMISERS)
def test_training_follows_pytorch(name, device):
    optimiser, reference = OPTIMISERS[name]
    x, labels, trees = normal(9, 6), np.arange(9) % 6, []

    def step(x, labels):
        args, forward = Stack().create_graph(x)
        backward = popxl.autodiff(forward, grads_required=forward.args.tensors)
        trees.append(variables := args.init())
        call = forward.bind(variables).call_with_info(x)
        loss, gradient = ops.cross_entropy_with_grad(*call.outputs, labels)
        optimiser.step(variables, backward.call(gradient, args=backward.grad_graph_info.inputs_dict(call)))
        return loss

    session, inputs, (sink,) = session_of(step, [x, labels], device)
    leaves = as_leaves(session, *trees)
    theirs = reference(leaves)
    for _ in range(5):
        theirs.zero_grad()
        (loss := F.cross_entropy(stack(torch.tensor(x).double(), *leaves), torch.tensor(labels))).backward()
        theirs.step()
        assert session.run(inputs)[sink] == pytest.approx(loss.item(), rel=1e-4)
    assert_all_close([t.detach() for t in as_leaves(session, *trees)], [t.detach() for t in leaves], 1e-4)


def test_a_learning_rate_can_be_fed():
    def step(rate):
        variables = popxl.NamedTensors(w=popxl.variable([1.0, 2.0]))
        popxl.SGD().step(variables, variables.map(lambda w: w * w), rate)
        return variables.w

    assert_all_close(evaluate(step, np.float32(0.25)), [[0.75, 1]])


@pytest.mark.parametrize("recompute", [False, True])
def test_accumulation_gives_the_mean_over_micro_batches(recompute):
    batches, trees = [normal(4, 6) for _ in range(3)], []

    def function(*batches):
        args, forward = Stack().create_graph(batches[0])
        states, backward = popxl.autodiff_with_accumulation(forward, forward.args.tensors, forward.graph.inputs[:1])
        backward = popxl.recompute_graph(backward) if recompute else backward
        trees.extend([args.init(), state := states.init()])
        ops.var_updates.accumulator_zero_(state.mean_accum_counter)
        for x in batches:
            call = forward.bind(trees[0]).call_with_info(x)
            activations = backward.grad_graph_info.inputs_dict(call)
            (last,) = backward.bind(state).call(weights_like(x.shape), args=activations)
        return [last, *state.accum.tensors, state.mean_accum_counter]

    session, inputs, sinks = session_of(function, batches)
    session.write_variable_data(trees[1].accum[0].b, np.full(6, np.nan))
    each = [in_pytorch(stack, x, *session.get_tensors_data(trees[0].tensors).values()) for x in batches]
    for _ in range(2):
        outputs = session.run(inputs)
        means = [np.mean([results[k] for results in each], 0) for k in range(2, 6)]
        assert_all_close([outputs[sink] for sink in sinks], [each[-1][1], *means, 3], 1e-4)


class Clipped(popxl.Module):
    """Its gradients are not the derived ones, so a test can tell which were used."""

    def build(self, x):
        self.aux["scaled"] = x * self.add_variable_input("gain", lambda: np.float32(3))
        self.aux["limit"] = 0.5
        return self.aux["scaled"] + 1

    def build_grad(self, gradient):
        self.var_grad["gain"] = ops.sum(self.aux["scaled"])
        return ops.clip(gradient, max=self.aux["limit"])


class Wrapper(popxl.Module):
    def __init__(self):
        super().__init__()
        self.inner = Clipped()

    def build(self, x):
        return self.inner(x * 2) * x


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize(
    ("module", "method", "expected"),
    [(Clipped, "auto", [[0.5, 0.5], -3]), (Clipped, "autodiff", [[3, 3], -1]), (Wrapper, "auto", [[8, -15], -6])],
)
def test_a_modules_own_gradient_is_used(module, method, expected, recompute):
    def function(x):
        args, forward = module().create_graph(x)
        call = forward.bind(args.init()).call_with_info(x)
        backward = forward.autodiff(method=method)
        backward = popxl.recompute_graph(backward) if recompute else backward
        return backward.call(np.ones(2), args=backward.grad_graph_info.inputs_dict(call))

    assert_all_close(evaluate(function, np.float32([1, -2])), expected)


def test_an_input_that_was_updated_is_saved_as_it_ended():
    class Exp(popxl.Module):
        def build(self, x):
            self.aux["result"] = ops.exp_(x)
            return x

        def build_grad(self, gradient):
            return gradient * self.aux.get("result")

    x = normal(3)
    assert_all_close(evaluate(with_gradients(lambda t: Exp()(t)), x), in_pytorch(torch.exp, x))


def test_the_lower_level_chooses_and_maps_gradients():
    def function(a, b):
        graph = popxl.gir().create_graph(lambda x, y, unused, z: (x + y, x * y * z), a, a, b, b)
        x, y, unused, _ = graph.inputs
        info = popxl.transforms.autodiff(graph, graph.outputs[1:], [unused, y, x])
        call = ops.call_with_info(graph, a, a, b, b)
        site = ops.call_with_info(info.graph, 1.0, inputs_dict=info.inputs_dict(call))
        by_parent = info.fwd_parent_ins_to_grad_parent_outs(call, site)
        return info.fwd_graph_ins_to_grad_parent_outs(site)[y], by_parent[a], by_parent[b]

    assert_all_close(evaluate(function, np.float32(3), np.float32(5)), [15, 30, 0])


def test_a_gradient_graph_given_for_a_called_graph_is_the_one_called():
    with (ir := popxl.Ir()).main_graph:
        inner = ir.create_graph(ops.sin, x := popxl.constant(1.0))
        given = popxl.autodiff(inner)
        outer = ir.create_graph(lambda x: ops.call(inner, *ops.call(inner, x)), x)
        info = popxl.autodiff(outer, called_graphs_grad_info={inner: given})
        sink = popxl.host_store(*ops.call(info.graph, 1.0, inputs_dict=info.inputs_dict(ops.call_with_info(outer, x))))
    assert info.graph.reachable() == [given.graph, info.graph]
    assert popxl.Session(ir).run()[sink] == pytest.approx(np.cos(np.sin(1)) * np.cos(1))


def test_a_gradient_can_be_differentiated():
    def gradient(x):
        return torch.autograd.grad(x.softmax(0).sin(), x, torch.tensor(weights_like(x.shape)), create_graph=True)

    x, first = normal(7), with_gradients(lambda x: ops.sin(ops.softmax(x)))
    assert_all_close(evaluate(with_gradients(lambda x: first(x)[1]), x), in_pytorch(gradient, x))


def test_recomputation_repeats_no_update_and_no_transfer():
    ir = popxl.Ir()
    ir.num_host_transfers = 2
    with ir.main_graph:
        source = popxl.h2d_stream((), popxl.float32)

        def forward(x, count: popxl.TensorByRef):
            count += 1
            return ops.sin(x * count * ops.host_load(source))

        x, count = popxl.constant(0.1), popxl.variable(1.0)
        graph = popxl.GraphWithNamedArgs(ir.create_graph(forward, x, count))
        backward = popxl.recompute_graph(popxl.autodiff(graph, grads_required=graph.graph.inputs[:1]))
        activations = backward.grad_graph_info.inputs_dict(graph.call_with_info(x, count))
        sink = popxl.host_store(*backward.call(1.0, args=activations))
    session = popxl.Session(ir)
    assert session.run({source: [3.0, 100.0]})[sink][0] == pytest.approx(6 * np.cos(0.6))
    assert session.get_tensor_data(count) == 2


def test_activations_keep_their_values_through_updates_in_place():
    def function(x):
        graph = popxl.gir().create_graph(lambda a: a * a, x)
        info, activations = popxl.autodiff(graph), []
        for _ in range(2):
            call = ops.call_with_info(graph, x)
            activations.append(info.inputs_dict(call))
            x += call.outputs[0]
        return [ops.call(info.graph, 1.0, inputs_dict=saved)[0] for saved in activations]

    assert_all_close(evaluate(function, np.float32(3)), [6, 24])


@pytest.mark.parametrize("number", [float, np.float32])
def test_an_optimiser_follows_its_settings_and_steps_a_tied_variable_once(number):
    def function(gradient):
        optimiser, a, b = popxl.SGD(number(1)), popxl.variable(0.0), popxl.variable(0.0)
        optimiser.step(popxl.NamedTensors(a=a), {a: gradient})
        optimiser.lr = number(0.1)
        optimiser.step(popxl.NamedTensors(first=b, second=b), [gradient, -3 * gradient])
        return a, b

    assert_all_close(evaluate(function, np.float32(1)), [-1, 0.2])


def test_a_second_step_goes_on_from_the_state_of_the_first():
    def function(gradient):
        optimiser, variables = popxl.SGD(1.0, momentum=0.5), {"a": popxl.variable(0.0)}
        optimiser.step(variables, [gradient])
        return variables["a"], optimiser.step(variables, {"a": gradient}).a.velocity

    assert_all_close(evaluate(function, np.float32(1)), [-2.5, 1.5])


def test_autocast_around_the_building_changes_nothing():
    with torch.autocast("cpu"):
        assert_all_close(evaluate(lambda x: x @ x, x := normal(4, 4)), [x @ x])
