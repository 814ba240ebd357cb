"""The generalised Jensen-Shannon divergence between a student and a teacher, for distillation."""

import torch
import torch.nn.functional as F

import opwright as ow


@ow.op
def jensen_shannon(student, teacher, beta=0.5, temperature=2.0):
    """student, teacher: logits of shape (tokens, vocabulary). No tensor of probabilities is ever stored."""
    log_q, log_p = (F.log_softmax(logits / temperature, -1) for logits in (student, teacher))
    p, q = log_p.exp(), log_q.exp()
    log_mixture = torch.log(beta * p + (1 - beta) * q)
    return (beta * p * (log_p - log_mixture) + (1 - beta) * q * (log_q - log_mixture)).sum(-1).mean()


def example(tokens=256, vocabulary=16000):
    return torch.randn(tokens, vocabulary, requires_grad=True), torch.randn(tokens, vocabulary)


if __name__ == "__main__":
    ow.check(jensen_shannon, *example())
    print(jensen_shannon.explain(*example()))
