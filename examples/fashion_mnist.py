"""Train a small convolutional network on Fashion-MNIST, with a custom leaky ReLU."""

import argparse
import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from fashion_mnist_data import DataError, Split, load
from rich.console import Console
from rich.progress import track
from torch import nn

import opwright as ow

BATCH = 64


@ow.op
def leaky_relu(x, alpha):
    return torch.where(x >= 0, x, alpha * x)


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1 = nn.Conv2d(1, 32, 3)
        self.conv2 = nn.Conv2d(32, 64, 3)
        self.hidden = nn.Linear(1600, 256)
        self.classes = nn.Linear(256, 10)

    def forward(self, x):
        # The slope is an argument of the kernel, so a new one compiles nothing.
        x = leaky_relu(F.max_pool2d(self.conv1(x), 2), 0.01)
        x = leaky_relu(F.max_pool2d(self.conv2(x), 2), 0.01)
        x = leaky_relu(self.hidden(x.flatten(1)), 0.005)
        return self.classes(x)


def train_epoch(model, optimiser, data, title):
    """Returns the mean loss."""
    total, console = 0, Console(stderr=True)
    batches = torch.randperm(len(data.labels)).split(BATCH)
    for batch in track(batches, title, console=console, transient=True, disable=not console.is_terminal):
        loss = F.cross_entropy(model(data.images[batch]), data.labels[batch])
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        total += loss.detach() * len(batch)
    return float(total) / len(data.labels)


@torch.no_grad()
def accuracy(model, data):
    guesses = torch.cat([model(images).argmax(1) for images in data.images.split(4 * BATCH)])
    return (guesses == data.labels).float().mean().item()


def usable_device(name):
    if name.startswith("ocl"):
        import opwright.ocl  # noqa: F401  (adds the device to PyTorch)
    try:
        return torch.zeros(1, device=name).cpu().new_empty(0, device=name).device
    except ow.OpwrightError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    except (RuntimeError, AssertionError, ImportError):  # which one depends on the device and the build
        raise argparse.ArgumentTypeError(f"PyTorch cannot compute on {name!r} here. Use cpu.") from None


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=3, help="passes over the training set (default: 3)")
    parser.add_argument("--device", type=usable_device, default="cpu", help="cpu (the default), ocl or cuda")
    parser.add_argument(
        "--data",
        type=Path,
        metavar="DIR",
        help="the folder of the four idx files, gzipped or not; missing ones are downloaded into it "
        "(default: Debian's dataset-fashion-mnist if it is installed, or else your cache folder)",
    )
    options = parser.parse_args(argv)
    if options.epochs < 1:
        parser.error("--epochs must be at least 1")
    try:
        train, test = (Split(*(tensor.to(options.device) for tensor in split)) for split in load(options.data))
    except DataError as error:
        sys.exit(f"error: {error}")

    print(f"Training on {len(train.labels):,} images and testing on {len(test.labels):,}, on {options.device}")
    torch.manual_seed(0)
    model = Network().to(options.device)
    optimiser = torch.optim.Adam(model.parameters(), lr=1e-3)
    for epoch in range(1, options.epochs + 1):
        start, title = time.perf_counter(), f"epoch {epoch}/{options.epochs}"
        loss, score = train_epoch(model, optimiser, train, title), accuracy(model, test)
        print(f"{title}: loss {loss:.4f}, test accuracy {score:.2%}, {time.perf_counter() - start:.1f} s", flush=True)


if __name__ == "__main__":
    main()
