"""Timing rivals side by side on a noisy machine, and reporting against targets."""

import math
import os
import re
import statistics
import time
from pathlib import Path

import torch
from rich.console import Console
from rich.table import Table

CONSOLE = Console(width=150)
_clock = time.perf_counter


def now():
    return _clock()


def add_clock_option(parser):
    parser.add_argument("--cpu-time", action="store_true", help="use one thread and its CPU time, on a busy machine")


def use_cpu_time():
    """Other processes then add little to a time. It says nothing of how well the work is shared between threads."""
    global _clock
    _clock = time.process_time
    os.environ["OMP_NUM_THREADS"] = "1"  # for child processes
    torch.set_num_threads(1)


def timed(run):
    """The result of one call, and its seconds."""
    start = now()
    result = run()
    return result, now() - start


def side_by_side(rivals, seconds=1.0, rounds=5, is_warm=False):
    """Like `interleaved`, but a rival that is far behind the best, and would overrun `seconds`, is timed only once."""
    if not is_warm:
        for run in rivals.values():
            run()  # compiles
    once = {name: timed(run)[1] for name, run in rivals.items()}
    close = {name: run for name, run in rivals.items() if once[name] < max(4 * min(once.values()), seconds / rounds)}
    return once if len(close) == 1 else once | interleaved(close, seconds, rounds, warm_ups=0)


def extra_megabytes(run):
    """How far a call raises the resident memory, at its peak. Use a fresh process, whose allocator has none spare."""

    def megabytes(field):
        return int(re.search(field + r":\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024

    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = megabytes("VmRSS")
    result = run()
    return result, megabytes("VmHWM") - before


def interleaved(rivals, seconds=1.0, rounds=9, warm_ups=2):
    """The median time of each rival. Every round runs each one for a short burst, in a rotating order."""
    repeats = {}
    for name, run in rivals.items():
        for _ in range(warm_ups):  # the first compiles, and the second settles the allocator
            run()
        repeats[name] = max(1, int(seconds / rounds / len(rivals) / timed(run)[1]))
    times = {name: [] for name in rivals}
    names = list(rivals)
    for round_number in range(rounds):
        for name in names[round_number % len(names) :] + names[: round_number % len(names)]:
            run = rivals[name]
            start = now()
            for _ in range(repeats[name]):
                run()
            times[name].append((now() - start) / repeats[name])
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
