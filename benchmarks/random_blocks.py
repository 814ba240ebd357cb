"""Random blocks of layers, each as one op, beside eager PyTorch: forward plus backward. Tune on fresh seeds."""

import argparse
import os
import sys
import tempfile
from dataclasses import dataclass
from functools import partial

import timing
import torch
from agreement import disagreement, result_and_gradients
from block_grammar import block_for, sized_block
from timing import duration, geometric_mean, side_by_side, timed, verdict

import opwright as ow

PATIENCE = 20  # seconds; a first call that takes longer is not repeated, and its time stands for the block's


@dataclass(frozen=True)
class Measurement:
    seed: int
    eager: float
    ours: float
    first_gradient: float
    problem: str | None

    @property
    def ratio(self):
        return self.eager / self.ours

    def __str__(self):
        return (
            f"seed {self.seed:<5} {self.ratio:6.2f}x  eager {duration(self.eager):>9}  @op {duration(self.ours):>9}  "
            f"first gradient {duration(self.first_gradient):>9}  {' '.join(sized_block(self.seed).layers)}"
            + (f"  WRONG: {self.problem}" if self.problem else "")
        )


def measure(seed):
    _, body, arguments = block_for(seed)
    torch.manual_seed(seed)
    cotangent = torch.randn_like(body(*arguments))
    ours, eager = (partial(result_and_gradients, f, arguments, cotangent) for f in (ow.op(body), body))
    actual, first_gradient = timed(ours)
    problem = disagreement(actual, body, arguments, cotangent)
    if first_gradient > PATIENCE:
        return Measurement(seed, timed(eager)[1], first_gradient, first_gradient, problem)
    times = side_by_side({"eager": eager, "@op": ours}, seconds=0.2, rounds=3, is_warm=True)
    return Measurement(seed, times["eager"], times["@op"], first_gradient, problem)


def print_block(heading, seed):
    block = sized_block(seed)
    shapes = ", ".join(f"{name} {list(argument.shape)}" for name, argument in block.arguments.items())
    print(f"\n{heading}\n# {shapes}\n{block.source}", end="")


def report(measurements, errors, worst):
    """Returns how many blocks were wrong or raised an error."""
    wrong = [each for each in measurements if each.problem]
    slowest = sorted(measurements, key=lambda each: each.ratio)[:worst]
    latest = sorted(measurements, key=lambda each: each.first_gradient)[-1:]
    for each in dict.fromkeys(slowest + latest + wrong):
        print_block(each, each.seed)
    for seed, line in errors.items():
        print_block(line, seed)
    ratios = [each.ratio for each in measurements]
    print(f"\n{len(ratios)} blocks timed, {sum(ratio < 0.8 for ratio in ratios)} under 0.8x eager")
    if ratios:
        verdict("the worst over eager", min(ratios), at_least=0.8)
        verdict("geometric mean over eager", geometric_mean(ratios), at_least=1.3)
        verdict("the longest time to a first gradient", latest[0].first_gradient, at_most=10, unit=" s")
    verdict("blocks that are wrong or fail", len(wrong) + len(errors), at_most=0, unit="")
    return len(wrong) + len(errors)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--only", type=int, nargs="+", metavar="SEED", help="just these seeds")
    parser.add_argument("--worst", type=int, default=10, help="how many of the slowest blocks to print")
    timing.add_clock_option(parser)
    options = parser.parse_args()
    if options.cpu_time:
        timing.use_cpu_time()
    measurements, errors = [], {}
    with tempfile.TemporaryDirectory() as cache:
        os.environ["OPWRIGHT_CACHE_DIR"] = cache  # so that the first gradient includes compiling
        for seed in options.only or range(options.seed, options.seed + options.count):
            try:
                measurements.append(measure(seed))
            except Exception as error:
                errors[seed] = f"seed {seed:<5} FAILED: {type(error).__name__}: {error}"
            print(errors.get(seed) or measurements[-1], flush=True)
    sys.exit(bool(report(measurements, errors, options.worst)))


if __name__ == "__main__":
    main()
