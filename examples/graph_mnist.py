"""Train an MLP on Fashion-MNIST with the graph API. It saves after each epoch, and can resume from there.

For data parallelism, launch it with `torchrun --nproc-per-node 2`. The ranks then share each batch.
"""

import argparse
import os
import sys
from pathlib import Path

import numpy as np
from fashion_mnist_data import CLASSES, SIDE, DataError, load

import opwright.graph as addons
import opwright.graph as popxl
from opwright.graph import ops

BATCH = 120  # which 1 to 6 ranks share evenly
RANK = int(os.environ.get("RANK", 0))


class Network(addons.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.last = addons.Linear(256), addons.Linear(256), addons.Linear(CLASSES)

    def build(self, images: popxl.Tensor) -> popxl.Tensor:
        x = images.reshape((-1, SIDE * SIDE))
        return self.last(ops.relu(self.second(ops.relu(self.first(x)))))


class Trainer:
    def __init__(self, device):
        ir = popxl.Ir()
        self.ranks = ir.replication_factor
        if BATCH % self.ranks:
            sys.exit(f"error: {self.ranks} ranks cannot share a batch of {BATCH} evenly.")
        with ir.main_graph:
            self.images = popxl.h2d_stream((BATCH // self.ranks, 1, SIDE, SIDE), popxl.float32, "images")
            self.labels = popxl.h2d_stream((BATCH // self.ranks,), popxl.int32, "labels")
            images, labels = ops.host_load(self.images), ops.host_load(self.labels)

            factories, forward = Network().create_graph(images)
            backward = addons.autodiff(forward, grads_required=forward.args.tensors)
            self.weights = factories.init()

            call = forward.bind(self.weights).call_with_info(images)
            loss, gradient = ops.cross_entropy_with_grad(call.outputs[0], labels)
            gradients = backward.call(gradient, args=backward.grad_graph_info.inputs_dict(call))
            loss, *gradients = (ops.collectives.replicated_all_reduce(t, "mean") for t in (loss, *gradients))
            self.state = {"weights": self.weights, "adam": addons.Adam(lr=1e-3).step(self.weights, gradients)}
            self.loss = addons.host_store(loss)
        self.session = popxl.Session(ir, device)

    def train_epoch(self, data, epoch):
        """The order depends on the epoch alone, so a resumed run sees the same batches."""
        order = np.random.default_rng(epoch).permutation(len(data.labels))
        shares = order[: len(order) // BATCH * BATCH].reshape(-1, self.ranks, BATCH // self.ranks)[:, RANK]
        images, labels = data.images.numpy(), data.labels.numpy()
        runs = (self.session.run({self.images: images[share], self.labels: labels[share]}) for share in shares)
        return np.mean([outputs[self.loss] for outputs in runs])


class Tester:
    def __init__(self, data, device):
        ir = popxl.Ir(replication=1)
        with ir.main_graph:
            factories, forward = Network().create_graph(images := popxl.constant(data.images))
            self.weights = factories.init()
            (logits,) = forward.bind(self.weights).call(images)
            hits = ops.equal(ops.argmax(logits, 1), popxl.constant(data.labels))
            self.score = addons.host_store(ops.mean(ops.cast(hits, popxl.float32)))
        self.session = popxl.Session(ir, device)

    def accuracy(self, trainer):
        pairs = self.weights.to_mapping(trainer.weights).items()
        self.session.write_variables_data({own: trainer.session.get_tensor_data(trained) for own, trained in pairs})
        return self.session.run()[self.score]


def train(options):
    training, test = load(options.data)
    if len(training.labels) < BATCH:
        raise DataError(f"the training set has {len(training.labels)} images, and a batch needs {BATCH}.")
    np.random.seed(0)
    trainer = Trainer(options.device)
    tester = Tester(test, options.device) if RANK == 0 else None
    done = addons.load_checkpoint(options.checkpoint, trainer.session, trainer.state)["epoch"] if options.resume else 0
    if done >= options.epochs and tester:
        print(f"{options.checkpoint} is already at epoch {done}. Raise --epochs to train further.")
    for epoch in range(done + 1, options.epochs + 1):
        loss = trainer.train_epoch(training, epoch)
        if tester:
            print(f"epoch {epoch}: loss {loss:.6f}, test accuracy {tester.accuracy(trainer):.2%}", flush=True)
            if options.checkpoint:
                addons.save_checkpoint(options.checkpoint, trainer.session, trainer.state, {"epoch": epoch})


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=4, help="the epoch to stop after (default: 4)")
    parser.add_argument("--device", default="cpu", help="cpu or ocl (default: cpu)")
    parser.add_argument("--checkpoint", type=Path, metavar="FILE", help="where to save after each epoch")
    parser.add_argument("--resume", action="store_true", help="go on from the checkpoint")
    parser.add_argument("--data", type=Path, metavar="DIR", help="the folder of the idx files, as in fashion_mnist.py")
    options = parser.parse_args(argv)
    if options.epochs < 1:
        parser.error("--epochs must be at least 1")
    if options.resume and not options.checkpoint:
        parser.error("--resume needs --checkpoint")
    try:
        train(options)
    except (DataError, popxl.GraphError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
