"""Block-sparse products, as `matrix @ dense` and as a layer, beside PyTorch's dense and sparse ones."""

import json
import subprocess
import sys
import warnings
from pathlib import Path

import torch
import torch.nn.functional as F
from timing import duration, extra_megabytes, forward, forward_and_backward, interleaved, show, verdict

from opwright.sparse import StaticSparseLinear, StaticSparseMatrix, block_coo_to_dense

SIZE = 1024
MATRIX, LAYER = "matrix @ dense", "layer"
DENSE = {MATRIX: "torch.mm", LAYER: "F.linear"}


def random_sparse(block, density, size=SIZE, skewed=False):
    """Skewed, half the blocks are in the first eighth of the rows: the worst place for an even split among threads."""
    side = size // block
    total, count = side * side, int(density * side * side)
    if skewed:
        crowded, rest = torch.randperm(total // 8), total // 8 + torch.randperm(total - total // 8)
        keys = torch.cat([crowded[: count // 2], rest[: count - count // 2]])
    else:
        keys = torch.randperm(total)[:count]
    indices, values = torch.stack([keys // side, keys % side]), torch.randn(count, block, block)
    return torch.sparse_coo_tensor(indices, values, (side, side, block, block), check_invariants=True)


def ours(sparse, batch):
    """A function and its arguments. `values` is among them to get its gradient."""
    matrix = StaticSparseMatrix(sparse)
    size = matrix.shape[0]
    layer = StaticSparseLinear(sparse, torch.randn(size))
    columns, rows = torch.randn(size, batch, requires_grad=True), torch.randn(batch, size, requires_grad=True)
    return {
        MATRIX: (lambda x, _: matrix @ x, [columns, matrix.values.requires_grad_()]),
        LAYER: (lambda x, *_: layer(x), [rows, layer.values, layer.bias]),
    }


def measure(title, cases, mode=forward):
    with torch.set_grad_enabled(mode is forward_and_backward):
        times = interleaved({name: mode(*case) for name, case in cases.items()}, seconds=0.6 * len(cases), rounds=7)
    show(title, ["", "time"], [[name, duration(seconds)] for name, seconds in times.items()])
    return times


def compare(block, density, batch, mode=forward, over_dense=None, layouts=(), over_sparse=None):
    sparse = random_sparse(block, density)
    cases, weight = ours(sparse, batch), block_coo_to_dense(sparse).requires_grad_()
    (columns, _), (rows, _, bias) = cases[MATRIX][1], cases[LAYER][1]
    cases |= {"torch.mm": (torch.mm, [weight, columns]), "F.linear": (F.linear, [rows, weight, bias])}
    for name, rival in DENSE.items():
        torch.testing.assert_close(*(f(*args) for f, args in (cases[name], cases[rival])), rtol=1e-3, atol=1e-3)
    for layout in layouts:
        with warnings.catch_warnings(action="ignore"):  # that these layouts are in beta
            stored = weight.detach().to_sparse_csr() if layout == "CSR" else weight.detach().to_sparse_bsr(block)
        cases[f"{layout} {MATRIX}"] = torch.matmul, [stored, columns]
        # The result is left transposed, which spares PyTorch a copy that the layer makes.
        cases[f"{layout} {LAYER}"] = lambda w, x, b: torch.addmm(b[:, None], w, x.T).T, [stored, rows, bias]
    title = f"Blocks of {block}, density {density}, batch {batch}, {mode.__name__.replace('_', ' ')}"
    times = measure(title, cases, mode)
    for name, rival in DENSE.items():
        if over_dense:
            verdict(f"{name} over {rival}", times[rival] / times[name], at_least=over_dense)
        if layouts:
            best = min(times[f"{layout} {name}"] for layout in layouts)
            verdict(f"{name} over {' and '.join(layouts)}", best / times[name], at_least=over_sparse)


def oblong(_):
    """Sides that are not powers of two, and a batch that is no multiple of the vector width."""
    rows, columns, batch, block = 1536, 768, 1000, 16
    grid = rows // block, columns // block
    keys = torch.randperm(grid[0] * grid[1])[: grid[0] * grid[1] // 10]
    indices, values = torch.stack(torch.unravel_index(keys, grid)), torch.randn(len(keys), block, block)
    sparse = torch.sparse_coo_tensor(indices, values, (*grid, block, block), check_invariants=True)
    matrix, weight, x = StaticSparseMatrix(sparse), block_coo_to_dense(sparse), torch.randn(columns, batch)
    torch.testing.assert_close(matrix @ x, weight @ x, rtol=1e-3, atol=1e-3)
    cases = {MATRIX: (lambda x: matrix @ x, [x]), "torch.mm": (torch.mm, [weight, x])}
    times = measure(f"Blocks of {block}, density 0.1, {rows} x {columns} x {batch}, forward", cases)
    verdict(f"{MATRIX} over torch.mm", times["torch.mm"] / times[MATRIX], at_least=6)


def skew():
    uniform, skewed = (ours(random_sparse(16, 0.1, skewed=skewed), SIZE) for skewed in (False, True))
    cases = uniform | {f"skewed {name}": case for name, case in skewed.items()}
    times = measure("Half the blocks in an eighth of the rows", cases)
    for name in uniform:
        verdict(f"{name}, skewed time over uniform", times[f"skewed {name}"] / times[name], at_most=1.2)


def growth(name, density):
    """At ten times the side: the extra peak megabytes, those that the tensors need, the time, and its growth."""
    batch, large = 256, random_sparse(16, density, 10 * SIZE)
    small = forward_and_backward(*ours(random_sparse(16, 0.1), batch)[name])
    small()
    function, arguments = ours(large, batch)[name]
    times, peak = extra_megabytes(
        lambda: interleaved({"small": small, "large": forward_and_backward(function, arguments)}, rounds=5)
    )
    needed = (arguments[1].nbytes + 3 * arguments[0].nbytes) / 2**20  # the result, and three gradients
    return peak, needed, times["large"], times["large"] / times["small"]


def scaling():
    """Each in a process of its own, to read its peak memory. The dense weight would take 400 MB."""
    results = {}
    for name in DENSE:
        for density, factor in (0.01, 10), (0.1, 100):
            script = f"import json, sparse; print(json.dumps(sparse.growth({name!r}, {density})))"
            done = subprocess.run(
                [sys.executable, "-c", script], cwd=Path(__file__).parent, capture_output=True, text=True, check=True
            )
            results[f"{name}, {factor} times the blocks"] = factor, *json.loads(done.stdout.splitlines()[-1])
    rows = [
        [name, f"{peak:.0f} MB", f"{needed:.0f} MB", duration(seconds), f"{ratio:.1f}x"]
        for name, (_, peak, needed, seconds, ratio) in results.items()
    ]
    columns = ["", "extra peak memory", "result and gradients", "time", "over 1024 x 1024"]
    show("10,240 x 10,240, blocks of 16, batch 256, forward and backward", columns, rows)
    for name, (factor, peak, needed, _, ratio) in results.items():
        verdict(f"{name}: time", ratio, at_most=1.5 * factor)
        verdict(f"{name}: memory over the result and gradients", peak / needed, at_most=3)


def block_sparse(_):
    compare(16, 0.1, SIZE, over_dense=6, layouts=("CSR", "BSR"), over_sparse=3)
    compare(16, 0.1, SIZE, forward_and_backward, over_dense=5)
    compare(16, 0.5, SIZE, over_dense=1.4)
    compare(4, 0.1, SIZE, over_dense=3)
    compare(1, 0.05, SIZE, layouts=("CSR",), over_sparse=1.5)
    compare(16, 0.1, 1, over_dense=2)
    skew()
    scaling()
