"""Work that usually gets a hand-written kernel: small solves, packed weights, nearest neighbours and sampling."""

import torch
import torch.nn.functional as F
from pairwise import compare, random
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
