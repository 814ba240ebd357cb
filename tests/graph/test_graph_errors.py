"""A mistake is reported where it is made."""

import numpy as np
import pytest

import opwright.graph as popxl
from opwright.graph import ops


class Three(popxl.Module):
    def build(self, x, names="abc"):
        return sum(self.add_variable_input(name, lambda: np.ones(2)) for name in names) + x


class Unnamed(popxl.Module):
    def build(self, x):
        return Three()(x)


class WrongGradient(Three):
    def build_grad(self, gradient):
        return gradient[0]


def graph_of(function, *arguments):
    return popxl.gir().create_graph(function, *arguments)


def bump(a: popxl.TensorByRef, b: popxl.TensorByRef):
    a += 1
    b += 1


def choose(x):
    return ops.conditional(x[0] > 0, graph_of(ops.sin, x), graph_of(ops.cos, x), [x], [x])


def bump_first(a: popxl.TensorByRef, b: popxl.TensorByRef):
    a += b


def update_late(x):
    ops.call(graph := graph_of(ops.sin, x), x)
    with graph:
        ops.relu_(graph.inputs[0])


def step_in_declared_order(x):
    args, forward = Three().create_graph(x, "ba")
    backward, variables = forward.autodiff(), args.init()
    activations = backward.grad_graph_info.inputs_dict(forward.bind(variables).call_with_info(x))
    popxl.SGD().step(variables, backward.call(x, args=activations)[1:])


def of_another_ir():
    with popxl.Ir().main_graph:
        return popxl.constant([1.0, 2.0])


MISTAKES = {
    "belongs to another graph, main": lambda x: graph_of(lambda y: y + x, x),
    "belongs to another graph's Ir": lambda x: x + of_another_ir(),
    r"missing: a; extra: d; misshapen: b is float32\[1\] and should be float32\[2\], c is int32": lambda x: (
        Three().create_graph(x)[1].bind({"b": x[:1], "c": ops.cast(x, "int32"), "d": x})
    ),
    "bind takes named tensors": lambda x: (made := Three().create_graph(x))[1].bind(made[0]),
    r"missing the inputs \['a', 'b', 'c'\]": lambda x: Three().create_graph(x)[1].call(x),
    "'a' is used twice": lambda x: Three().create_graph(x, "aba"),
    "'a b' is not a valid name": lambda x: Three().create_graph(x, ["a b"]),
    "Three has no name in Unnamed": lambda x: Unnamed().create_graph(x),
    r"must be made by Three\(\).create_graph": lambda x: graph_of(Three(), x),
    "must be a function or an iterable": lambda x: popxl.VariableFactory(np.ones(2)),
    r"matmul of float32\[2\] and float32\[3, 3\]": lambda x: x @ np.ones((3, 3)),
    r"is float32\[2\], but got float32\[1\]": lambda x: ops.call(graph_of(ops.sin, x), x[:1]),
    "takes 1 inputs, but got 2": lambda x: ops.call(graph_of(ops.sin, x), x, x),
    "Unpack it": lambda x: x + ops.call(graph_of(ops.sin, x), x),
    "must match its first inputs": lambda x: ops.repeat(graph_of(ops.sum, x), 2, x),
    "repeat count must be an int": lambda x: ops.repeat(graph_of(ops.sin, x), -1, x),
    "cannot call": lambda x: graph_of(lambda y: ops.call(popxl.gcg(), y), x),
    "is passed twice": lambda x: ops.call(graph_of(bump, x, x), x, x),
    "or with an alias": lambda x: ops.call(graph_of(bump_first, x, x), x, ops.slice_(x, step=-1)),
    "is an alias, and was copied in": lambda x: ops.call_with_info(
        graph_of(ops.relu_, x), alias := x.flatten_()
    ).set_parent_input_modified(alias),
    "Update its inputs before the first call": update_late,
    r"gradients of \['b', 'a'\], but must be in the order \['a', 'b'\]": step_in_declared_order,
    r"\['a'\] belong to another graph's Ir": lambda x: Three().create_graph(x, "a")[1].bind({"a": of_another_ir()}),
    r"a has the shape \(2,\), but its gradient has \(\)": lambda x: popxl.Adam().step({"a": x}, {"a": x[0]}),
    "JSON, which cannot hold": lambda x: popxl.save_checkpoint("unused", popxl.Session(popxl.gir()), {"x": x}, [x]),
    "a checkpoint takes named tensors": lambda x: popxl.load_checkpoint("unused", popxl.Session(popxl.gir()), {"x": 1}),
    "replication is an int": lambda x: popxl.Ir("popdist"),
    "mul got a bool": lambda x: x * (x != 0),
    "both uint64 and signed": lambda x: ops.cast(x, popxl.uint64) > ops.cast(x, popxl.int8),
    "Use ops.cast to give": lambda x: ops.gelu(ops.cast(x, popxl.uint8)),
    "Use ops.dynamic_slice": lambda x: x[ops.argmax(x) :],
    "indices must be integers": lambda x: x[True],
    "need a start and a size each": lambda x: ops.dynamic_slice(x, [0, 1], [0], [1]),
    "is a constant": lambda x: ops.call(graph_of(bump, x, x), x, np.ones(2)),
    "constant cannot be updated": lambda x: ops.add_(popxl.constant([1.0, 2.0]), x),
    r"cannot be updated in place to float32\[2, 2\]": lambda x: ops.add_(x, np.ones((2, 2))),
    "variables belong to the main graph": lambda x: graph_of(lambda: popxl.variable(1)),
    "branches on values": lambda x: 1 if x[0] > 0 else 2,
    "has no values until a session runs": lambda x: np.asarray(x),
    "object of type dict": lambda x: graph_of(lambda y: {"y": y}, x),
    "compare values with ops.equal": lambda x: ops.where(x == 1, x, x),
    "'' is not a valid name": lambda x: Three().create_graph(x, [""]),
    "these would be int32": lambda x: popxl.Linear(3).create_graph(ops.cast(x, popxl.int32)),
    "eps must be a number from 0": lambda x: popxl.Adam(eps=-1),
    r"sink takes float32\[3\]": lambda x: ops.host_store(popxl.d2h_stream((3,), popxl.float32, "sink"), x),
    "is not a shape": lambda x: popxl.h2d_stream((None, 3), popxl.float32),
    "no dtype complex64": lambda x: ops.cast(x, np.complex64),
    "int32 cannot hold": lambda x: popxl.variable([2**40]),
    "grads_required takes inputs of": lambda x: popxl.autodiff(graph_of(ops.sin, x), grads_required=[x]),
    "conditional, which has no gradient": lambda x: popxl.autodiff(graph_of(choose, x)),
    r"must set var_grad for \['a'\]": lambda x: WrongGradient().create_graph(x, "a")[1].autodiff(),
    r"gave float32\[\] as the gradient of x": lambda x: WrongGradient().create_graph(x, "")[1].autodiff(),
    "is not a variable of this session": lambda x: popxl.Session(popxl.gir()).get_tensor_data(x + 1),
    "is for 2 replicas, but 1 processes": lambda x: popxl.Session(popxl.Ir(replication=2)),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_names_its_cause_and_the_users_line(message):
    with popxl.Ir().main_graph as main:
        x = popxl.variable([1.0, 2.0])
        with pytest.raises(popxl.GraphError, match=rf"^[^ ]*test_graph_errors.py:\d+: .*{message}"):
            MISTAKES[message](x)
        assert popxl.gcg() is main


def test_an_op_outside_any_graph():
    x = of_another_ir()
    with pytest.raises(ValueError, match="outside any graph") as caught:
        ops.relu(x)
    assert str(caught.value).startswith(f"{__file__}:{caught.tb.tb_lineno}: ")
