"""Run the benchmarks: all of them, or the sections named. `torch.compile` and KeOps need a C++ compiler."""

import argparse

import complex_numbers
import fused
import gallery
import graph
import layers
import matmul
import pairwise
import sparse
import specialist
import startup
import timing
import torch
import updates

from opwright.backends.cpu.detection import host_target

SECTIONS = {
    "1M": fused.one_million,
    "16M": fused.sixteen_million,
    "overhead": fused.overhead,
    "startup": startup.startup,
    "distances": pairwise.distances,
    "points": pairwise.point_clouds,
    "scaling": pairwise.scaling,
    "matmul": matmul.on_cpu,
    "matmul-narrow": matmul.narrow,
    "matmul-ocl": matmul.on_ocl,
    "blocks": layers.blocks,
    "batches": layers.batches,
    "cross-entropy": layers.cross_entropy,
    "convolution": pairwise.convolution,
    "attention": pairwise.naive_attention,
    "solves": specialist.small_solves,
    "int4": specialist.packed_weights,
    "adamw": updates.adamw,
    "cache": updates.cache,
    "neighbours": specialist.neighbours,
    "sampling": specialist.sampling,
    "gallery": gallery.gallery,
    "complex": complex_numbers.complex_numbers,
    "sparse": sparse.block_sparse,
    "sparse-oblong": sparse.oblong,
    "graph": graph.training_step,
    "stacks": graph.deep_stacks,
    "remote": graph.remote_variables,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="section", help=f"any of {', '.join(SECTIONS)}")
    parser.add_argument("--only", nargs="+", default=[], metavar="op", help="just these ops, blocks or matmul sides")
    timing.add_clock_option(parser)
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"there is no section {unknown.pop()!r}")
    if options.cpu_time:
        timing.use_cpu_time()
    print(f"PyTorch {torch.__version__}, {host_target().cpu}, {torch.get_num_threads()} threads")
    for name in options.sections or SECTIONS:
        torch.manual_seed(0)
        SECTIONS[name](options.only)


if __name__ == "__main__":
    main()
