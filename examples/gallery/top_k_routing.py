"""The router of a mixture of experts: each token picks its best few, and a loss keeps the experts evenly loaded."""

import torch
import torch.nn.functional as F

import opwright as ow


@ow.op
def top_k_routing(logits, bias, k=4):
    """logits: (tokens, experts); bias: (experts,), which steers the choice and not the gates."""
    scores, count = logits.sigmoid(), logits.shape[1]
    experts = (scores + bias).topk(k).indices
    gates = scores.gather(1, experts)
    load = F.one_hot(experts, count).to(scores.dtype).sum(1).mean(0)
    return gates / gates.sum(1, keepdim=True), experts, count * (load * scores.mean(0)).sum()


def example(tokens=16384, experts=64):
    return torch.randn(tokens, experts, requires_grad=True), torch.randn(experts) / 10


if __name__ == "__main__":
    ow.check(top_k_routing, *example())
    print(top_k_routing.explain(*example()))
