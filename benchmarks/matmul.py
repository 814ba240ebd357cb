"""The Tile kernel's matrix product, in all four transpositions, beside `torch.mm` on the CPU."""

import itertools

import torch
from timing import duration, forward, interleaved, show, verdict

import opwright as ow
from opwright.backends.cpu.detection import launching_target
from opwright.matrix_instructions import Operand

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


def narrow(only):
    """bfloat16 only where an instruction for it is on. Elsewhere `torch.mm` takes minutes."""
    instructions = launching_target().matrix_instructions
    print("Matrix instructions:", ", ".join(sorted(map(str, instructions))) or "none")
    kinds = {torch.int8: (ow.op(torch._int_mm), "float32")}
    if any(each.left is Operand.BFLOAT16 for each in instructions):
        kinds[torch.bfloat16] = ow.op(torch.mm), "bfloat16"
    for dtype, (product, rival) in kinds.items():
        rows, ratios = [], {}
        for side, layout in itertools.product([n for n in SIDES[1:4] if not only or str(n) in only], ("NN", "NT")):
            a, b = torch.randint(-4, 4, (2, side, side)).to(dtype)
            ours = a, b.T if layout == "NT" else b
            theirs = [matrix.to(getattr(torch, rival)) for matrix in ours]
            torch.testing.assert_close(product(*ours).to(theirs[0].dtype), torch.mm(*theirs))
            rivals = {"@op": forward(product, ours), "torch.mm": forward(torch.mm, theirs)}
            times = interleaved(rivals, rounds=5, warm_ups=1)
            ratios[side, layout] = times["torch.mm"] / times["@op"]
            rows.append([str(side), layout, *map(duration, times.values()), f"{ratios[side, layout]:.2f}x"])
        show(f"Matmul in {dtype}", ["side", "layout", "@op", f"torch.mm in {rival}", "over it"], rows)
        if dtype is torch.bfloat16 and (2048, "NN") in ratios:
            verdict("2048 a side, over torch.mm", ratios[2048, "NN"], at_least=0.8)


def on_cpu(only):
    compare("cpu", lambda: None, only)


def on_ocl(only):
    import opwright.ocl  # noqa: F401

    compare("ocl", torch.ocl.synchronize, only)
