"""Remote buffers and variables, batch serialisation and repetition, on one replica."""

import numpy as np
import pytest
from graph.programs import assert_all_close, evaluate, normal

import opwright.graph as popxl
from opwright.graph import NamedTensors, ops


def test_entries_start_as_zero_and_keep_what_is_stored(device):
    def function(x, entry):
        buffer = popxl.remote_buffer(x.shape, x.dtype, 3)
        ops.remote_store(buffer, entry, x)
        x += 1
        ops.remote_store(buffer, 0, x)
        return ops.remote_load(buffer, 0), ops.remote_load(buffer, 1), ops.remote_load_(buffer, 2, x)

    results = evaluate(function, np.uint32([5, 2**31]), np.uint32(2), device=device)
    assert [result.tolist() for result in results] == [[6, 2**31 + 1], [0, 0], [5, 2**31]]


@pytest.mark.parametrize("entry", [-1, 2])
@pytest.mark.parametrize("access", [lambda b, e: ops.remote_load(b, e), lambda b, e: ops.remote_store(b, e, e)])
def test_an_entry_out_of_range_is_an_error(access, entry):
    def function(given):
        buffer = popxl.remote_buffer((), popxl.int32, 2)
        with pytest.raises(popxl.GraphError, match="out of range"):
            ops.remote_load(buffer, entry)
        access(buffer, given)
        return []

    with pytest.raises(IndexError, match=f"entry {entry} is out of range"):
        evaluate(function, np.int32(entry))


def doubling(entries=2, **options):
    """Each run doubles every entry's weights."""
    with (ir := popxl.Ir()).main_graph:
        arrays = (np.full(3, 1.0 + entry) for entry in range(entries))
        factories = popxl.NamedVariableFactories(w=popxl.VariableFactory(arrays))
        buffers = popxl.named_variable_buffers(factories)
        (load, names), store = popxl.load_remote_graph(buffers, entries), popxl.store_remote_graph(buffers)
        variables = [factories.init_remote(buffers, n, f"../{n}", **options).w for n in range(entries)]

        def double(n):
            weights = NamedTensors.pack(names, load.call(n))
            store.bind(NamedTensors(w=weights.w * 2, unrelated=n)).call(n)
            return n + 1

        ops.repeat(ir.create_graph(double, popxl.constant(0)), entries, 0)
    return ir, variables


def test_remote_variables_belong_to_each_session_and_take_no_device_memory(device):
    ir, (first, second) = doubling()
    session, other = popxl.Session(ir, device), popxl.Session(ir, device)
    session.run()
    session.write_variable_data(first, [7, 8, 9])
    session.run()
    assert [session.get_tensor_data(v).tolist() for v in (first, second)] == [[14, 16, 18], [8] * 3]
    assert other.get_tensor_data(second).tolist() == [2] * 3
    assert popxl.Session(doubling(50)[0], device).memory_info == session.memory_info


def test_mapped_variables_live_in_their_files(tmp_path):
    def run(**options):
        ir, variables = doubling(memmap_dir=tmp_path / "maps", **options)
        (session := popxl.Session(ir)).run()
        return session.get_tensor_data(variables[1])[0], np.fromfile(tmp_path / "maps" / "..%2F1.w.npy", np.float32)[0]

    assert [run(), run(), run(read_only_if_exists=True), run()] == [(4, 4), (8, 8), (16, 8), (16, 16)]
    assert [path.name for path in tmp_path.iterdir()] == ["maps"]
    (tmp_path / "maps" / "..%2F0.w.npy").write_bytes(b"short")
    with pytest.raises(popxl.GraphError, match=r"has 5 bytes, but float32\[3\] takes 12"):
        run()


def test_two_names_for_one_mapped_file_are_refused(tmp_path):
    with popxl.Ir().main_graph:
        factory = popxl.VariableFactory(lambda: np.ones(2))
        factory.create_tensor("w", memmap_dir=tmp_path)
        if not (twin := tmp_path / "W.npy").exists():  # as it does where case is ignored
            twin.hardlink_to(tmp_path / "w.npy")
        with pytest.raises(popxl.GraphError, match="would share the file"):
            factory.create_tensor("W", memmap_dir=tmp_path)


def test_misuse_of_a_buffer_is_named(tmp_path):
    with popxl.Ir().main_graph:
        buffer, factory = popxl.remote_buffer((2,), popxl.float32), popxl.VariableFactory(lambda: np.ones(2))
        weight = popxl.remote_variable(np.ones(2), buffer)
        factory.create_tensor(memmap_dir=tmp_path)
        mistakes = {
            "is in a remote buffer": lambda: weight + 1,
            "is a variable already": lambda: popxl.remote_variable(np.ones(2), buffer),
            "cannot hold": lambda: popxl.remote_variable(np.ones(3), buffer),
            "does not match": lambda: ops.remote_store(buffer, 0, popxl.constant([1, 2])),
            "one integer": lambda: ops.remote_load(buffer, popxl.constant(0.0)),
            "1 or more": lambda: popxl.remote_buffer((2,), popxl.float32, 0),
            "would share the file": lambda: factory.create_tensor(memmap_dir=tmp_path),
            "no remote buffer for": lambda: popxl.NamedVariableFactories(w=factory).init_remote({}),
        }
        for message, action in mistakes.items():
            with pytest.raises(popxl.GraphError, match=message):
                action()


class Residual(popxl.Module):
    def build(self, x):
        x += ops.tanh(x * self.add_variable_input("gain", lambda: [0.5, -1.5], x.dtype))
        return x


@pytest.mark.parametrize(("recompute", "x_rows"), [(False, (0, 1)), (True, (0, 1)), (True, (None, None))])
def test_serialised_layers_give_the_gradients_of_the_whole_batch(recompute, x_rows, device):
    steps, layers, (data, cotangents) = 3, 2, normal(2, 3, 2)
    with (ir := popxl.Ir()).main_graph:
        streams, sinks = popxl.InputStreams(x=((2,), "float32"), dy=((2,), "float32")), popxl.OutputStreams()
        factories, forward = Residual().create_graph(streams.x.spec)
        (x, _), (y,) = forward.graph.inputs, forward.graph.outputs
        means, backward = popxl.autodiff_with_accumulation(forward, forward.args, [x])
        backward = popxl.recompute_graph(backward) if recompute else backward
        xs, dxs = popxl.batch_serial_buffer(x, steps), popxl.batch_serial_buffer(x, steps, layers + 1)
        loads = {x: (xs, x_rows[0]), backward.graph.inputs[0]: popxl.RemoteHandle(dxs, lambda row: row + 1)}
        stores = {y: (xs, x_rows[1]), backward.graph.outputs[0]: (dxs, 0)}
        fwd, grad = popxl.batch_serialise_fwd_and_grad(
            forward, backward, forward.args, steps, loads, {}, stores, rows=2
        )
        variables, sinks["dx"] = factories.init(), popxl.d2h_stream(*x.spec)
        variables.update(means.init())
        for step in range(steps):
            ops.remote_store(xs, step, ops.host_load(streams.x))
            ops.remote_store(dxs, layers * steps + step, ops.host_load(streams.dy))
        for graph, row in (fwd, 0), (fwd, 1), (grad, 1), (grad, 0):
            graph.graph.bind(variables).call(row)
        for step in range(steps):
            ops.host_store(sinks.dx, ops.remote_load(dxs, step))
    ir.num_host_transfers = steps
    session = popxl.Session(ir, device)
    dx = session.run({streams.x: data, streams.dy: cotangents})[sinks.dx]

    gain, expected, of_gain = np.array([0.5, -1.5]), cotangents, 0
    for given in data + np.tanh(data * gain), data:
        slope = expected / np.cosh(given * gain) ** 2
        expected, of_gain = expected + slope * gain, of_gain + slope * given
    assert_all_close([dx, session.get_tensor_data(variables.accum.gain)], [expected, of_gain.mean(0) / layers])


def test_each_step_has_its_own_seed_and_backward_sees_the_same_one():
    with (ir := popxl.Ir()).main_graph:
        streams, (_, seed) = popxl.OutputStreams(y=((64,), "float32"), dx=((64,), "float32")), popxl.seed_variable(1)
        ones = popxl.constant(np.ones(64))
        forward = popxl.GraphWithNamedArgs(ir.create_graph(ops.dropout, ones, seed, 0.5))
        backward, buffer = popxl.recompute_graph(popxl.autodiff(forward)), popxl.batch_serial_buffer(ones, 2)
        ops.remote_store(buffer, 0, ones)
        ops.remote_store(buffer, 1, ones)
        loads = {backward.graph.inputs[0]: (buffer, None)}
        stores = {forward.graph.outputs[0]: streams.y, backward.graph.outputs[0]: streams.dx}
        fwd, grad = popxl.batch_serialise_fwd_and_grad(
            forward, backward, NamedTensors(), 2, loads, stores, {}, forward.graph.inputs[1], rows=2
        )
        fwd.graph.call(1, seed, ones)
        grad.graph.call(1)
    ir.num_host_transfers = 2
    y, dx = map(popxl.Session(ir).run().get, streams)
    assert (y == dx).all() and (y[0] != y[1]).any() and set(y.ravel()) == {0, 2}


def test_a_repeated_graph_sees_its_own_updates():
    with (ir := popxl.Ir()).main_graph:
        _, stream, x = popxl.host_load(0, popxl.int32, "x")
        total = popxl.variable(1)

        def add_twice(a, b: popxl.TensorByRef):
            b += a
            return b * 10

        popxl.repeat_graph(graph := ir.create_graph(add_twice, x, total), 2)
        sink = popxl.host_store(*ops.call(graph, x, total))
        popxl.repeat_graph(ir.main_graph, 3)
        with pytest.raises(popxl.GraphError, match="belongs to another graph"):
            x + 1
    ir.num_host_transfers = 3
    session = popxl.Session(ir)
    assert session.run({stream: [1, 2, 3]})[sink].tolist() == [30, 70, 130]
    assert session.get_tensor_data(total) == 13


def test_a_serialised_head_accumulates_the_gradient_of_a_tied_and_transposed_table(device):
    """The shape of BERT's last phase: a module holds a graph and its gradient, under the names of empty modules."""

    class Logits(popxl.Module):
        def build(self, x, table):
            return x @ table + self.add_variable_input("bias", lambda: np.zeros(table.shape[1]), x.dtype)

    class Head(popxl.Module):
        def build(self, x, table, total: popxl.TensorByRef):
            self.fwd, self.grad = popxl.Module(), popxl.Module()
            factories, forward = Logits().create_graph(x, table)
            means, backward = popxl.autodiff_with_accumulation(forward, [forward.args.bias, forward.graph.inputs[1]])
            call = forward.bind(self.fwd.add_variable_inputs("mlm", factories)).call_with_info(x, table)
            given = {**backward.grad_graph_info.inputs_dict(call), backward.args.accum.table: total}
            backward.bind(self.grad.add_variable_inputs("mlm", means)).call(*call.outputs, args=given)

    def function(xs, table):
        tables, rows = popxl.remote_buffer(table.shape, table.dtype), popxl.batch_serial_buffer(xs[0], 2)
        for buffer, entry, value in (tables, 0, table), (rows, 0, xs[0]), (rows, 1, xs[1]):
            ops.remote_store(buffer, entry, value)
        tied, total = ops.remote_load(tables, 0).T_, ops.init((3, 5), xs.dtype)
        factories, head = Head().create_graph(xs[0], tied, total)
        loop = popxl.batch_serialise(head, 2, {head.graph.inputs[0]: (rows, 0)}, {}, {}).graph
        loop.bind(factories.init_zero()).call(0, tied, total)
        return total.T_

    xs, table = normal(2, 4, 3), normal(5, 3)
    assert_all_close(evaluate(function, xs, table, device=device), [np.mean([table @ x.T @ x for x in xs], 0)])


def test_a_cache_of_keys_is_updated_in_its_buffer_as_llama_does(device):
    def layer(past, position, key):
        return ops.dynamic_update_(past, position, key, [1], [1], True)

    def function(key):
        spec = popxl.TensorSpec(shape=(2, 3), dtype=key.dtype, meta_shape=(2, 3))
        buffer, graph = (
            popxl.create_remote_buffer(spec=spec),
            popxl.gir().create_graph(layer, spec, popxl.constant([0]), key),
        )
        for position in 0, 2:
            ops.remote_store(
                buffer, 0, *ops.call(graph, ops.remote_load(buffer, offset=0), popxl.constant([position]), key)
            )
        return ops.remote_load(buffer, 0)

    assert evaluate(function, np.float32([[1], [2]]), device=device)[0].tolist() == [[1, 0, 1], [2, 0, 2]]
