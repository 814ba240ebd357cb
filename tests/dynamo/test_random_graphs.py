"""Random mixtures of views, updates, products and operators that no region takes."""

import random

import pytest
import torch
from dynamo.comparison import assert_matches, randn
from fuzz import graphs
from oracle import formula, table

VALUES = table("""
{a} + {b} ~ {a} * {b}.sigmoid() ~ {a}.sin() ~ {a} @ {b} / 4 ~ ({a} @ {b}).tanh() ~ {a}.softmax(0) ~ {a}.clone()
{a} - {b}.mean(1, keepdim=True) ~ {a} * {b}.amax().cos() ~ {a}.flip(1) ~ torch.cat([{a}[3:], {b}[:3]]) ~ {a}.T ~ {a}[:]
{a}.sort(0).values ~ {a} + torch.arange(6) ~ {a}.reshape(4, 9).cos().reshape(6, 6) ~ {a}[2] * {b} ~ {a}.cumsum(1) / 3
({a}.reshape(2, 3, 6) @ {b}).sin().reshape(6, 6) ~ torch.zeros_like({a}) ~ {a}.T.contiguous()
""")
UPDATES = table("""
{a}.mul_(0.5) ~ {a}.add_({b} * 1) ~ {a}.copy_({b}.T + 0) ~ {a}[1].copy_({b}[:, 2] * 1) ~ {a}[:, 2:4].zero_()
{a}.index_add_(0, torch.tensor([4, 1]), {b}[:2] * 1) ~ {a}.T[3:].sin_()
""")


def random_body(seed, has_updates):
    chance, names, lines = random.Random(seed), ["x", "y", "z"], []
    for number in range(14):
        operands = {"a": chance.choice(names), "b": chance.choice(names)}
        if has_updates and chance.random() < 0.3:
            lines.append(chance.choice(UPDATES).format(**operands))
        else:
            lines.append(f"v{number} = {chance.choice(VALUES).format(**operands)}")
            names.append(f"v{number}")
    return "; ".join([*lines, f"{names[-1]}, {', '.join(chance.sample(names[:-1], 2))}"])


@pytest.mark.parametrize("seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 60))])
def test_a_random_graph_computes_what_pytorch_does(seed):
    has_updates = seed % 3 != 0
    text = random_body(seed, has_updates)
    print(text)
    torch.manual_seed(seed)
    assert_matches(formula(text, "x, y, z"), *(randn(6, 6, grad=not has_updates) for _ in "xyz"), left=None)


@pytest.mark.parametrize("count", [5, pytest.param(150, marks=pytest.mark.slow)])
@pytest.mark.thorough
def test_a_sample_of_the_campaign_passes(device, count):
    passed, failure = graphs.search(device, f"sample of {count}", count, shrinks=False)
    assert passed == count, f"{failure[0].source()}\n{failure[1]}\n{failure[0]}"
