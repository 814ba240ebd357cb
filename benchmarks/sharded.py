"""The sharded matmuls, forward plus backward, against PyTorch's DTensor and against one thread alone.

    python benchmarks/sharded.py [--sizes 512 4096] [--seconds 8]

Starts two gloo ranks of one thread each. Every round runs each contender once, in rotating order, on the same float32
operands. A time runs from one barrier to the next, so it is the slower rank's. The table gives median times, and the
median of the rounds' own ratios.
"""

import argparse
import itertools
import statistics
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Replicate, Shard, init_device_mesh

from opwright import sharded

RANKS = 2
MIN_ROUNDS = 6  # One for each order of the three contenders.
TARGET_OVER_DTENSOR = 1.0
TARGET_OVER_ONE_THREAD, AT_SIZE = 1.7, 4096

ROWS, COLUMNS, WHOLE = Shard(0), Shard(1), Replicate()
LAYOUTS = {  # Of X, Y and the result.
    "rowcolrow": (ROWS, COLUMNS, ROWS),
    "repcolcol": (WHOLE, COLUMNS, COLUMNS),
    "colrowrep": (COLUMNS, ROWS, WHOLE),
}


def local_part(whole, layout):
    return whole if layout == WHOLE else whole.chunk(RANKS, layout.dim)[dist.get_rank()].contiguous()


def contenders(name, size, mesh):
    """Functions that each return the product and both gradients, the sharded ones in the layouts of `name`."""
    torch.manual_seed(0)
    layouts = LAYOUTS[name]
    whole = [torch.randn(size, size) for _ in layouts]
    parts = [local_part(tensor, layout) for tensor, layout in zip(whole, layouts, strict=True)]
    distributed = [DTensor.from_local(part, mesh, [layout]) for part, layout in zip(parts, layouts, strict=True)]

    def step(matmul, x, y, grad):
        x, y = x.detach().requires_grad_(), y.detach().requires_grad_()
        z = matmul(x, y)
        return z, *torch.autograd.grad(z, (x, y), grad)

    def opwright():
        return step(lambda x, y: getattr(sharded, f"{name}_sharded_matmul")(x, y, RANKS), *parts)

    def dtensor():
        # DTensor may leave a result as partial sums or in another layout. Finishing it is part of the same work.
        z, x_grad, y_grad = step(lambda x, y: (x @ y).redistribute(mesh, [layouts[2]]), *distributed)
        finished = z, x_grad.redistribute(mesh, [layouts[0]]), y_grad.redistribute(mesh, [layouts[1]])
        return [tensor.to_local() for tensor in finished]

    def alone():
        return step(torch.mm, *whole) if dist.get_rank() == 0 else None

    for ours, theirs in zip(opwright(), dtensor(), strict=True):
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4 * size**0.5)
    return [opwright, dtensor, alone]


def interleaved_times(functions, seconds):
    times = [[] for _ in functions]
    orders = itertools.cycle(itertools.permutations(range(len(functions))))
    deadline = time.perf_counter() + seconds
    while True:
        rounds = len(times[0])
        go_on = torch.tensor(rounds < MIN_ROUNDS or time.perf_counter() < deadline)
        dist.broadcast(go_on, 0)
        if not go_on:
            return times
        for index in next(orders):
            dist.barrier()
            start = time.perf_counter()
            functions[index]()
            dist.barrier()
            times[index].append(time.perf_counter() - start)


def peak_bytes(function):
    """The most tensor memory that `function` holds at once, from the allocator's own record."""
    with torch.profiler.profile(profile_memory=True) as profile:
        function()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak


def say(line=""):
    if dist.get_rank() == 0:
        print(line, flush=True)


def against(theirs, ours, target):
    ratio = statistics.median(a / b for a, b in zip(theirs, ours, strict=True))
    verdict = "" if target is None else f" (target {target}: {'met' if ratio >= target else 'MISSED'})"
    return f"{ratio:.2f}x{verdict}"


def report_speed(sizes, seconds):
    mesh = init_device_mesh("cpu", (RANKS,))
    row = "{:<10} {:>5} {:>6} {:>12} {:>11} {:>14}  {:<27} {}".format
    say(row("matmul", "size", "rounds", "opwright ms", "DTensor ms", "one thread ms", "over DTensor", "over one"))
    for size in sizes:
        for name in LAYOUTS:
            ours, dtensor, alone = times = interleaved_times(contenders(name, size, mesh), seconds)
            medians = [f"{statistics.median(series) * 1e3:.2f}" for series in times]
            over_dtensor = against(dtensor, ours, TARGET_OVER_DTENSOR)
            over_one = against(alone, ours, TARGET_OVER_ONE_THREAD if size == AT_SIZE else None)
            say(row(name, size, len(ours), *medians, over_dtensor, over_one))


def report_memory(size):
    x, y, grad = torch.randn(size // RANKS, size), torch.randn(size, size // RANKS), torch.randn(size // RANKS, size)
    x.requires_grad_(), y.requires_grad_()
    results = grad.nbytes + x.nbytes + y.nbytes
    say(f"\nrowcolrow at {size}: peak MiB that rank 0 allocates. All of Y is {RANKS * y.nbytes / 2**20:.1f} MiB.")
    say(f"{'num_chunks':>10} {'peak':>8} {'beyond the result and gradients':>32}")
    for num_chunks in (count for count in (1, 2, 4, 16) if size % count == 0):

        def step(num_chunks=num_chunks):
            torch.autograd.grad(sharded.rowcolrow_sharded_matmul(x, y, RANKS, num_chunks), (x, y), grad)

        peak = peak_bytes(step)
        say(f"{num_chunks:>10} {peak / 2**20:>8.1f} {(peak - results) / 2**20:>32.1f}")


def run_rank(rank, store, arguments):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=RANKS)
    report_speed(arguments.sizes, arguments.seconds)
    report_memory(max(arguments.sizes))
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sizes", type=int, nargs="+", default=[256, 1024, 2048, 4096], help="M = N = K; even")
    parser.add_argument("--seconds", type=float, default=8, help="the least time to spend on each row")
    arguments = parser.parse_args()
    if any(size < RANKS or size % RANKS for size in arguments.sizes):
        parser.error(f"each size must be a positive multiple of {RANKS}")
    with tempfile.TemporaryDirectory() as directory:
        torch.multiprocessing.spawn(run_rank, (Path(directory, "store").as_uri(), arguments), nprocs=RANKS)


if __name__ == "__main__":
    main()
