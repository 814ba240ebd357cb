"""Time each vector maths function beside eager PyTorch, on one thread and on data that stays in cache.

Usage: python benchmarks/maths.py [--dtype float64] [--size N] [name ...]. Set OPWRIGHT_CPU=avx2 for the portable code.
"""

import argparse
import time

import torch

import opwright as ow

ANY, POSITIVE, UNIT = (-4, 4), (0.01, 8), (-0.99, 0.99)
DOMAINS = {
    **dict.fromkeys(["exp", "exp2", "expm1", "sigmoid", "tanh", "sinh", "cosh", "asinh", "erf", "erfc"], (ANY,)),
    **dict.fromkeys(["sin", "cos", "tan", "atan", "i0"], (ANY,)),
    **dict.fromkeys(["log", "log2", "log10", "log1p", "lgamma", "digamma"], (POSITIVE,)),
    **dict.fromkeys(["asin", "acos", "atanh", "erfinv"], (UNIT,)),
    "acosh": ((1, 8),),
    "pow": (POSITIVE, ANY),
    **dict.fromkeys(["atan2", "hypot", "fmod"], (ANY, ANY)),
    "igamma": (POSITIVE, POSITIVE),
    "neg": (ANY,),  # the cost of the call and of moving the data
}


def seconds(function, inputs):
    start = time.perf_counter()
    function(*inputs)
    return time.perf_counter() - start


def compare(function, inputs):
    """The best times of the compiled and the eager function, taken in turn."""
    contenders = ow.op(lambda *operands: function(*operands)), function
    rounds = [[seconds(contender, inputs) for contender in contenders] for _ in range(60)]
    return map(min, zip(*rounds, strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(DOMAINS))
    parser.add_argument("--dtype", choices=["float32", "float64"], default="float32")
    parser.add_argument("--size", type=int, default=1 << 16)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dtype = getattr(torch, arguments.dtype)

    print(f"{'ns per element':16}{'opwright':>10}{'eager':>10}{'speed-up':>10}")
    for name in arguments.names:
        inputs = [torch.empty(arguments.size, dtype=dtype).uniform_(*interval) for interval in DOMAINS[name]]
        ours, eager = (best * 1e9 / arguments.size for best in compare(getattr(torch, name), inputs))
        print(f"{name:16}{ours:10.3f}{eager:10.3f}{eager / ours:9.1f}x")


if __name__ == "__main__":
    main()
