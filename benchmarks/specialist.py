"""Work that usually gets a hand-written kernel: small solves, packed weights, nearest neighbours and sampling."""

import torch
import torch.nn.functional as F
from pairwise import compare, keops_squared_distances, random
from timing import duration, forward, forward_and_backward, interleaved, show, verdict

import opwright as ow


def small_solves(_):
    matrices, vectors = random((200_000, 3, 3), (200_000, 3))
    arguments = [(matrices.detach() / 4 + 2 * torch.eye(3).roll(1, 0)).requires_grad_(), vectors]
    ours, rivals = {"@op": ow.op(lambda a, b: torch.linalg.solve(a, b))}, {"torch.linalg.solve": torch.linalg.solve}
    title = "200,000 solves of 3 x 3, forward plus backward"
    compare(title, forward_and_backward, arguments, ours, rivals, {tuple(rivals): 10})


def int4_linear(x, packed, scale):
    w = torch.stack([packed & 15, packed >> 4], -1).view(len(packed), -1, 128).to(x.dtype)
    return F.linear(x, ((w - 8) * scale[..., None]).flatten(1))


def packed_weights(_):
    packed, scale = torch.randint(256, (4096, 2048), dtype=torch.uint8), torch.rand(4096, 32)
    op, dense = ow.op(int4_linear), torch.randn(4096, 4096)
    theirs = torch._convert_weight_to_int4pack_for_cpu(torch.randint(16, (4096, 4096), dtype=torch.int32), 1)
    for rows, targets in ((1, {"dense float32": 4, "int4pack in bfloat16": 1}), (64, {"dense float32": 0.9})):
        x = torch.randn(rows, 4096)
        torch.testing.assert_close(op(x, packed, scale), int4_linear(x, packed, scale), rtol=1e-3, atol=1e-2)
        runs = {"@op": forward(op, [x, packed, scale]), "dense float32": forward(F.linear, [x, dense])}
        if rows == 1:  # PyTorch's kernel is ten times slower in float32
            arguments = [x.bfloat16(), theirs, 128, torch.rand(32, 4096, 2).bfloat16()]
            runs["int4pack in bfloat16"] = forward(torch._weight_int4pack_mm_for_cpu, arguments)
        times = interleaved(runs, seconds=3)
        show(f"int4 layer, {rows} x 4096 x 4096, forward", ["", "time"], [[k, duration(t)] for k, t in times.items()])
        for name, ratio in targets.items():
            verdict(f"@op over {name}", times[name] / times["@op"], at_least=ratio)


def nearest_eight(a, b):
    return (a[:, None] - b).square().sum(-1).topk(8, largest=False).values


def keops_nearest_eight(a, b):
    """KeOps has no gradient for `Kmin`, so this is its documented way: find the neighbours, then gather them."""
    return (a[:, None] - b[keops_squared_distances(a, b).argKmin(8, dim=1)]).square().sum(-1)


def neighbours(_):
    ours = {"@op": ow.op(nearest_eight), "knn": lambda a, b: ow.knn(a, b, 8)[0].square()}
    rivals = {"cdist and topk": lambda a, b: torch.cdist(a, b).topk(8, largest=False).values.square()}
    rivals["KeOps"] = keops_nearest_eight
    title, points = "Eight nearest neighbours, 4096 x 4096 x 3, forward plus backward", random((4096, 3), (4096, 3))
    compare(title, forward_and_backward, points, ours, rivals, {("KeOps",): 4, ("cdist and topk",): 10})


def top_p(logits, p=0.9):
    chances, tokens = logits.softmax(-1).sort(descending=True)
    return tokens.gather(-1, chances.masked_fill(chances.cumsum(-1) - chances > p, 0).multinomial(1))


def sampling(_):
    logits = torch.randn(32, 50_000) * 3
    times = interleaved({"@op": forward(ow.op(top_p), [logits]), "eager": forward(top_p, [logits])}, seconds=3)
    show("Top-p sampling, 32 x 50,000", ["", "time"], [[name, duration(time)] for name, time in times.items()])
    verdict("@op over eager", times["eager"] / times["@op"], at_least=2)
