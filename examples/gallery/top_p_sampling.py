"""Top-p (nucleus) sampling: a token is drawn from the likeliest few, whose chances add up to `p`."""

import torch

import opwright as ow


@ow.op
def top_p_sampling(logits, draws, p=0.9, temperature=0.8):
    """logits: (batch, vocabulary); draws: (batch,), uniform. Gives the tokens and their log-probabilities.

    With the random numbers as an argument, each sequence can have a seed of its own. `kept.multinomial(1)` also works.
    """
    scores, tokens = (logits / temperature).sort(descending=True, stable=True)
    weights = (scores - scores[:, :1].detach()).exp()
    before = (weights.cumsum(-1) - weights).detach()
    is_kept = before <= p * weights.sum(-1, keepdim=True)
    kept = torch.where(is_kept, weights, 0)
    mass = kept.sum(-1, keepdim=True)
    rank = (is_kept & (before <= draws[:, None] * mass)).sum(-1, keepdim=True) - 1
    return tokens.gather(-1, rank)[:, 0], (weights.gather(-1, rank) / mass).log()[:, 0]


def example(batch=32, vocabulary=50_000):
    return (torch.randn(batch, vocabulary) * 5).requires_grad_(), torch.rand(batch)


if __name__ == "__main__":
    ow.check(top_p_sampling, *example())
    print(top_p_sampling.explain(*example()))
