"""Timing rivals side by side on a noisy machine, and reporting against targets."""

import math
import statistics
import time

import torch
from rich.console import Console
from rich.table import Table

CONSOLE = Console(width=150)


def interleaved(rivals, seconds=1.0, rounds=9):
    """The median time of each rival. Every round runs each one for a short burst, in a rotating order."""
    repeats = {}
    for name, run in rivals.items():
        for _ in range(2):  # the first compiles, and the second settles the allocator
            run()
        start = time.perf_counter()
        run()
        repeats[name] = max(1, int(seconds / rounds / len(rivals) / (time.perf_counter() - start)))
    times = {name: [] for name in rivals}
    names = list(rivals)
    for round_number in range(rounds):
        for name in names[round_number % len(names) :] + names[: round_number % len(names)]:
            run = rivals[name]
            start = time.perf_counter()
            for _ in range(repeats[name]):
                run()
            times[name].append((time.perf_counter() - start) / repeats[name])
    return {name: statistics.median(samples) for name, samples in times.items()}


def forward(function, arguments):
    arguments = [argument.detach() if isinstance(argument, torch.Tensor) else argument for argument in arguments]
    return lambda: function(*arguments)


def forward_and_backward(function, arguments):
    """With a dense random gradient, laid out like the result, as the next layer would give."""
    inputs = [argument for argument in arguments if isinstance(argument, torch.Tensor) and argument.requires_grad]
    gradient = torch.randn_like(function(*arguments))
    return lambda: torch.autograd.grad(function(*arguments), inputs, gradient)


def compiled(function):
    """`torch.compile` at its defaults, with nothing remembered from other shapes."""
    torch.compiler.reset()
    return torch.compile(function)


def geometric_mean(values):
    return math.exp(statistics.fmean(map(math.log, values)))


def duration(seconds):
    return (
        f"{seconds:.2f} s"
        if seconds >= 1
        else f"{seconds * 1e3:.2f} ms"
        if seconds >= 1e-3
        else f"{seconds * 1e6:.1f} µs"
    )


def show(title, columns, rows):
    table = Table(*columns, title=title, title_justify="left")
    for row in rows:
        table.add_row(*row)
    CONSOLE.print(table)


def verdict(label, value, *, at_least=None, at_most=None, unit="x"):
    met = value >= at_least if at_least is not None else value <= at_most
    target = f"at least {at_least}" if at_least is not None else f"at most {at_most}"
    CONSOLE.print(
        f"{'met   ' if met else 'MISSED'} {label}: {value:.2f}{unit} (target {target}{unit})", highlight=False
    )
