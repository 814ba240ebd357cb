"""Train through a rounding step, whose true gradient is zero, with the straight-through estimator.

A small network with weights on a coarse grid learns a curve. With plain rounding its weights never move.
"""

import argparse
import sys
from pathlib import Path

import torch
from torch import nn

import opwright as ow

GRID, WIDTH = 0.125, 32


@ow.op
def rounded(w):
    return torch.round(w / GRID) * GRID


@ow.op
def straight_through(w):
    return ow.autograd_proxy(rounded(w), w)  # the value of the first, the gradient of the second


def train(quantise, x, y, steps):
    """Returns the loss at each step, and the final prediction."""
    torch.manual_seed(0)
    shapes = (1, WIDTH), (WIDTH,), (WIDTH, 1)
    parameters = [nn.Parameter(torch.randn(shape) * scale) for shape, scale in zip(shapes, (1, 2, 0.1), strict=True)]
    optimiser = torch.optim.Adam(parameters, lr=0.03)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)

    def predict():
        first, bias, second = map(quantise, parameters)
        return torch.tanh(x @ first + bias) @ second

    losses = []
    for _ in range(steps):
        loss = (predict() - y).square().mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
        losses.append(loss.item())
    return losses, predict().detach()


def plot(figure, x, y, results):
    curves, fits = figure.subplots(1, 2)
    fits.plot(x, y, "k:", label="target")
    for name, (losses, prediction) in results.items():
        curves.semilogy(losses, label=name)
        fits.plot(x, prediction, label=name)
    curves.set(xlabel="step", ylabel="mean squared error", title="Training")
    fits.set(xlabel="x", ylabel="y", title=f"The fit, with weights in steps of {GRID}")
    curves.legend()
    fits.legend()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600, help="training steps (default: %(default)s)")
    parser.add_argument(
        "--output", type=Path, default="straight_through_estimator.png", help="the plot's file (default: %(default)s)"
    )
    options = parser.parse_args(argv)
    if options.steps < 1:
        parser.error("--steps must be at least 1")

    x = torch.linspace(-3, 3, 256)[:, None]
    y = torch.sin(2 * x)
    results = {}
    for name, quantise in ("plain rounding", rounded), ("straight-through", straight_through):
        losses, _ = results[name] = train(quantise, x, y, options.steps)
        print(f"{name}: loss {losses[0]:.4f} -> {losses[-1]:.4f}")

    try:
        from matplotlib.figure import Figure
    except ImportError:
        sys.exit("error: the plot needs matplotlib. Install it with `pip install matplotlib`.")
    figure = Figure(figsize=(10, 4), layout="constrained")
    plot(figure, x, y, results)
    try:
        figure.savefig(options.output)
    except (OSError, ValueError) as error:
        sys.exit(f"error: cannot write {options.output}: {error}")
    print(f"wrote {options.output}")


if __name__ == "__main__":
    main()
