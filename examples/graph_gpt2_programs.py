"""Three programs for GPT-2: its logits, training with everything on the device, and training a layer at a time."""

import numpy as np
from graph_gpt2_model import Block, Embeddings, Head, split_parameters

import opwright.graph as addons
import opwright.graph as popxl
from opwright.graph import NamedTensors, ops, rts

ADAM = {"eps": 1e-6, "weight_decay": 0.0}


class Program:
    """The graphs and streams that all three share. `shape` is that of one replica's batch of words."""

    def __init__(self, config, shape, tensor_parallel, micro_batches=1, has_labels=True):
        self.config, ir = config, popxl.gir()
        self.shares = ir.replica_grouping(stride=tensor_parallel)
        offsets = addons.Embedding.get_offsets(config.vocabulary, tensor_parallel).squeeze()
        self.first_word = popxl.variable(offsets, popxl.int32, "first_word", replica_grouping=self.shares)
        names = ("words", "labels") if has_labels else ("words",)
        self.inputs = addons.InputStreams(**dict.fromkeys(names, (shape, popxl.int32)))
        self.words, *self.labels = map(ops.host_load, self.inputs)

        self.factories = addons.NamedVariableFactories()
        self.factories.embeddings, self.embed = Embeddings(config, self.shares).create_graph(
            self.words, self.first_word
        )
        (x,), table = self.embed.graph.outputs, self.embed.args.wte.weight
        self.factories.head, self.head = Head(config, self.shares).create_graph(x, table, self.first_word, *self.labels)
        micro_batch = popxl.TensorSpec((shape[0] // micro_batches, *x.shape[1:]), x.dtype)
        self.block_factories, self.block = Block(config, self.shares).create_graph(micro_batch)

    def resident_weights(self):
        weights = self.factories.init(empty=True)
        for n in range(self.config.layers):
            weights[f"blocks.{n}"] = self.block_factories.init(f"blocks.{n}", empty=True)
        return weights

    def call_embeddings(self, weights):
        return self.embed.bind(weights.embeddings).call_with_info(self.words, self.first_word)

    def call_head(self, weights, x):
        return self.head.bind(weights.head).call_with_info(
            x, weights.embeddings.wte.weight, self.first_word, *self.labels
        )

    def head_gradients(self, call):
        """Those of the last block's output, of the tied table, and of the head's own weights."""
        backward = addons.autodiff(self.head, grads_required=[*self.head.graph.inputs[:2], *self.head.args.tensors])
        dx, table, *own = backward.call(1.0, args=backward.grad_graph_info.inputs_dict(call))
        return dx, table, NamedTensors.pack(sorted(self.head.args.keys_flat()), own)

    def embedding_gradients(self, call, dx, from_head):
        backward = addons.autodiff(self.embed, grads_required=self.embed.args.tensors)
        wpe, wte = backward.call(dx, args=backward.grad_graph_info.inputs_dict(call))
        return NamedTensors.from_dict({"wpe.weight": wpe, "wte.weight": wte + from_head})

    def mean(self, t):
        """Over the data-parallel replicas."""
        return t if self.shares.group_size == 1 else ops.collectives.replicated_all_reduce(t, "mean", self.shares)

    def session(self, result, state, parameters, device):
        session = addons.TaskSession(
            self.inputs, [addons.host_store(result)], state, ir=popxl.gir(), device_desc=device
        )
        arrays = split_parameters(parameters, self.config, self.shares.num_groups)
        session.write_variables_data({state.weights[name]: array for name, array in arrays.items()})
        return session


def logits_of(config, parameters, words, device):
    with popxl.Ir(replication=1).main_graph:
        program = Program(config, words.shape, 1, has_labels=False)
        weights = program.resident_weights()
        (x,) = program.call_embeddings(weights).outputs
        for n in range(config.layers):
            (x,) = program.block.bind(weights.blocks[n]).call(x)
        session = program.session(
            *program.call_head(weights, x).outputs, NamedTensors(weights=weights), parameters, device
        )
    return session.run({session.inputs.words: words})[session.outputs[0]].reshape(*words.shape, -1)[
        ..., : config.vocabulary
    ]


def resident(config, parameters, shape, lr, device="cpu", tensor_parallel=1):
    """Every weight, activation, gradient and moment is on the device."""
    with popxl.Ir().main_graph:
        program = Program(config, shape, tensor_parallel)
        weights, block, grads = program.resident_weights(), program.block, NamedTensors()
        calls = [program.call_embeddings(weights)]
        for n in range(config.layers):
            calls.append(block.bind(weights.blocks[n]).call_with_info(*calls[-1].outputs))
        last = program.call_head(weights, *calls[-1].outputs)

        dx, from_head, grads.head = program.head_gradients(last)
        backward = addons.autodiff(block, grads_required=[block.graph.inputs[0], *block.args.tensors])
        for n in reversed(range(config.layers)):
            dx, *own = backward.call(dx, args=backward.grad_graph_info.inputs_dict(calls[n + 1]))
            grads[f"blocks.{n}"] = NamedTensors.pack(sorted(block.args.keys_flat()), own)
        grads.embeddings = program.embedding_gradients(calls[0], dx, from_head)
        state = NamedTensors(weights=weights, adam=addons.Adam(lr, **ADAM).step(weights, grads.map(program.mean)))
        return program.session(program.mean(*last.outputs), state, parameters, device)


class Offloaded:
    """Weights and Adam's state in remote buffers, with an entry for each layer. Replicas keep a shard each."""

    def __init__(self, factories, entries, lr, data_parallel):
        self.groups, self.data_parallel = factories.replica_groupings, data_parallel
        self.factories, self.steps = addons.NamedVariableFactories(weights=factories), {}
        adam = addons.AdamOptimizerStep(cache=True)
        for name, factory in factories.to_dict().items():
            part = rts.replica_sharded_spec(factory, self.groups[name])
            self.factories[f"adam.{name}"], self.steps[name] = adam.create_graph(
                part, part, self.groups[name], lr=lr, first_order_dtype=popxl.float32, **ADAM
            )
        self.buffers = addons.named_variable_buffers(self.factories, entries)

    def variables(self, entry, prefix, folder):
        return self.factories.init_remote(self.buffers, entry, prefix, empty=True, memmap_dir=folder)

    def load(self, entry):
        """This replica's shards of the weights, and the whole weights."""
        parts = addons.load_remote(self.buffers.weights, entry)
        named = parts.to_dict().items()
        whole = {name: rts.gather_replica_sharded_tensor(t, replica_group=self.groups[name]) for name, t in named}
        return parts, NamedTensors.from_dict(whole)

    def update(self, entry, parts, grads):
        for name, step in self.steps.items():
            grad = grads[name]
            if self.groups[name].group_size > 1:
                grad = rts.reduce_replica_sharded_tensor(grad, "mean", self.data_parallel, self.groups[name])
            moments = addons.load_remote(self.buffers.adam[name], entry)
            step.bind(moments).call(parts[name], grad)
            addons.store_remote(self.buffers.adam[name], moments, entry)
            ops.remote_store(self.buffers.weights[name], entry, parts[name])


def layer_at_a_time(config, parameters, shape, lr, device="cpu", tensor_parallel=1, micro_batches=1, folder=None):
    """The device holds the embeddings and one block. Activations wait in remote buffers, as the other blocks do."""
    with (ir := popxl.Ir()).main_graph:
        program = Program(config, shape, tensor_parallel, micro_batches)
        block, layers, steps = program.block, config.layers, range(micro_batches)
        outer = Offloaded(program.factories, 1, lr, program.shares)
        inner = Offloaded(program.block_factories, layers, lr, program.shares)

        x_in, x_out = block.graph.inputs[0], block.graph.outputs[0]
        means, backward = addons.autodiff_with_accumulation(block, block.args, [x_in])
        xs, dxs = (addons.batch_serial_buffer(x_in, micro_batches, layers + 1) for _ in range(2))
        loads = {x_in: (xs, 0), backward.graph.inputs[0]: (dxs, 1)}  # a block reads its own row, or the next
        stores = {x_out: (xs, 1), backward.graph.outputs[0]: (dxs, 0)}
        forwards, backwards = addons.batch_serialise_fwd_and_grad(
            block, backward, block.args, micro_batches, loads, {}, stores, rows=layers
        )

        def forward_phase(n):
            forwards.graph.bind(inner.load(n)[1]).call(n)
            return n + 1

        def backward_phase(n):
            (parts, whole), grads = inner.load(n), means.init_zero()
            whole.update(grads)
            backwards.graph.bind(whole).call(n)
            inner.update(n, parts, grads.accum)
            return n - 1

        def put(buffer, row, batch):
            for step, part in enumerate(ops.split(batch, micro_batches)):
                ops.remote_store(buffer, row * micro_batches + step, part)

        def take(buffer, row):
            return ops.concat([ops.remote_load(buffer, row * micro_batches + step) for step in steps])

        layer, (parts, weights) = popxl.TensorSpec((), popxl.int32), outer.load(0)
        first = program.call_embeddings(weights)
        put(xs, 0, *first.outputs)
        ops.repeat(ir.create_graph(forward_phase, layer), layers, 0)
        last, grads = program.call_head(weights, take(xs, layers)), NamedTensors()
        dx, from_head, grads.head = program.head_gradients(last)
        put(dxs, layers, dx * micro_batches)  # because the blocks take the mean over the micro-batches
        ops.repeat(ir.create_graph(backward_phase, layer), layers, layers - 1)
        grads.embeddings = program.embedding_gradients(first, take(dxs, 0) / micro_batches, from_head)
        outer.update(0, parts, grads)

        state = outer.variables(0, "outer", folder)
        for n in range(layers):
            own = inner.variables(n, f"blocks.{n}", folder)
            state[f"weights.blocks.{n}"], state[f"adam.blocks.{n}"] = own.weights, own.adam
        session = program.session(program.mean(*last.outputs), state, parameters, device)
    for moment in state.adam.tensors if folder else ():  # the files may be an earlier run's
        session.write_variable_data(moment, np.zeros(moment.shape_on_host, np.float32))
    return session
