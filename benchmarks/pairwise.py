"""Pairwise and windowed operators, from the library and as a user would spell them."""

import json
import subprocess
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from timing import compiled, duration, forward, forward_and_backward, interleaved, show, verdict

import opwright as ow

SIGMA = 0.5


def l1(a, b):
    return (a[:, None] - b[None]).abs().sum(-1)


def l2(a, b):
    return ((a[:, None] - b[None]) ** 2).sum(-1).sqrt()


def chamfer(a, b):
    squared = ((a[:, None] - b[None]) ** 2).sum(-1)
    return squared.min(1).values.mean() + squared.min(0).values.mean()


def chamfer_with_amin(a, b):
    squared = ((a[:, None] - b[None]) ** 2).sum(-1)
    return squared.amin(1).mean() + squared.amin(0).mean()


def gaussian(x, y, v, sigma=SIGMA):
    return torch.exp(-((x[:, None] - y[None]) ** 2).sum(-1) / (2 * sigma**2)) @ v


def causal_conv(x, weight, bias):
    return F.silu(F.conv1d(F.pad(x, (weight.shape[-1] - 1, 0)), weight, bias, groups=x.shape[1]))


def causal_conv_with_unfold(x, weight, bias):
    windows = F.pad(x, (weight.shape[-1] - 1, 0)).unfold(2, weight.shape[-1], 1)
    return F.silu((windows * weight).sum(-1) + bias[:, None])


def attention(q, k, v):
    return torch.softmax(q @ k.mT * q.shape[-1] ** -0.5, -1) @ v


def keops_squared_distances(a, b):
    from pykeops.torch import LazyTensor

    return ((LazyTensor(a[:, None]) - LazyTensor(b[None])) ** 2).sum(-1)


def keops_chamfer(a, b):
    """KeOps has no gradient for a minimum, so this is its documented way: find the neighbours, then gather them."""
    squared = keops_squared_distances(a, b)
    to_b, to_a = b[squared.argmin(1)[:, 0]], a[squared.argmin(0)[:, 0]]
    return ((a - to_b) ** 2).sum(-1).mean() + ((b - to_a) ** 2).sum(-1).mean()


def keops_gaussian(x, y, v):
    return (-keops_squared_distances(x, y) / (2 * SIGMA**2)).exp() @ v


def random(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def compare(title, mode, arguments, ours, rivals, targets):
    """`targets` maps some rivals' names to the ratio wanted over the best of them."""
    expected = next(iter(rivals.values()))(*arguments)
    for function in ours.values():
        torch.testing.assert_close(function(*arguments), expected, rtol=1e-3, atol=1e-3)
    times = interleaved(
        {name: mode(function, arguments) for name, function in (ours | rivals).items()}, seconds=3, rounds=7
    )
    show(title, ["", "time"], [[name, duration(seconds)] for name, seconds in times.items()])
    for names, ratio in targets.items():
        for name in ours:
            verdict(f"{name} over {' and '.join(names)}", min(map(times.get, names)) / times[name], at_least=ratio)


def distances(_):
    points = random((2048, 128), (2048, 128))
    ours = {"distance_matrix": lambda a, b: ow.distance_matrix(a, b, 1), "@op": ow.op(l1)}
    rivals = {"torch.cdist": lambda a, b: torch.cdist(a, b, 1), "torch.compile": compiled(l1)}
    compare(
        "L1, 2048 x 2048 x 128, forward", forward, points, ours, rivals, {("torch.cdist",): 7, ("torch.compile",): 1.5}
    )
    compare("L1, forward plus backward", forward_and_backward, points, ours, rivals, {tuple(rivals): 4})
    ours = {"distance_matrix": lambda a, b: ow.distance_matrix(a, b, 2), "@op": ow.op(l2)}
    rivals = {
        "exact torch.cdist": lambda a, b: torch.cdist(a, b, compute_mode="donot_use_mm_for_euclid_dist"),
        "its matmul mode": lambda a, b: torch.cdist(a, b, compute_mode="use_mm_for_euclid_dist"),
    }
    compare(
        "L2, 2048 x 2048 x 128, forward",
        forward,
        points,
        ours,
        rivals,
        {("exact torch.cdist",): 8, ("its matmul mode",): 0.8},
    )


def point_clouds(_):
    ours = {"chamfer_distance": ow.chamfer_distance, "@op": ow.op(chamfer), "@op with amin": ow.op(chamfer_with_amin)}
    title = "Chamfer, 4096 x 4096 x 3, forward plus backward"
    compare(title, forward_and_backward, random((4096, 3), (4096, 3)), ours, {"KeOps": keops_chamfer}, {("KeOps",): 5})
    ours = {
        "gaussian_kernel_product": lambda x, y, v: ow.gaussian_kernel_product(x, y, v, SIGMA),
        "@op": ow.op(gaussian),
    }
    rivals = {"KeOps": keops_gaussian, "torch.compile": compiled(gaussian)}
    title = "Gaussian kernel product, 4096 x 4096 x 3, forward plus backward"
    compare(title, forward_and_backward, random((4096, 3), (4096, 3), (4096, 1)), ours, rivals, {tuple(rivals): 10})


_SCALING = """
import json, sys
import opwright as ow, pairwise
from timing import extra_megabytes, forward_and_backward, interleaved

function, count = eval(sys.argv[1], vars(pairwise)), int(sys.argv[2])
def step(points):
    return forward_and_backward(function, pairwise.random(*[(points, 3), (points, 3), (points, 1)][:count]))
small = step(4096)
small()
times, peak = extra_megabytes(lambda: interleaved({"small": small, "large": step(40960)}, rounds=3))
print(json.dumps([peak, times["large"], times["large"] / times["small"]]))
"""


def scaling(_):
    """Each in a process of its own, to read its peak memory."""
    functions = {"ow.chamfer_distance": 2, "ow.op(chamfer)": 2, "ow.op(chamfer_with_amin)": 2, "ow.op(gaussian)": 3}
    functions["lambda x, y, v: ow.gaussian_kernel_product(x, y, v, SIGMA)"] = 3
    results = {}
    for source, count in functions.items():
        command = [sys.executable, "-c", _SCALING, source, str(count)]
        done = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True, check=True)
        results[source] = json.loads(done.stdout.splitlines()[-1])
    rows = [
        [name, f"{mb:.1f} MB", duration(seconds), f"{ratio:.0f}x"] for name, (mb, seconds, ratio) in results.items()
    ]
    show("40,960 points, forward plus backward", ["", "extra peak memory", "time", "over 4,096 points"], rows)
    verdict("extra memory", max(result[0] for result in results.values()), at_most=100, unit=" MB")
    verdict("time for 100 times the pairs", max(result[2] for result in results.values()), at_most=120)


def convolution(_):
    ours = {"@op": ow.op(causal_conv), "@op with unfold": ow.op(causal_conv_with_unfold)}
    rivals = {"eager": causal_conv, "torch.compile": compiled(causal_conv)}
    rivals["torch.compile with unfold"] = torch.compile(causal_conv_with_unfold)
    title = "Depthwise causal convolution and SiLU, 8 x 512 x 1024, 4 taps, forward plus backward"
    compare(title, forward_and_backward, random((8, 512, 1024), (512, 1, 4), (512,)), ours, rivals, {tuple(rivals): 2})


def naive_attention(_):
    rivals = {"eager": attention, "scaled_dot_product_attention": F.scaled_dot_product_attention}
    title = "Attention written naively, 8 heads x 2048 x 64, forward plus backward"
    compare(title, forward_and_backward, random(*[(1, 8, 2048, 64)] * 3), {"@op": ow.op(attention)}, rivals, {})
