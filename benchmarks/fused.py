"""Pointwise and row operators, forward plus backward, beside eager PyTorch and `torch.compile`."""

import os
from unittest import mock

import torch
from fused_cases import cases
from timing import compiled, duration, forward, forward_and_backward, geometric_mean, interleaved, show, verdict

import opwright as ow


def least_bytes(function, arguments):
    """Forward reads the inputs and writes the result. Backward reads both again, and writes the gradients."""
    tensors = [argument for argument in arguments if isinstance(argument, torch.Tensor)]
    return 2 * function(*arguments).nbytes + sum((2 + tensor.requires_grad) * tensor.nbytes for tensor in tensors)


def without_huge_pages(function, arguments):
    """The setting is read when an op first meets a shape, so this is an op of its own."""
    with mock.patch.dict(os.environ, OPWRIGHT_HUGE_PAGES="0"):
        run = forward_and_backward(ow.op(function), arguments)
        run()
    return run


def throughput(side, only, ablate):
    source, copy = torch.randn(side, side), torch.empty(side, side)
    rows, ratios, plain_ratios = [], [], []
    for function, arguments in cases(side, side):
        if only and function.__name__ not in only:
            continue
        rivals = {
            "ours": forward_and_backward(ow.op(function), arguments),
            "eager": forward_and_backward(function, arguments),
            "compile": forward_and_backward(compiled(function), arguments),
            "copy": lambda: copy.copy_(source),
        }
        if ablate:
            rivals["small pages"] = without_huge_pages(function, arguments)
        times = interleaved(rivals, seconds=2.0)
        ratios.append(times["compile"] / times["ours"])
        share = (least_bytes(function, arguments) / times["ours"]) / (2 * source.nbytes / times["copy"])
        row = [function.__name__, *(duration(times[name]) for name in ("ours", "eager", "compile"))]
        row += [f"{times['eager'] / times['ours']:.2f}x", f"{ratios[-1]:.2f}x", f"{share:.0%}"]
        if ablate:
            plain_ratios.append(times["compile"] / times["small pages"])
            row.append(f"{plain_ratios[-1]:.2f}x")
        rows.append(row)
    columns = ["op", "Opwright", "eager", "torch.compile", "over eager", "over compile", "of copy bandwidth"]
    show(f"{side} x {side}, forward plus backward", columns + ["without huge pages"] * ablate, rows)
    return ratios, plain_ratios


def one_million(only):
    ratios, _ = throughput(1024, only, ablate=False)
    verdict("1M elements, geometric mean over torch.compile", geometric_mean(ratios), at_least=1.5)
    verdict("1M elements, the worst op", min(ratios), at_least=0.95)


def sixteen_million(only):
    ratios, plain_ratios = throughput(4096, only, ablate=True)
    verdict("16M elements, geometric mean over torch.compile", geometric_mean(ratios), at_least=2)
    print(f"       without huge pages: {geometric_mean(plain_ratios):.2f}x")


def overhead(only):
    x = torch.randn(1024)
    rows, calls, steps = [], [], []
    for function, arguments in cases(8, 128):
        if only and function.__name__ not in only:
            continue
        rivals = {
            "relu": forward(torch.relu, [x]),
            "forward": forward(ow.op(function), arguments),
            "ours": forward_and_backward(ow.op(function), arguments),
            "eager": forward_and_backward(function, arguments),
            "compile": forward_and_backward(compiled(function), arguments),
        }
        times = interleaved(rivals, rounds=21)
        calls.append(times["forward"] / times["relu"])
        steps.append(times["ours"] / times["compile"])
        row = [function.__name__, duration(times["forward"]), f"{calls[-1]:.2f}x"]
        rows.append([*row, *(duration(times[name]) for name in ("ours", "eager", "compile")), f"{steps[-1]:.2f}x"])
    columns = ["op", "forward", "of torch.relu", "forward plus backward", "eager", "torch.compile", "of compile"]
    show("1,024 elements", columns, rows)
    verdict("forward without grad, the worst op's time over torch.relu's", max(calls), at_most=4)
    verdict("forward plus backward, the worst op's time over torch.compile's", max(steps), at_most=0.5)
