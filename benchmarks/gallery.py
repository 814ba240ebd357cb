"""The operators of examples/gallery, beside eager PyTorch and `torch.compile`."""

import runpy
from pathlib import Path

import torch
from timing import compiled, duration, forward, geometric_mean, interleaved, show, verdict

FILES = sorted((Path(__file__).parents[1] / "examples" / "gallery").glob("*.py"))


def forward_and_backward(function, arguments):
    """Like `timing.forward_and_backward`, for any number of results."""
    inputs = [argument for argument in arguments if argument.requires_grad]
    results = function(*arguments)
    gradients = [torch.randn_like(result) for result in (results if isinstance(results, tuple) else [results])]
    return lambda: torch.autograd.grad(function(*arguments), inputs, gradients)


def gallery(only):
    rows, ratios = [], []
    for file in FILES:
        if only and file.stem not in only:
            continue
        names = runpy.run_path(str(file))
        op, arguments = names[file.stem], names["example"]()
        rivals = {"ours": op, "eager": op.reference, "compile": compiled(op.reference)}
        rows.append([file.stem])
        for measure in (forward, forward_and_backward):
            times = interleaved({name: measure(function, arguments) for name, function in rivals.items()}, rounds=7)
            rows[-1] += [duration(times["ours"]), *(f"{times[r] / times['ours']:.2f}x" for r in ("eager", "compile"))]
        ratios.append(times["compile"] / times["ours"])
    ratio_columns = ["over eager", "over compile"]
    show("The gallery", ["op", "forward", *ratio_columns, "forward plus backward", *ratio_columns], rows)
    print(f"       geometric mean over torch.compile, forward plus backward: {geometric_mean(ratios):.2f}x")
    verdict("forward plus backward, the worst op over torch.compile", min(ratios), at_least=1)
