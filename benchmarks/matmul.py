"""The Tile kernel's matrix product, in all four transpositions, beside `torch.mm` on the CPU."""

import itertools

import torch
from timing import duration, interleaved, show, verdict

import opwright as ow

SIDES = 256, 512, 1024, 2048, 4096


def compare(device, finish, only):
    """`finish` waits until the device is idle."""
    product, rows, ratios = ow.op(lambda a, b: a @ b), [], []
    sides = [side for side in SIDES if not only or str(side) in only]
    for side, layout in itertools.product(sides, ("NN", "NT", "TN", "TT")):
        stored = torch.randn(2, side, side)
        host, ours = (
            [matrix.T if letter == "T" else matrix for matrix, letter in zip(pair, layout, strict=True)]
            for pair in (stored, stored.to(device))
        )
        torch.testing.assert_close(product(*ours).cpu(), torch.mm(*host), rtol=1e-3, atol=1e-3)
        rivals = {"@op": lambda ours=ours: (product(*ours), finish()), "torch.mm": lambda host=host: torch.mm(*host)}
        times = interleaved(rivals, rounds=5, warm_ups=1)
        ratios.append(times["torch.mm"] / times["@op"])
        speed = f"{2e-9 * side**3 / times['@op']:.0f}"
        rows.append([str(side), layout, *map(duration, times.values()), speed, f"{ratios[-1]:.2f}x"])
    if rows:
        show(f"Matmul on {device}", ["side", "layout", "@op", "torch.mm", "GFLOP/s", "over torch.mm"], rows)
        verdict("the worst over torch.mm", min(ratios), at_least=0.95)


def on_cpu(only):
    compare("cpu", lambda: None, only)


def on_ocl(only):
    import opwright.ocl  # noqa: F401

    compare("ocl", torch.ocl.synchronize, only)
