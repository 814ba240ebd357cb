"""The operators of examples/gallery, beside eager PyTorch and `torch.compile`."""

import multiprocessing
import runpy
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from pathlib import Path

import torch
from timing import compiled, duration, forward, geometric_mean, interleaved, show, verdict

GALLERY = Path(__file__).parents[1] / "examples" / "gallery"
FILES = [file for file in sorted(GALLERY.glob("*.py")) if file.stem != "adamw"]  # which has a section of its own


def forward_and_backward(function, arguments):
    """Like `timing.forward_and_backward`, for any number of results."""
    inputs = [argument for argument in arguments if argument.requires_grad]

    def floats():
        results = function(*arguments)
        return [r for r in (results if isinstance(results, tuple) else [results]) if r.is_floating_point()]

    gradients = [torch.randn_like(result) for result in floats()]
    return lambda: torch.autograd.grad(floats(), inputs, gradients)


def times_of(file, compiles_backward):
    names = runpy.run_path(str(file))
    op, arguments = names[file.stem], names["example"]()
    rivals = {"ours": op, "eager": op.reference, "compile": compiled(op.reference)}
    first = interleaved({name: forward(function, arguments) for name, function in rivals.items()}, rounds=7)
    if not compiles_backward:
        del rivals["compile"]
    return first, interleaved({name: forward_and_backward(f, arguments) for name, f in rivals.items()}, rounds=7)


def in_a_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def gallery(only):
    rows, ratios = [], []
    for file in (file for file in FILES if not only or file.stem in only):
        try:
            measured = in_a_new_process(times_of, file, True)
        except BrokenProcessPool:  # Inductor's backward of the correlation volume writes outside its memory
            measured = in_a_new_process(times_of, file, False)
        rows.append([file.stem])
        for times in measured:
            rows[-1].append(duration(times["ours"]))
            rows[-1] += [f"{times[r] / times['ours']:.2f}x" if r in times else "crashed" for r in ("eager", "compile")]
        ratios += [times["compile"] / times["ours"]] if "compile" in times else []
    ratio_columns = ["over eager", "over compile"]
    show("The gallery", ["op", "forward", *ratio_columns, "forward plus backward", *ratio_columns], rows)
    if ratios:
        print(f"       geometric mean over torch.compile, forward plus backward: {geometric_mean(ratios):.2f}x")
        verdict("forward plus backward, the worst op over torch.compile", min(ratios), at_least=1)
