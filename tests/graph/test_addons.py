"""The addons' layers, ops and helpers, against PyTorch and NumPy."""

import importlib
import logging
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from graph.programs import assert_all_close, evaluate, in_pytorch, normal, with_gradients
from opwright.graph.ops.rotary_pos_embed import trig_table_constants
from opwright.graph.testing_utils import TensorInput, run_module

import opwright.graph as popxl
from opwright.graph import array_munging, ops

ROWS = np.int32([2, 0, 2, 3])


def rotated(x):
    angles = torch.outer(torch.arange(3.0), torch.tensor([1, 0.01])).double()[:, None]
    pairs = torch.view_as_complex(x[..., :4].unflatten(-1, (2, 2)).contiguous()) * torch.exp(1j * angles)
    return torch.cat([torch.view_as_real(pairs).flatten(-2), x[..., 4:]], -1)


def scattered(x, start, reduce, include_self):
    return start.scatter_reduce(
        0, torch.tensor(ROWS).long()[:, None].expand(4, 2), x, reduce, include_self=include_self
    )


CASES = {
    "rotary": (lambda x: ops.rotary_pos_embed(x, *trig_table_constants(3, 4), 4), rotated, [(2, 3, 2, 6)]),
    "conv_transpose": (
        lambda x, w: [
            ops.conv_transpose(x, w, (2, 1), (1, 0, 1, 0), (1, 2), 2, output_padding=(1, 0)),
            ops.conv_transpose(x, w, 2, groups=2, pad_type="same_upper"),
        ],
        lambda x, w: [
            F.conv_transpose2d(x, w, None, (2, 1), (1, 0), (1, 0), 2, (1, 2)),
            F.conv_transpose2d(x, w, None, 2, groups=2)[..., :6, :],
        ],
        [(1, 2, 3, 2), (2, 1, 3, 2)],
    ),
    "interpolate": (
        lambda x: [
            ops.interpolate(x, (1, 1, 2, 1.5), "nearest", "floor", "asymmetric"),
            ops.interpolate(x, (1, 1, 1, 2.5), "linear", coordinate_transformation_mode="align_corners"),
            ops.interpolate(x, (1, 1, 1.5, 1), "cubic"),
        ],
        lambda x: [
            F.interpolate(x, scale_factor=(2, 1.5)),
            F.interpolate(x, scale_factor=(1, 2.5), mode="bilinear", align_corners=True),
            F.interpolate(x, scale_factor=(1.5, 1), mode="bicubic"),
        ],
        [(1, 2, 3, 4)],
    ),
    "topk": (lambda x: ops.topk(x, 2, 0, True, True), lambda x: x.topk(2, 0), [(5, 3)]),
    "scatter_reduce": (
        lambda x, y: [ops.scatter_reduce(x, ROWS, "max", axis_size=4), ops.scatter_reduce(x, ROWS, "sum", y)],
        lambda x, y: [scattered(x, 0 * y, "amax", False), scattered(x, y, "sum", True)],
        [(4, 2), (4, 2)],
    ),
    "concat_": (lambda x, y: ops.concat_((x, y.T_), -1), lambda x, y: torch.cat((x, y.T), -1), [(2, 1), (3, 2)]),
    "square_add": (lambda x: ops.grad_reduce_square_add(x, 4), lambda x: (x / 4).square().sum(), [(5,)]),
    "column of labels": (
        lambda x: popxl.cross_entropy_with_grad(x, popxl.constant(ROWS[:, None]))[0],
        lambda x: F.cross_entropy(x, torch.tensor(ROWS).long()),
        [(4, 4)],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(name, device):
    ours, theirs, shapes = CASES[name]
    arrays = [normal(*shape) for shape in shapes]

    def expected(*tensors):
        results = theirs(*tensors)
        return results[0] if name == "topk" else results

    wanted = in_pytorch(expected, *arrays)
    if name == "topk":
        wanted.insert(1, theirs(torch.tensor(arrays[0])).indices.numpy())
    assert_all_close(evaluate(with_gradients(ours), *arrays, device=device), wanted)


def test_a_label_in_no_shard_is_an_error():
    with pytest.raises(IndexError):
        evaluate(ops.cross_entropy_sharded_loss, normal(3, 2), np.int32([0, 2, 1]))


def test_topk_orders_ties_infinities_nan_and_unsigned_integers():
    def function(x, words):
        return ops.topk(x, 6)[1], ops.topk(x, 6, 0, False)[1], ops.topk(words, 2)[0]

    results = evaluate(function, np.float32([1, -np.inf, np.nan, 1, np.inf, -np.inf]), np.uint32([0, 2**32 - 1, 0]))
    assert [result.tolist() for result in results] == [[2, 4, 0, 3, 1, 5], [1, 5, 0, 3, 4, 2], [2**32 - 1, 0]]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (popxl.GroupNorm(2), torch.nn.GroupNorm(2, 4)),
        (popxl.Linear(4), torch.nn.Linear(4, 4)),
        (popxl.Conv2d(2, 2), torch.nn.Conv2d(4, 2, 2)),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_a_layer_takes_pytorchs_weights(ours, theirs):
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    x = normal(1, 4, 2, 4)
    results = run_module(ours, TensorInput(x), weights=lambda variables: ours.torch_mapping(variables, theirs))
    assert_all_close(results, [theirs(torch.tensor(x)).detach()])


def test_a_vocabulary_is_padded_only_if_it_has_a_grouping():
    with (ir := popxl.Ir(4)).main_graph:
        layers = [popxl.Embedding(popxl.float32, 70, 3, 0, g) for g in (None, ir.replica_grouping(stride=2))]
        weights = [layer.create_graph(popxl.constant([0]))[0].init().weight for layer in layers]
    assert [weight.shape_on_host for weight in weights] == [(70, 3), (2, 48, 3)]
    assert layers[1].offsets.tolist() == [0, 48] and popxl.Embedding.get_vocab_shard_size(32, 2) == 16


def test_an_unpadded_vocabulary_takes_arrays_that_were_padded_for_the_addons(tmp_path):
    with (ir := popxl.Ir()).main_graph:
        variables = popxl.Embedding(popxl.float32, 5, 3).create_graph(popxl.constant([0]))[0].init()
    session, padded = popxl.TaskSession([], [], variables, ir=ir), normal(16, 3)
    session.write_variables_data(popxl.WeightsDict({variables.weight: padded}))
    assert (session.get_tensor_data(variables.weight) == padded[:5]).all()
    (tmp_path / "model").mkdir()
    np.savez(tmp_path / "model" / "weight.npz", weight=-padded)
    session.load_checkpoint(tmp_path)
    assert (session.get_tensor_data(variables.weight) == -padded[:5]).all()
    with pytest.raises(popxl.GraphError, match="has the shape"):
        session.write_variable_data(variables.weight, padded[:15])


def test_an_axis_of_groups_is_never_taken_for_a_padded_vocabulary():
    with (ir := popxl.Ir(2)).main_graph:
        popxl.Embedding(popxl.float32, 2, 3).create_graph(popxl.constant([0]))
        grouped = popxl.variable(normal(2, 3), replica_grouping=ir.replica_grouping(group_size=1))
    with pytest.raises(popxl.GraphError, match="takes float32"):
        popxl.WeightsDict({grouped: normal(16, 3)})


@pytest.mark.parametrize(
    "take", [lambda g: popxl.Embedding(popxl.float32, 4, 4, 0, g), lambda g: popxl.seed_variable(1, g)]
)
def test_a_number_is_not_a_grouping(take):
    with popxl.Ir(2).main_graph, pytest.raises(popxl.GraphError, match="expected a grouping"):
        take(2)


def test_the_first_releases_layers_and_checkpoints_still_work():
    fixtures = Path(__file__).parent / "fixtures"
    layers = pickle.loads((fixtures / "modules-1.pickle").read_bytes())
    with (ir := popxl.Ir()).main_graph:
        factories, graph = layers.words.create_graph(words := popxl.constant([9]))
        (x,) = graph.bind(variables := factories.init()).call(words)
        shapes = [layer.create_graph(x.reshape((1, 1, 1, 4)))[0].weight.shape for layer in (layers.linear, layers.conv)]
        sink = popxl.host_store(x)
        again = pickle.loads(pickle.dumps(layers.words))  # after it has built a graph
        again.vocab_size = 7
        assert [*shapes, again.create_graph(words)[0].weight.shape] == [(4, 3), (2, 1, 1, 1), (7, 4)]
    popxl.load_checkpoint(fixtures / "embedding-1.safetensors", session := popxl.Session(ir), variables)
    assert session.run()[sink].tolist() == [[36, 37, 38, 39]]


def test_an_alias_of_several_tensors_shares_updates_both_ways():
    def add(total: popxl.TensorByRef, other: popxl.TensorByRef):
        total += other

    def function(a, b, c):
        joined = ops.concat_([a, ops.slice_(b, 0, 1)])
        a *= 10
        graph = popxl.gir().create_graph(add, joined, c)
        ops.call(graph, joined, c)
        with pytest.raises(popxl.GraphError, match="passed twice, or with an alias"):
            ops.call(graph, joined, b)
        ops.call(graph, joined, ops.concat_([ops.slice_(t, 1, 2) for t in (b, c)]))
        return a, b, joined

    results = evaluate(function, np.uint32([1]), np.uint32([2, 3]), np.uint32([100, 200]))
    assert [result.tolist() for result in results] == [[113], [402, 3], [113, 402]]


def test_the_adam_step_unscales_and_clips_as_pytorch_would():
    start, grads = normal(3), normal(3, 3) * [[0.1], [9], [1]]
    with (ir := popxl.Ir()).main_graph:
        weight, (_, stream, grad) = popxl.variable(start), popxl.host_load(start, popxl.float32, "grad")
        norm = ops.sqrt(ops.grad_reduce_square_add(grad, 8))
        options = {"loss_scaling": 8, "global_norm": norm, "global_norm_max": 1.0, "first_order_dtype": popxl.float32}
        factories, step = popxl.AdamOptimizerStep().create_graph(weight, grad, lr=0.1, **options)
        step.bind(factories.init()).call(weight, grad, norm)
    session, expected = popxl.Session(ir), torch.tensor(start, dtype=torch.float64, requires_grad=True)
    optimiser = torch.optim.AdamW([expected], 0.1, eps=1e-5)
    for row in grads:
        session.run({stream: 8 * row})
        expected.grad = torch.tensor(row / max(1, np.linalg.norm(row)))
        optimiser.step()
    assert_all_close([session.get_tensor_data(weight)], [expected.detach()])


def test_a_cache_knows_a_module_by_its_hash():
    class Scale(popxl.Module):
        def __init__(self, factor, cache):
            super().__init__(cache)
            self.factor, self.label = factor, str(id(self))

        def __hash__(self):
            return hash(self.factor)

        def build(self, x):
            return x * self.factor

    with popxl.Ir().main_graph:
        x, cache = popxl.constant(1), popxl.GraphCache()
        for create in (lambda module: cache.create_graph(module, x)), (lambda module: module.create_graph(x)[1].graph):
            first, same, other = (create(Scale(factor, cache)) for factor in (2, 2, 3))
            assert first is same and first is not other


def test_modules_and_trees_can_be_filled_after_they_are_named():
    class Chain(popxl.Module):
        def build(self, x):
            self.weights = popxl.Module.from_variable_factories([popxl.VariableFactory(iter([2.0, 3.0]))] * 2)
            return x * self.weights[0] + self.weights[1]

    def function(x):
        (factories, graph), tree = Chain().create_graph(x), popxl.NamedTensors()
        tree.insert("inner", inner := popxl.NamedTensors())
        inner.update(factories.init())
        assert tree.copy().pop("inner.weights.1") is tree.inner.weights[1]
        return graph.bind(tree.inner).call(x)

    assert evaluate(function, np.float32(10)) == [23]


def test_arrays_are_cut_and_dealt_to_replicas():
    m, x = array_munging, np.arange(8).reshape(2, 4)
    assert m.shard(x, 2, -1).tolist() == [[[0, 1], [4, 5]], [[2, 3], [6, 7]]]
    assert m.shard2D(x, 2, 2, 1, 0)[:, 0].tolist() == [[0, 1], [4, 5], [2, 3], [6, 7]]
    joined = m.unshard(m.shard(x, 2, 1), -1), m.unshard2D(m.shard2D(x, 2, 2, 1, 0), 2, 2, 1, 0)
    assert_all_close([*joined, m.unshard_arrays(np.split(m.shard(x, 2, 1), 2), 1)], [x] * 3)
    repeated = [m.repeat_shard(np.arange(2), 3, 2, 0, how).ravel().tolist() for how in ("contiguous", "strided")]
    assert repeated == [[0, 1, 0, 1, 0, 1], [0, 0, 0, 1, 1, 1]]
    assert m.tensor_parallel_input(x[0], 2, 4, lambda a, i: a + 10 * i).tolist() == [[0, 10, 1, 11], [2, 12, 3, 13]]
    assert m.pad_axis(x, 5, -1, 9)[1].tolist() == [4, 5, 6, 7, 9]
    assert (m.repeat(x, 3, 1).shape, m.squeeze_safe(x[None, :, None], [0, 1]).shape) == ((2, 3, 4), (2, 1, 4))


def test_to_numpy_narrows_and_copies_unless_told_not_to():
    tensor = torch.ones(2, 3, requires_grad=True)
    assert np.shares_memory(popxl.to_numpy(tensor, copy=False), tensor.detach().numpy())
    assert not np.shares_memory(popxl.to_numpy(tensor), tensor.detach().numpy())
    arrays = popxl.to_numpy(tensor.T.double()), popxl.to_numpy(tensor, popxl.float16), popxl.to_numpy(1, downcast=False)
    assert [(a.dtype.name, a.flags.c_contiguous) for a in arrays] == [
        (k, True) for k in ("float32", "float16", "int64")
    ]


def test_hints_change_nothing_and_a_timer_logs(caplog):
    def function(x):
        options = popxl.gir()._pb_ir.getSessionOptions()
        options.numIOTiles, options.engineOptions["target.anything"] = 64, "true"
        with popxl.timer("building"), popxl.io_tiles(), popxl.transforms.merge_exchange():
            y = ops.io_tile_copy(x) * 2
        popxl.set_available_memory_proportion_by_ipu(popxl.gir(), [0.2])
        popxl.apply_pre_alias_patterns(popxl.gir(), level="default")
        return y

    with caplog.at_level(logging.INFO):
        assert evaluate(function, np.float32(2)) == [4]
    assert "building duration" in caplog.text


IMPORTS = """
utils: to_numpy timer WeightsDict OrderedDict
tensor: HostTensor Variable Tensor
named_tensors: NamedTensors NamedTensorData
named_replica_grouping: NamedReplicaGrouping get_ild_replica_grouping fill_none_group is_cross_instance
random_seed: create_seeds
ops.call: CallSiteInfo
ops.group_quantize_decompress: group_quantize_decompress group_quantize_compress_numpy
variable_factory: NamedVariableFactories VariableFactory add_variable_input
graph: GraphWithNamedArgs BoundGraph Graph
module: Module
context: get_current_context
patterns: apply_pre_alias_patterns
task_session: TaskSession
optimizers.adam: AdamOptimizerStep
layers.linear: Linear
layers.layer_norm_distributed: LayerNormDistributed
transforms.use_fc_pass: disable_fc_pass
remote: named_variable_buffers load_remote_graph store_remote_graph NamedRemoteBuffers
rts: all_gather_replica_sharded_graph replica_sharded_spec reduce_replica_sharded_graph
transforms.autodiff: autodiff autodiff_with_accumulation ExpectedConnectionType
transforms.recomputation: recompute_graph
transforms.repeat_graph: repeat_graph
transforms.batch_serialisation: batch_serialise_fwd_and_grad batch_serial_buffer batch_serialise RemoteHandle
ops.streams: host_load host_store
ops.collectives.collectives: CollectiveOps
ops.grad_reduce_square_add: grad_reduce_square_add
ops.cross_entropy_sharded_loss: cross_entropy_sharded_loss
ops.replicated_all_reduce_TP: replicated_all_reduce replicated_all_reduce_identical_inputs
ops.replicated_strided_collectives: replicated_all_reduce_strided replicated_all_gather_strided
"""


def test_the_applications_imports_work_and_hide_no_function():
    for path, names in (line.split(": ") for line in IMPORTS.strip().splitlines()):
        module = importlib.import_module(f"opwright.graph.{path}")
        assert [name for name in names.split() if not hasattr(module, name)] == [], path
    assert all(map(callable, (popxl.transforms.autodiff, popxl.remote_buffer, popxl.seed_variable, ops.call)))
    assert popxl.utils.to_numpy is popxl.to_numpy and popxl.utils.OrderedDict(a=1, b=2).idx(-1) == 2
