"""Calls, loops and updates in place."""

import random

import numpy as np
import pytest
import torch
from graph.programs import assert_all_close, evaluate, in_pytorch, normal, with_gradients

import opwright.graph as popxl
from opwright.graph import ops

X = np.float32([1, 2, 3])


def test_only_an_input_by_reference_is_updated_for_the_caller(device):
    def update(shared: popxl.TensorByRef, own: popxl.Tensor):
        shared += own
        own *= 10
        return own

    def function(a, b):
        before = a + 0
        return [before, *ops.call(popxl.gir().create_graph(update, a, b), a, b), a, b]

    assert_all_close(evaluate(function, X, 2 * X, device=device), [X, 20 * X, 3 * X, 2 * X])


def test_a_call_site_can_mark_an_input_as_modified():
    def function(a):
        graph = popxl.gir().create_graph(ops.relu_, a)
        ops.call(graph, a)
        unchanged = a + 0
        ops.call_with_info(graph, a).set_parent_input_modified(a)
        return unchanged, a

    assert_all_close(evaluate(function, X - 2), [[-1, 0, 1], [0, 0, 1]])


def test_a_tensor_passed_by_reference_and_by_value_keeps_its_value_for_the_second():
    def update(a: popxl.TensorByRef, b):
        a += b[::-1]
        ops.host_store(popxl.d2h_stream(*a.spec), a)  # which ends a kernel
        return a + b

    def function(x):
        return [*ops.call(popxl.gir().create_graph(update, x, x), x, x), x]

    assert_all_close(evaluate(function, X), [4 + X, [4, 4, 4]])


def test_an_update_may_read_its_own_tensor_in_another_order():
    def function(x):
        x += x.T
        return ops.var_updates.copy_var_update_(x, x @ x)

    x = normal(40, 40)
    assert_all_close(evaluate(function, x), [(x + x.T) @ (x + x.T)], 1e-4)


def test_aliases_share_updates_both_ways():
    def double(t: popxl.TensorByRef):
        t *= 2

    def function(x):
        row = ops.slice_(x.reshape_((2, 3)).T_, start=1, stop=2)
        row += 10
        x += 1
        ops.call(popxl.gir().create_graph(double, row), row)
        return x, row

    assert_all_close(evaluate(function, np.arange(6, dtype=np.float32)), [[1, 24, 3, 4, 30, 6], [[24, 30]]])


def test_outputs_that_repeat_an_input_or_each_other_are_separate_tensors():
    def function(x):
        graph = popxl.gir().create_graph(lambda t: (t, (y := t * 2), y, popxl.constant(5.0)), x)
        a, b, c, d = ops.call(graph, x)
        a += 1
        b += 1
        d += 1
        return x, a, b, c, d

    assert_all_close(evaluate(function, X), [X, X + 1, 2 * X + 1, 2 * X, 6])


def test_inputs_come_from_lists_keywords_graph_input_and_host_data():
    class Affine(popxl.Module):
        def build(self, terms, *, scale, offset):
            self.bias = popxl.graph_input((3,), popxl.float32, "bias")
            return (terms[0] - terms[1]) * scale + offset + self.bias

    def function(x):
        module = Affine()
        graph = popxl.gir().create_graph(module, [x, x.spec], offset=0.5, scale=popxl.TensorSpec((), popxl.float32))
        return ops.call(graph, [3 * x, x], 4, inputs_dict={module.bias: X})

    assert_all_close(evaluate(function, X), [9 * X + 0.5])


@pytest.mark.parametrize("count", [0, 1, 7])
def test_a_loop_carries_its_outputs(count, device):
    def function(a, b, step):
        graph = popxl.gir().create_graph(lambda a, b, step: (b, a + b * step), a, b, step)
        return [*ops.repeat(graph, count, a, b, step), a]

    a, b = X, 2 * X
    for _ in range(count):
        a, b = b, a + b * X
    assert_all_close(evaluate(function, X, 2 * X, X, device=device), [a, b, X])


def test_a_loop_carries_a_tensor_that_it_also_updates_by_reference():
    def step(a: popxl.TensorByRef, b):
        a *= b
        b += 1
        return ops.sin(a) * b

    def function(a, b):
        return [*ops.repeat(popxl.gir().create_graph(step, a, b), 2, a, b), a * b]

    def reference(a, b):
        a = ((a * b).sin() * (b + 1) * b).sin() * (b + 1)
        return a, a * b

    expected = in_pytorch(reference, X, X / 4)
    assert_all_close(evaluate(function, X, X / 4), expected[:2])
    assert_all_close(evaluate(with_gradients(function), X, X / 4), expected)


def test_a_tensor_is_printed_at_each_run(capsys):
    with popxl.ipu(1), popxl.in_sequence():
        evaluate(lambda x: ops.print_tensor(x.copy_to_ipu(1), "seen"), X)
    assert capsys.readouterr().out == "seen: [1. 2. 3.]\n"


def test_a_loop_takes_one_transfer_after_another():
    ir = popxl.Ir()
    ir.num_host_transfers = 6
    with ir.main_graph:
        source, sink = popxl.h2d_stream((), popxl.int32), popxl.d2h_stream((), popxl.int32)
        total = popxl.variable(0)

        def step(total: popxl.TensorByRef):
            total += ops.host_load(source)
            ops.host_store(sink, total)

        def three_steps(total: popxl.TensorByRef):
            ops.repeat(ir.create_graph(step, total), 3, total)

        ops.repeat(ir.create_graph(three_steps, total), 2, total)
    session = popxl.Session(ir)
    assert session.run({source: np.arange(6)})[sink].tolist() == [0, 1, 3, 6, 10, 15]
    assert session.run({source: np.ones(6, int)})[sink].tolist() == [16, 17, 18, 19, 20, 21]


@pytest.mark.parametrize("flag", [False, True])
def test_a_conditional_runs_one_branch(flag, device):
    def bump(t: popxl.TensorByRef):
        t += 1
        return t

    def function(condition, x):
        branches = popxl.gir().create_graph(bump, x), popxl.gir().create_graph(ops.negate, x)
        return [*ops.conditional(condition, *branches, [x], [x]), x]

    assert_all_close(evaluate(function, np.array(flag), X, device=device), [X + 1, X + 1] if flag else [-X, X])


@pytest.mark.parametrize("flag", [False, True])
def test_only_the_branch_that_runs_updates_an_alias(flag):
    def add_one(t: popxl.TensorByRef, condition: popxl.TensorByRef):
        t += 1
        condition &= False

    def double(t: popxl.TensorByRef):
        t *= 2

    def function(condition, x):
        first, second = ops.slice_(x, 0, 2), ops.slice_(x, 1, 3)
        branches = popxl.gir().create_graph(add_one, first, condition), popxl.gir().create_graph(double, second)
        ops.conditional(condition, *branches, [first, condition], [second])
        return x

    assert_all_close(evaluate(function, np.array(flag), X), [[2, 3, 3] if flag else [1, 4, 6]])


def test_separate_parts_of_a_tensor_can_be_passed_by_reference():
    def update(a: popxl.TensorByRef, b: popxl.TensorByRef):
        a **= 2
        b %= 2

    def function(x):
        parts = ops.slice_(x, 1, 2), ops.slice_(x, step=2)
        ops.call(popxl.gir().create_graph(update, *parts), *parts)
        return x

    assert_all_close(evaluate(function, X), [[1, 4, 1]])


def test_a_call_site_knows_an_alias_that_was_passed():
    def function(x):
        alias = x.reshape_((3, 1))
        graph = popxl.gir().create_graph(lambda a: a * a, alias)
        info, call = popxl.autodiff(graph), ops.call_with_info(graph, alias)
        x += 1
        site = ops.call_with_info(info.graph, np.ones((3, 1)), inputs_dict=info.inputs_dict(call))
        return info.fwd_parent_ins_to_grad_parent_outs(call, site)[alias]

    assert_all_close(evaluate(function, X), [2 * X[:, None]])


def random_body(rng, depth):
    """Steps on three registers. A call has a body of its own, and may take the first argument by reference."""
    steps = []
    for _ in range(rng.randint(2, 5)):
        kind = rng.choice(["new", "update", "flip", *["call", "by_ref", "repeat"] * (depth > 0)])
        inner = random_body(rng, depth - 1) if kind in ("call", "by_ref", "repeat") else None
        steps.append((kind, rng.sample(range(3), 3), rng.randrange(3), inner))
    return steps


def on_graph(steps, *registers):
    registers = list(registers)
    for kind, (i, j, k), count, inner in steps:
        a, b, c = registers[i], registers[j], registers[k if count else i]
        if kind == "new":
            registers[i] = ops.sin(b) * c
        elif kind in ("update", "flip"):
            a += ops.sin(b) if kind == "update" else a[::-1] * 0.5
        else:
            graph = popxl.gir().create_graph(lambda *inputs: on_graph(inner, *inputs)[:2], a, b, c)  # noqa: B023
            call = (
                ops.repeat_with_info(graph, count, a, b, c) if kind == "repeat" else ops.call_with_info(graph, a, b, c)
            )
            if kind == "by_ref":
                call.set_parent_input_modified(a)
            registers[j], registers[k] = call.outputs
    return registers


def on_tensors(steps, *registers):
    registers = list(registers)
    for kind, (i, j, k), count, inner in steps:
        a, b, c = registers[i], registers[j], registers[k if count else i]
        if kind == "new":
            registers[i] = b.clone().sin() * c.clone()
        elif kind in ("update", "flip"):
            a += b.clone().sin() if kind == "update" else a.flip(0) * 0.5
        else:
            results, own = [a if kind == "by_ref" else a.clone(), b.clone()], c.clone()
            for _ in range(count if kind == "repeat" else 1):
                results = [result.clone() for result in on_tensors(inner, *results, own.clone())[:2]]
            registers[j], registers[k] = results
    return registers


@pytest.mark.parametrize("seed", [*range(12), *(pytest.param(n, marks=pytest.mark.slow) for n in range(12, 80))])
def test_random_programs_with_calls_and_updates_and_their_gradients(seed):
    steps, arrays = random_body(random.Random(seed), 2), [torch.randn(5, dtype=torch.float64).numpy() for _ in range(3)]
    expected = in_pytorch(lambda *tensors: on_tensors(steps, *tensors), *arrays)
    assert_all_close(evaluate(lambda *tensors: on_graph(steps, *tensors), *arrays), expected[:3], 1e-9)
    assert_all_close(evaluate(with_gradients(lambda *t: on_graph(steps, *t), seed % 2), *arrays), expected, 1e-9)
