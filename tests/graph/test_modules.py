"""Modules, their trees of names, and the ready layers."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from graph.programs import assert_all_close, evaluate, normal, session_of

import opwright.graph as popxl
from opwright.graph import NamedTensors, ops

X = np.float32([1, 2])


class Gain(popxl.Module):
    def build(self, x):
        return x * self.add_variable_input("gain", partial(np.full, x.shape, 2.0), x.dtype)


@pytest.fixture
def x():
    with popxl.Ir().main_graph:
        yield popxl.constant(X)


def test_one_graph_is_bound_to_separate_variables(device):
    sets = []

    def function(x):
        args, graph = Gain().create_graph(x)
        sets.extend([args.init(), args.init()])
        first, second = map(graph.bind, sets)
        return second.call(*first.call(*first.call(x)))

    session, inputs, (sink,) = session_of(function, [X], device)
    assert session.run(inputs)[sink].tolist() == [8, 16]
    session.write_variable_data(sets[0].gain, [3, 1])
    assert session.run(inputs)[sink].tolist() == [18, 4]
    assert sets[0].gain.name != sets[1].gain.name


def test_names_follow_attributes_lists_and_reused_graphs(x):
    class Pair(popxl.Module):
        def __init__(self):
            self.left, self.more = Gain(), [Gain(), {"last": Gain()}]

        def build(self, x):
            return self.more[1]["last"](self.more[0].build(self.left(x)))

    class Outer(popxl.Module):
        def __init__(self):
            super().__init__()
            self.block, self.listed = Pair(), popxl.Module.from_list([Gain()])

        def build(self, x):
            args, graph = self.block.left.create_graph(x)
            (x,) = graph.bind(self.add_variable_inputs(7, args)).call(self.block(x))
            (x,) = self.call_module(Gain())(x)
            for child in self.listed:
                x = child(x)
            return x

    module = Outer()
    for _ in range(2):  # a module keeps nothing from one graph to the next
        args, graph = module.create_graph(x)
        names = [
            "7.gain",
            "Gain.gain",
            "block.left.gain",
            "block.more.0.gain",
            "block.more.1.last.gain",
            "listed.0.gain",
        ]
        assert sorted(args.to_dict()) == sorted(graph.args.to_dict()) == names
    variables = args.init("model")
    assert variables.block.more[-1].last.gain.name == "model.block.more.1.last.gain"
    sink = popxl.host_store(*graph.bind(variables).call(x))
    assert popxl.Session(popxl.gir()).run()[sink].tolist() == [64, 128]


def test_each_init_takes_the_next_initial_value_and_casts_it(x):
    class Counted(popxl.Module):
        def build(self, x):
            numbers = iter(range(9))
            self.add_variable_input("called", lambda: np.full(2, next(numbers)), popxl.float16)
            self.add_variable_input("listed", [torch.zeros(3, dtype=torch.float64), torch.ones(3)])

    args, _ = Counted().create_graph(x)
    tensors = [*args.init().tensors, *args.init().tensors]
    values = popxl.Session(popxl.gir()).get_tensors_data(tensors).values()
    assert [(v.dtype.name, v[0]) for v in values] == [("float16", 0), ("float32", 0), ("float16", 1), ("float32", 1)]
    with pytest.raises(popxl.GraphError, match="listed gave no array"):
        args.init()


def test_a_cache_gives_the_same_graph_for_the_same_kinds_of_argument(x):
    module, cache = Gain(cache=True), popxl.GraphCache()
    graphs = [module.create_graph(argument)[1].graph for argument in (x, x.spec, x[:1])]
    assert graphs[0] is graphs[1] is not graphs[2]
    assert (
        cache.create_graph(ops.add, x, 1)
        is cache.create_graph(ops.add, x, 1)
        is not cache.create_graph(ops.add, x, 1.0)
    )


def test_a_tree_goes_to_a_dictionary_and_back(x):
    flat = {"b.keys": x, "b.0": x + 1, "a": x + 2}
    tree = NamedTensors.from_dict(flat)
    assert tree.to_dict() == flat == NamedTensors.pack(*tree.unpack()).to_dict()
    assert tree.b["keys"] is x and tree.b[0] is tree["b.0"] and tree.tensors[0] is tree.a and "b" in tree
    tree.copy().b.insert("more", x)
    with pytest.raises(AttributeError, match=r"no name 'more'.*\['keys', '0'\]"):
        tree.b.more  # noqa: B018


LAYERS = {
    "linear": (popxl.Linear(7), (2, 3, 5), lambda x, weight, bias: x @ weight + bias),
    "linear without bias": (popxl.Linear(7, bias=False), (3, 5), lambda x, weight: x @ weight),
    "conv": (
        popxl.Conv2d(6, (3, 2), strides=2, paddings=1, groups=2),
        (2, 4, 5, 6),
        lambda x, weight, bias: F.conv2d(x, weight, bias.flatten(), 2, 1, groups=2),
    ),
    "norm": (popxl.LayerNorm(), (3, 5), lambda x, weight, bias: F.layer_norm(x, (5,), weight, bias)),
    "embedding": (popxl.Embedding(popxl.float32, 9, 4), None, lambda x, weight: F.embedding(x, weight)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_the_ready_layers(name):
    layer, shape, reference = LAYERS[name]
    x, values = normal(*shape) if shape else np.int32([[8, 0], [3, 3]]), {}

    def function(x):
        args, graph = layer.create_graph(x)
        values.update((key, normal(*factory.shape)) for key, factory in args.to_dict().items())
        return graph.bind({key: popxl.variable(value) for key, value in values.items()}).call(x)

    actual = evaluate(function, x)
    assert_all_close(actual, [reference(torch.tensor(x), **{key: torch.tensor(v) for key, v in values.items()})])


def test_an_update_that_misses_its_variable_is_warned_of(x):
    class Counter(popxl.Module):
        def build(self, x):
            ops.add_(self.add_variable_input("count", lambda: np.zeros(2)), x)

    with pytest.warns(UserWarning, match=r"only copies of \['count'\]"):
        Counter().create_graph(x)


def test_a_tensor_that_is_assigned_to_a_name_is_the_one_bound():
    def function(x, weight, bias):
        args, graph = popxl.Linear(2).create_graph(x)
        variables = args.init()
        variables.weight, variables["bias"] = weight, bias
        return graph.bind(variables).call(x)

    x, weight, bias = normal(3, 2), normal(2, 2), normal(2)
    assert_all_close(evaluate(function, x, weight, bias), [x @ weight + bias])
