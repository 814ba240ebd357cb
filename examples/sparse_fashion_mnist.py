"""Train a multi-layer perceptron on Fashion-MNIST, prune it in blocks, and fine-tune what is left."""

import argparse
import copy
import statistics
import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from fashion_mnist import accuracy
from fashion_mnist_data import CLASSES, SIDE, DataError, load
from rich.console import Console
from rich.table import Table
from torch import nn

from opwright.sparse import sparsify

BATCH, PIXELS = 256, SIDE * SIDE


def network(width):
    hidden = nn.Linear(PIXELS, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(width, CLASSES))


def train(model, data, epochs, title):
    """Returns the median time of a step: forward, backward and the update."""
    optimiser, times = torch.optim.Adam(model.parameters(), lr=2e-3, fused=True), []
    steps = epochs * -(-len(data.labels) // BATCH)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, steps)
    for epoch in range(1, epochs + 1):
        losses = []
        for batch in torch.randperm(len(data.labels)).split(BATCH):
            images, labels, start = data.images[batch], data.labels[batch], time.perf_counter()
            loss = F.cross_entropy(model(images), labels)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            times.append(time.perf_counter() - start)
            schedule.step()
            losses.append(loss.item())
        print(f"{title}, epoch {epoch}/{epochs}: loss {statistics.fmean(losses):.4f}", flush=True)
    return statistics.median(times)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=2, help="passes before pruning, and again after (default: 2)")
    parser.add_argument("--hidden-size", type=int, default=1024, help="width of both hidden layers (default: 1024)")
    parser.add_argument("--density", type=float, default=0.1, help="the fraction of blocks to keep (default: 0.1)")
    parser.add_argument("--block-size", type=int, default=16, help="rows and columns of a block (default: 16)")
    parser.add_argument("--data", type=Path, metavar="DIR", help="as for fashion_mnist.py")
    options = parser.parse_args(argv)
    if min(options.epochs, options.hidden_size, options.block_size) < 1:
        parser.error("--epochs and the sizes must be at least 1")
    if not 0 <= options.density <= 1:
        parser.error(f"--density must be in [0, 1], but it is {options.density}")
    if PIXELS % options.block_size or options.hidden_size % options.block_size:
        parser.error(f"--block-size {options.block_size} must divide {PIXELS} and {options.hidden_size}")
    try:
        training, test = load(options.data)
    except DataError as error:
        sys.exit(f"error: {error}")

    table = Table("model", "test accuracy", "parameters", "step time")

    def report(name, model, seconds=None):
        count = sum(parameter.numel() for parameter in model.parameters())
        table.add_row(name, f"{accuracy(model, test):.2%}", f"{count:,}", f"{seconds * 1e3:.2f} ms" if seconds else "")

    torch.manual_seed(0)
    dense = network(options.hidden_size)
    report("dense", dense, train(dense, training, options.epochs, "dense"))
    pruned = copy.deepcopy(dense)
    print("Pruned the layers", ", ".join(sparsify(pruned, options.block_size, options.density)))
    report("pruned", pruned)
    report("pruned and fine-tuned", pruned, train(pruned, training, options.epochs, "pruned"))
    Console().print(table)


if __name__ == "__main__":
    main()
