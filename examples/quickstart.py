"""Write an operator in PyTorch, and see it compiled, checked, explained and timed. `make demo` runs this."""

import inspect
import statistics
import time

import torch
from rich.console import Console
from rich.syntax import Syntax
from rich.table import Table

import opwright as ow

ROUNDS = 7


@ow.op
def snake(x, alpha):
    return x + torch.sin(alpha * x) ** 2 / alpha


@ow.op
def rms_norm(x, weight):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * weight


@ow.op
def l1_distances(a, b):
    return (a[:, None] - b[None]).abs().sum(-1)


def training_step(function, inputs, upstream):
    """A function that runs forward and backward once, and returns the seconds that it took."""

    def step():
        start = time.perf_counter()
        torch.autograd.grad(function(*inputs), inputs, upstream)
        return time.perf_counter() - start

    return step


def main():
    console = Console(highlight=False)
    torch.manual_seed(0)
    cases = {
        snake: (torch.randn(1024, 1024), torch.rand(1024) + 0.5),
        rms_norm: (torch.randn(1024, 1024), torch.randn(1024)),
        l1_distances: (torch.randn(384, 64), torch.randn(384, 64)),
    }

    console.rule("1. Write operators as ordinary PyTorch code")
    for f in cases:
        console.print(Syntax(inspect.getsource(f.reference), "python", theme="ansi_dark"))

    console.rule("2. The first call compiles forward and backward")
    steps = {}
    for f, inputs in cases.items():
        for tensor in inputs:
            tensor.requires_grad_()
        upstream = torch.randn_like(f.reference(*inputs))
        eager, ours = steps[f] = [training_step(version, inputs, upstream) for version in (f.reference, f)]
        eager()  # PyTorch imports parts of itself on the first backward, which is no part of compiling
        before, seconds, after = ow.cache_info(), ours(), ow.cache_info()
        console.print(
            f"{f.__name__:<14}{seconds:5.2f} s   kernels compiled: {after.compiles - before.compiles}, "
            f"loaded from the disk cache: {after.disk_hits - before.disk_hits}"
        )

    console.rule("3. ow.check compares values and gradients with float64")
    for f, inputs in cases.items():
        ow.check(f, *(tensor[:200] if tensor.ndim > 1 else tensor for tensor in inputs))  # raises on a difference
        console.print(f"{f.__name__:<14}[green]matches[/]")

    console.rule("4. snake.explain shows the kernels")
    console.print(snake.explain(*cases[snake]), markup=False, soft_wrap=True)

    console.rule("5. Forward plus backward, taking turns with PyTorch")
    threads = torch.get_num_threads()
    table = Table("op", "inputs", caption=f"medians of {ROUNDS} runs on {threads} thread{'s' * (threads > 1)}")
    for heading in ("eager PyTorch", "Opwright", "speed-up"):
        table.add_column(heading, justify="right")
    for f, inputs in cases.items():
        rounds = [[step() for step in steps[f]] for _ in range(ROUNDS)]
        eager, ours = map(statistics.median, zip(*rounds, strict=True))
        shapes = ", ".join("x".join(map(str, tensor.shape)) for tensor in inputs)
        table.add_row(f.__name__, shapes, f"{eager * 1e3:.2f} ms", f"{ours * 1e3:.2f} ms", f"{eager / ours:.1f}x")
    console.print(table)
    console.print("Next: docs/tutorial.md, or time your own op with `opwright bench file.py:name --shape 1024,1024`.")


if __name__ == "__main__":
    main()
