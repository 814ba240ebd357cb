"""Random Python loops, many of which only nearly repeat, against PyTorch."""

import random

import numpy as np
import pytest
import torch
from oracle import assert_conforms
from torch.testing import assert_close

import opwright as ow
from opwright.ir.interpreter import interpret
from opwright.ir.recurrences import recurrences_in

pytestmark = pytest.mark.filterwarnings("ignore:.*cannot be rolled up")

STEADY = ["x[t]", "rows[t]", "x[-1 - t]", "x[n - 1 - t]", "x[t - 1]", "x[0]", "x[t:t+1][0]", "w[0]", "z[:, t]"]
STEADY += ["ys[-1]", "ys[-2]", "ys[0]", "out[t - 1].clone()", "out[t].clone()", "before[t]", "before[n - 1 - t]"]
UNSTEADY = ["x[t // 2]", "x[min(t, 20)]", "x[t % 3]", "x[t:t+3].sum(0)", "ys[len(ys) // 2]", "x[t - 9]"]
UNSTEADY += ["out.mean(0)", "out[0].clone()", "before[t // 2 * 2]"]
NUMBERS = [
    "0.5",
    "-0.25",
    "(t - 3) / n",
    "t * 0.01",
    "(t % 2)",
    "0.9**t",
    "(t < 9)",
    "1 / (t + 1)",
    "t**0.5",
    "(t - 5) * 0.0",
]
FORMULAS = [
    "({} + {})",
    "({} - {})",
    "({}.sin() * {})",
    "torch.maximum({}, {})",
    "({} @ w + {})",
    "({}.roll(1, 0) + {})",
]
RANGES = ["range(n)", "range(n)", "range(1, n)", "reversed(range(n))", "range(0, n, 2)", "range(n - 2, 0, -1)"]
RESULTS = ["torch.stack(ys[2:])", "torch.stack(ys, 1)", "torch.cat(ys[1:-1], -1)", "torch.stack(ys[::-1])", "ys[-2]"]
RESULTS += ["ys[7]", "out", "a", "b", "y", "torch.stack(ys[::2])", "sum(ys)"]


def random_loop(seed):
    """The source of a body with one or two loops."""
    draw = random.Random(seed)

    def operand():
        return draw.choice(draw.choices([["a", "b"], STEADY, UNSTEADY], [10, 10, 0.7])[0])

    def expression():
        text = draw.choice(FORMULAS).format(operand(), operand())
        text = f"({text} * ({draw.choice(NUMBERS)}) + {operand()})" if draw.random() < 0.4 else text
        return text + ".tanh()"

    def nearly():
        """The same at all steps but one or a few, where one thing may differ."""
        usual = expression()
        if draw.random() < 0.75:
            return usual
        changes = [("a", "b"), ("[t]", "[t - 1]"), (" + ", " - "), ("0.5", "0.5001"), ("[-1]", "[-2]")]
        old, new = draw.choice([(f"({old}", f"({new}") if old == "a" else (old, new) for old, new in changes])
        when = draw.choice(["t == 0", "t == n - 1", "t == 1", f"t == {draw.randrange(40)}", "t % 2", "t > 18"])
        return f"{draw.choice([usual.replace(old, new, 1), expression()])} if {when} else {usual}"

    lines = ["n, rows, z = x.shape[0], x.unbind(), x.cos().transpose(0, 1)", "before = [row * 2 for row in rows]"]
    lines += [f"a, b = h, {draw.choice(['h', 'x[0]', 'torch.zeros_like(h)'])}", "out, ys = x * 0.5, [h, -h]"]
    for number in range(draw.choice([1, 1, 2])):
        if number:
            lines += ["before, ys = (ys[2:] * 3)[:n], [a, b]"]
        step = [f"y = {nearly()}", draw.choice([f"a, b = {nearly()}, a", f"a = {nearly()}", "a = y"])]
        step += draw.sample([f"b = {nearly()}", "out[t] = y", "out[t] += a", "out[t, 0] = b[1]"], draw.randrange(3))
        step.insert(draw.randrange(1, len(step) + 1), f"ys.append({draw.choice('aby')})")
        lines += [f"for t in {draw.choice(RANGES)}:", *(f"    {line}" for line in step)]
    lines += [f"return [{', '.join(draw.sample(RESULTS, 3))}]"]
    return "def body(x, h, w):\n" + "".join(f"    {line}\n" for line in lines)


def case(seed):
    namespace, generator = {"torch": torch}, torch.Generator().manual_seed(seed)
    exec(random_loop(seed), namespace)
    shapes = (random.Random(seed).choice([24, 37, 44]), 2, 3), (2, 3), (3, 3)
    return namespace["body"], [torch.randn(shape, generator=generator, dtype=torch.float64) / 2 for shape in shapes]


def count_rolled(seeds):
    rolled = 0
    for seed in seeds:
        body, args = case(seed)
        instance = ow.op(body)._resolve(args, {}).instance
        results = interpret(instance.program, [tensor.numpy() for tensor in args], instance.values)
        ours = [torch.tensor(np.array(result)) for result in results]
        assert_close(ours, body(*args), rtol=1e-9, atol=1e-9, msg=f"seed {seed}\n{random_loop(seed)}")
        rolled += bool(recurrences_in(instance.program.definitions))
    return rolled


def test_random_loops_have_pytorchs_values():
    assert count_rolled(range(10)) >= 2


@pytest.mark.thorough
def test_many_random_loops_have_pytorchs_values():
    assert count_rolled(range(10, 100)) >= 30


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(40))
def test_random_loops_have_pytorchs_gradients(seed):
    body, args = case(seed)
    assert_conforms(body, *args)
