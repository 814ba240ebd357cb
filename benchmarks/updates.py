"""Ops that update their arguments: an optimizer's step, and a write to a key-value cache."""

import runpy
from pathlib import Path

import torch
from timing import duration, interleaved, show, timed, verdict

import opwright as ow

MODELS = {
    "8M parameters": [(2048, 1024)] * 4,
    "200 small tensors": [(64, 32 + n) if n % 2 else (64 + 4 * n,) for n in range(200)],
}


def optimizer(kind, shapes, **options):
    torch.manual_seed(0)
    weights = [torch.randn(shape, requires_grad=True) for shape in shapes]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    return kind(weights, **options)


def adamw(_):
    gallery = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "gallery" / "adamw.py"))
    rows, ratios = [], {}
    for title, shapes in MODELS.items():
        rivals = {
            "ours": optimizer(gallery["AdamW"], shapes),
            "fused": optimizer(torch.optim.AdamW, shapes, fused=True),
            "foreach": optimizer(torch.optim.AdamW, shapes, foreach=True),
        }
        first = {name: timed(rival.step)[1] for name, rival in rivals.items()}
        torch.testing.assert_close(*(rivals[name].param_groups[0]["params"] for name in ("ours", "fused")))
        times = interleaved({name: rival.step for name, rival in rivals.items()}, seconds=4, rounds=15)
        rows.append([title, *map(duration, times.values()), duration(first["ours"])])
        ratios[title] = times["fused"] / times["ours"]
    show("A step of AdamW", ["", "@op", "fused=True", "foreach=True", "the op's first step"], rows)
    for title, ratio in ratios.items():
        verdict(f"{title}, over AdamW(fused=True)", ratio, at_least=1)


def append(keys, values, key, value, position):
    keys.index_copy_(2, position, key)
    values.index_copy_(2, position, value)


def decode(keys, values, key, value, position, query):
    append(keys, values, key, value, position)
    scores = query @ keys.mT * query.shape[-1] ** -0.5
    return scores.masked_fill(torch.arange(keys.shape[2]) > position, -torch.inf).softmax(-1) @ values


def cache(_):
    caches, (key, value, query) = list(torch.randn(2, 1, 16, 4096, 64)), torch.randn(3, 1, 16, 1, 64)
    given, rows = [*caches, key, value, torch.tensor([4000])], []
    for function, arguments in ((append, given), (decode, [*given, query])):
        rivals = {"ours": ow.op(function), "eager": function}
        times = interleaved({name: lambda f=f, arguments=arguments: f(*arguments) for name, f in rivals.items()})
        rows.append([function.__name__, *map(duration, times.values()), f"{times['eager'] / times['ours']:.2f}x"])
    show("One token, and a cache of 16 heads x 4096 x 64", ["", "@op", "eager", "over eager"], rows)
