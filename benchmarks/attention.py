"""Attention written naively in an op, beside `scaled_dot_product_attention` and compiled FlexAttention."""

import argparse
import os
import subprocess
import sys
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

import timing
import torch
import torch.nn.functional as F
from agreement import result_and_gradients, trainable
from attention_cases import VARIANTS
from timing import CONSOLE, duration, extra_megabytes, side_by_side, verdict
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import opwright as ow
from opwright.backends.cpu.memory import forget_kept

HEADS = 4
SDPA = "scaled_dot_product_attention"
MOST_MEGABYTES = 50


@dataclass(frozen=True)
class Case:
    variant: str
    tokens: int
    width: int = 64
    queries: int | None = None  # as many as the tokens, unless given

    def arguments(self):
        q, k, v = (torch.randn(1, HEADS, n, self.width) for n in (self.queries or self.tokens, *[self.tokens] * 2))
        return [q, k, v, *VARIANTS[self.variant].others(self.tokens)]

    def op(self):
        return ow.op(VARIANTS[self.variant].body)


def fused(case, others):
    """With `is_causal`, or else with the mask as a tensor, which is made before the clock starts."""
    variant = VARIANTS[case.variant]
    options = {"is_causal": case.variant == "causal"}
    if variant.keep and not options["is_causal"]:
        head, i, j = torch.arange(HEADS)[None, :, None, None], torch.arange(case.tokens), torch.arange(case.tokens)
        keep = variant.keep(i[:, None], j, *others)
        options["attn_mask"] = variant.bias(head, i[:, None], j).where(keep, -torch.inf) if variant.bias else keep
    return lambda q, k, v, *_: F.scaled_dot_product_attention(q, k, v, **options)


def flex(case, others):
    """Its block mask is made before the clock starts too."""
    keep, bias = VARIANTS[case.variant].keep, VARIANTS[case.variant].bias
    mask = keep and create_block_mask(lambda b, h, i, j: keep(i, j, *others), 1, 1, case.tokens, case.tokens, "cpu")
    score_mod = bias and (lambda score, b, h, i, j: score + bias(h, i, j))
    compiled = timing.compiled(flex_attention)
    return lambda q, k, v, *_: compiled(q, k, v, score_mod, mask)


def training_step(function, arguments):
    cotangent = torch.randn(arguments[0].shape, generator=torch.Generator().manual_seed(1))  # the same for each rival
    return partial(result_and_gradients, function, trainable(arguments), cotangent)


def forward_step(function, arguments):
    return lambda: [function(*arguments)]


def race(step, peer, least, name, case, options):
    arguments, label = case.arguments(), "compiled FlexAttention" if peer is flex else SDPA
    runs = {"@op": step(case.op(), arguments)}
    if not options.no_peers and not (options.no_flex and peer is flex):
        runs[label] = step(peer(case, arguments[3:]), arguments)
    found, *others = [run() for run in runs.values()]
    for expected in others:
        for position, (a, b) in enumerate(zip(found, expected, strict=True)):
            error = (a - b).norm() / b.norm()
            assert error < 1e-4, f"{name}: tensor {position} differs from that of {label} by {error:.2g}"
    times = side_by_side(runs, seconds=2, is_warm=True)
    text = f"{name}: " + ", ".join(f"{rival} {duration(time)}" for rival, time in times.items())
    if others:
        verdict(text, times[label] / times["@op"], at_least=least)
    else:
        CONSOLE.print(f"{'':6} {text}", highlight=False)


def growth(name, case, options):
    op, longer = case.op(), replace(case, tokens=10 * case.tokens)
    times = side_by_side({each: training_step(op, each.arguments()) for each in (case, longer)}, seconds=4, rounds=3)
    label = f"{name}: {case.tokens:,} tokens in {duration(times[case])}, and ten times as many"
    verdict(label, times[longer] / times[case], at_most=12)


def megabytes_beyond_results(case):
    step = training_step(case.op(), case.arguments())
    step()  # compiles
    forget_kept()
    results, peak = extra_megabytes(step)
    return peak - sum(tensor.nbytes for tensor in results) / 2**20


def memory(name, case, options):
    # With a fixed threshold, glibc returns each large block as it is freed, so no step leaves one to reuse.
    output = subprocess.check_output(
        [sys.executable, "-c", f"from attention import *; print(megabytes_beyond_results({case!r}))"],
        cwd=Path(__file__).parent,
        env=os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"},
    )
    label = f"{name}: {case.tokens:,} tokens, beyond inputs, outputs and gradients"
    verdict(label, float(output.splitlines()[-1]), at_most=MOST_MEGABYTES, unit=" MB")


TOKENS = {"causal": 2048, "alibi": 2048, "sliding_window": 4096, "documents": 4096}
ROWS = {
    **{
        f"{variant}-{tokens}x{width}": (partial(race, training_step, fused, 1.1), Case(variant, tokens, width))
        for variant in ("unmasked", "causal")
        for tokens in (512, 2048, 8192)
        for width in (32, 64, 128)
    },
    **{
        variant: (partial(race, training_step, fused, least), Case(variant, TOKENS[variant]))
        for variant, least in {"alibi": 2, "sliding_window": 10, "documents": 6}.items()
    },
    "growth": (growth, Case("sliding_window", TOKENS["sliding_window"])),
    **{f"forward-{each}": (partial(race, forward_step, flex, 1.2), Case(each, n)) for each, n in TOKENS.items()},
    "one_query": (partial(race, forward_step, fused, 1), Case("unmasked", 65536, queries=1)),
    **{f"memory-{variant}": (memory, Case(variant, 32768)) for variant in VARIANTS},
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"The rows are {', '.join(ROWS)}.")
    parser.add_argument("rows", nargs="*", metavar="row", help="names, or patterns such as 'causal-*' and '*-2048x64'")
    parser.add_argument("--no-flex", action="store_true", help="leave out FlexAttention, which is slow to compile")
    parser.add_argument("--no-peers", action="store_true", help="time the ops alone")
    parser.add_argument("--tokens", type=int, help="in place of each row's own")
    timing.add_clock_option(parser)
    options = parser.parse_args()
    chosen = {pattern: [name for name in ROWS if fnmatchcase(name, pattern)] for pattern in options.rows or ["*"]}
    if unknown := [pattern for pattern, names in chosen.items() if not names]:
        parser.error(f"there is no row {unknown[0]!r}")
    if options.cpu_time:
        timing.use_cpu_time()
    for name in dict.fromkeys(name for names in chosen.values() for name in names):
        torch.manual_seed(0)
        measure, case = ROWS[name]
        measure(name, replace(case, tokens=options.tokens or case.tokens), options)


if __name__ == "__main__":
    main()
