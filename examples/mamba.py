"""Train a small Mamba on selective copying, with `ow.selective_scan` and then with a plain loop in eager PyTorch.

A few symbols are scattered among blanks, and the model must repeat them in order after the sequence. No window of
fixed width can do that, so the state must remember them. Both runs see the same batches, and their losses agree.
"""

import argparse
import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import opwright as ow

SYMBOLS, RECALLED, BATCH = 8, 3, 32
BLANK, PROMPT = SYMBOLS, SYMBOLS + 1
WIDTH, STATES, WINDOW = 32, 8, 4


def plain_loop(u, dt, a, b, c):
    h, ys = 0, []
    for u_t, dt_t, b_t, c_t in zip(u, dt, b, c, strict=True):
        h = (dt_t[..., None] * a).exp() * h + (dt_t * u_t)[..., None] * b_t[:, None]
        ys.append((h * c_t[:, None]).sum(-1))
    return torch.stack(ys)


class Block(nn.Module):
    """Its input and its result are (time, batch, width)."""

    def __init__(self, scan, channels=2 * WIDTH):
        super().__init__()
        self.scan, self.norm = scan, nn.RMSNorm(WIDTH)
        self.expand, self.merge = nn.Linear(WIDTH, 2 * channels), nn.Linear(channels, WIDTH)
        self.convolve = nn.Conv1d(channels, channels, WINDOW, padding=WINDOW - 1, groups=channels)
        self.select, self.pace = nn.Linear(channels, 2 * STATES), nn.Linear(channels, channels)
        nn.init.uniform_(self.pace.bias, -6, -2)  # slow channels, which remember for long
        self.log_rates = nn.Parameter(torch.arange(1.0, STATES + 1).log().repeat(channels, 1))

    def forward(self, x):
        u, gate = self.expand(self.norm(x)).chunk(2, -1)
        u = F.silu(self.convolve(u.permute(1, 2, 0))[..., : len(x)].permute(2, 0, 1).contiguous())
        y = self.scan(u, F.softplus(self.pace(u)), -self.log_rates.exp(), *self.select(u).chunk(2, -1))
        return x + self.merge((y + u) * F.silu(gate))


def batch(length):
    """Tokens of (length + RECALLED, batch), and the symbols to give at the prompts that end them."""
    symbols = torch.randint(SYMBOLS, (RECALLED, BATCH))
    places = torch.rand(length, BATCH).argsort(0)[:RECALLED].sort(0).values
    tokens = torch.full((length, BATCH), BLANK).scatter(0, places, symbols)
    return torch.cat([tokens, torch.full_like(symbols, PROMPT)]), symbols


def train(scan, length, steps):
    """Returns the loss at each step, the accuracy on a new batch, and the seconds that a step takes."""
    torch.manual_seed(0)
    embed, classify = nn.Embedding(SYMBOLS + 2, WIDTH), nn.Linear(WIDTH, SYMBOLS)
    model = nn.Sequential(embed, Block(scan), Block(scan), nn.RMSNorm(WIDTH), classify)
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
    losses, seconds = [], []
    for _ in range(steps):
        start, (tokens, symbols) = time.perf_counter(), batch(length)
        loss = F.cross_entropy(model(tokens)[length:].flatten(0, 1), symbols.flatten())
        optimiser.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimiser.step()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
    tokens, symbols = batch(length)
    accuracy = (model(tokens)[length:].argmax(-1) == symbols).float().mean().item()
    return losses, accuracy, sorted(seconds)[steps // 2]


def plot(curves, path):
    try:
        from matplotlib.figure import Figure
    except ImportError:
        sys.exit("error: the plot needs matplotlib. Install it with `pip install matplotlib`.")
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    for (name, losses), style in zip(curves.items(), ("-", ":"), strict=True):
        axes.plot(losses, style, label=name)
    axes.set(xlabel="step", ylabel="cross entropy", title="Selective copying")
    axes.legend()
    try:
        figure.savefig(path)
    except (OSError, ValueError) as error:
        sys.exit(f"error: cannot write {path}: {error}")
    print(f"wrote {path}")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400, help="training steps (default: %(default)s)")
    parser.add_argument("--length", type=int, default=48, help="of a sequence (default: %(default)s)")
    parser.add_argument("--quick", action="store_true", help="take 40 steps on sequences of 8")
    parser.add_argument("--output", type=Path, default="mamba.png", help="the plot's file (default: %(default)s)")
    options = parser.parse_args(argv)
    steps, length = (40, 8) if options.quick else (options.steps, options.length)
    if steps < 1 or length < RECALLED:
        parser.error(f"--steps must be at least 1, and --length at least {RECALLED}")

    curves = {}
    for name, scan in ("ow.selective_scan", ow.selective_scan), ("eager loop", plain_loop):
        losses, accuracy, seconds = train(scan, length, steps)
        print(f"{name}: loss {losses[0]:.4f} -> {losses[-1]:.4f}, {accuracy:.0%} right, {seconds * 1e3:.0f} ms a step")
        curves[name] = losses
    plot(curves, options.output)


if __name__ == "__main__":
    main()
