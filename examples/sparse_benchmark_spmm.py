"""Time a block-sparse matrix times a dense one, beside PyTorch's dense and sparse products."""

import argparse
import statistics
import sys
import time
import warnings
from pathlib import Path

import torch
from fashion_mnist import usable_device
from rich.console import Console
from rich.table import Table

from opwright.sparse import StaticSparseMatrix, block_coo_spmm_gs, block_coo_to_dense, magnitude_prune

DENSE, OURS = "dense torch.mm", "Opwright"
SWEEP_BLOCK_SIZES, SWEEP_DENSITIES = (1, 4, 8, 16, 32), (0.02, 0.05, 0.1, 0.2, 0.5, 1.0)
ROUNDS = 5


def methods(options, block_size, density):
    """The product, as each method computes it."""
    sparse = magnitude_prune(torch.randn(options.hidden_size, options.hidden_size), block_size, density)
    x = torch.randn(options.hidden_size, options.batch_size, device=options.device)
    dense, matrix = block_coo_to_dense(sparse).to(options.device), StaticSparseMatrix(sparse).to(options.device)
    with warnings.catch_warnings(action="ignore"):  # that these layouts are in beta
        csr, bsr = dense.to_sparse_csr(), dense.to_sparse_bsr(block_size)
    return {
        DENSE: lambda: torch.mm(dense, x),
        "PyTorch CSR": lambda: csr @ x,
        "PyTorch BSR": lambda: bsr @ x,
        "gather-scatter": lambda: block_coo_spmm_gs(sparse, x, "sparse_dense"),
        OURS: lambda: matrix @ x,
    }


def median_times(runs, options):
    """The methods take turns, so that a busy moment on the machine slows them all."""

    def timed(run, repeats):
        start = time.perf_counter()
        for _ in range(repeats):
            result = run()
        result[0, 0].item()  # waits for the device
        return (time.perf_counter() - start) / repeats

    burst = options.seconds / ROUNDS / len(runs)
    repeats = {name: max(1, int(burst / min(timed(run, 1), timed(run, 1)))) for name, run in runs.items()}
    rounds = [{name: timed(run, repeats[name]) for name, run in runs.items()} for _ in range(ROUNDS)]
    return {name: statistics.median(times[name] for times in rounds) for name in runs}


def print_table(options):
    runs, errors = methods(options, options.block_size, options.density), {}
    expected = runs[DENSE]()
    for name, run in runs.items():
        try:
            errors[name] = (run() - expected).abs().max().item()
        except RuntimeError as error:  # not every build of PyTorch has every product, and gathering takes much memory
            if name == OURS:
                raise
            print(f"{name} cannot run: {str(error).splitlines()[0]}")
    times = median_times({name: runs[name] for name in errors}, options)
    table = Table("method", "time", "speed-up", "largest difference")
    for name, seconds in times.items():
        table.add_row(name, f"{seconds * 1e3:.3f} ms", f"{times[DENSE] / seconds:.2f}x", f"{errors[name]:.1e}")
    print(f"{describe(options)}, blocks of {options.block_size}, density {options.density}")
    Console().print(table)


def plot_sweep(options):
    try:
        from matplotlib.figure import Figure
    except ImportError:
        sys.exit("error: --sweep needs matplotlib. Install it with: pip install matplotlib")
    figure = Figure(layout="constrained")
    axes = figure.subplots()
    for block_size in (size for size in SWEEP_BLOCK_SIZES if options.hidden_size % size == 0):
        speed_ups = []
        for density in SWEEP_DENSITIES:
            runs = methods(options, block_size, density)
            times = median_times({name: runs[name] for name in (DENSE, OURS)}, options)
            speed_ups.append(times[DENSE] / times[OURS])
            print(f"blocks of {block_size}, density {density}: {speed_ups[-1]:.2f}x", flush=True)
        axes.loglog(SWEEP_DENSITIES, speed_ups, marker="o", label=f"blocks of {block_size}")
    axes.loglog(SWEEP_DENSITIES, [1 / density for density in SWEEP_DENSITIES], "k:", label="1 / density")
    axes.axhline(1, color="grey", linewidth=1)
    axes.set(xlabel="density", ylabel="speed-up over dense", title=describe(options))
    axes.set_xticks(SWEEP_DENSITIES, map(str, SWEEP_DENSITIES))
    axes.yaxis.set_major_formatter("{x:g}x")
    axes.legend()
    figure.savefig(options.output)
    print(f"Saved {options.output}")


def describe(options):
    return f"{options.hidden_size} x {options.hidden_size} float32, batch {options.batch_size}, on {options.device}"


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--hidden-size", type=int, default=1024, help="rows and columns of the sparse matrix")
    parser.add_argument("--density", type=float, default=0.1, help="the fraction of blocks that are stored")
    parser.add_argument("--block-size", type=int, default=16, help="rows and columns of a block")
    parser.add_argument("--batch-size", type=int, default=1024, help="columns of the dense matrix")
    parser.add_argument("--device", type=usable_device, default="cpu", help="where to multiply")
    parser.add_argument("--seconds", type=float, default=1.0, help="roughly how long each comparison runs")
    parser.add_argument("--sweep", action="store_true", help="plot speed-up against density for each block size")
    parser.add_argument("--output", type=Path, default="sparse_sweep.png", help="where --sweep saves its plot")
    options = parser.parse_args(argv)
    if min(options.hidden_size, options.block_size, options.batch_size) < 1:
        parser.error("sizes must be at least 1")
    if not 0 <= options.density <= 1:
        parser.error(f"--density must be in [0, 1], but it is {options.density}")
    if not options.sweep and options.hidden_size % options.block_size:
        parser.error(f"--block-size {options.block_size} does not divide --hidden-size {options.hidden_size}")
    if options.sweep and not options.output.parent.is_dir():
        parser.error(f"there is no folder {options.output.parent} to save the plot in")
    torch.manual_seed(0)
    (plot_sweep if options.sweep else print_table)(options)


if __name__ == "__main__":
    main()
