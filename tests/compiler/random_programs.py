"""Seeded random op bodies, for comparing the whole compiler with PyTorch."""

import random

import torch
import torch.nn.functional as F

EXTENTS = [1, 2, 3, 4, 5, 7, 8, 12, 16, 17, 31, 32, 48, 64, 65, 130, 257, 300, 1000, 5000, 20000]


def _dim(rng, x):
    return rng.randrange(x.ndim)


def _dims(rng, x):
    return tuple(rng.sample(range(x.ndim), rng.randint(1, x.ndim)))


# Each gives the text of an expression in `x` and `y`. Sizes are written as shapes, so a body also runs at others.
STEPS = [
    lambda rng, x: rng.choice(
        ["x.sin()", "x.tanh()", "x * x", "x.sigmoid()", "x * 0.5 + 1", "F.silu(x)", "(x * x + 1).log()"]
    ),
    lambda rng, x: rng.choice(["x + y", "x * y", "x - y", "x / (y * y + 1)", "torch.where(y > 0.123, x, y * 2)"]),
    lambda rng, x: rng.choice(["x + y", "x * y"]),
    lambda rng, x: (
        f"x.{rng.choice(['sum', 'mean', 'mean', 'amax', 'logsumexp'])}({_dims(rng, x)}, {rng.random() < 0.7})"
    ),
    lambda rng, x: f"x - x.mean({_dims(rng, x)}, True)",
    lambda rng, x: f"x.{rng.choice(['softmax', 'log_softmax'])}({_dim(rng, x)})",
    lambda rng, x: f"x.{rng.choice(['max', 'min'])}({_dim(rng, x)}, {rng.random() < 0.5}).values",
    lambda rng, x: f"x.permute({rng.sample(range(x.ndim), x.ndim)})",
    lambda rng, x: f"x.flatten({rng.choice([0, max(0, x.ndim - 2)])})",
    lambda rng, x: f"torch.unflatten(x, {_dim(rng, x)}, {rng.choice([(-1, 2), (2, -1), (4, -1), (-1, 16), (3, -1)])})",
    lambda rng, x: "x.reshape(y.shape)",
    lambda rng, x: f"x.unsqueeze({rng.randint(0, x.ndim)})",
    lambda rng, x: f"x[{':, ' * _dim(rng, x)}{rng.choice(['1:', ':-1', '::2', '1::2', '::3', '0', '-1', ':3'])}]",
    lambda rng, x: f"x.flip({_dim(rng, x)})",
    lambda rng, x: f"x.roll({rng.randint(-3, 3)}, {_dim(rng, x)})",
    lambda rng, x: f"torch.{rng.choice(['cat', 'stack'])}([x, y], {rng.choice([-1, _dim(rng, x)])})",
    lambda rng, x: f"torch.mul(*x.chunk(2, {_dim(rng, x)}))",
    lambda rng, x: f"F.pad(x, {tuple(rng.randint(0, 3) for _ in range(2 * rng.randint(1, min(2, x.ndim))))})",
    lambda rng, x: f"x.unfold({_dim(rng, x)}, {rng.choice([2, 3, 5])}, {rng.randint(1, 3)})",
    lambda rng, x: rng.choice(["x @ y.mT", "x.mT @ y", "x @ y"]) + " * 0.1",
    lambda rng, x: "(x[..., None, :] - y[..., None, :, :]).square().mean(-1)",
    lambda rng, x: f"x.index_select({(d := _dim(rng, x))}, torch.arange(11) * 7 % x.shape[{d}])",
    lambda rng, x: f"x.gather({(d := _dim(rng, x))}, (y.detach().abs() * 50 + 0.37).long() % x.shape[{d}])",
    lambda rng, x: f"x.index_add({(d := _dim(rng, x))}, torch.arange(x.shape[{d}]) // 3, y)",
    lambda rng, x: "x.tril()",
]


def laid_out(rng, shape, dtype):
    order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.3 else list(range(len(shape)))
    steps = [rng.choice([1, 2]) if rng.random() < 0.2 else 1 for _ in shape]
    whole = torch.randn([shape[dim] * step + (step - 1) for dim, step in zip(order, steps, strict=True)], dtype=dtype)
    part = whole[tuple(slice(step - 1, None, step) for step in steps)]
    return part.permute([order.index(dim) for dim in range(len(shape))])


def random_program(seed, most_elements=200_000):
    """The source of a function `body`, and a function that makes arguments for it, with some extents changed."""
    rng = random.Random(seed)
    while True:
        extents = rng.choices(EXTENTS, k=rng.randint(1, 4))
        if torch.Size(extents).numel() <= most_elements:
            break
    patterns = [list(range(len(extents)))]
    for _ in range(rng.randint(0, 2)):
        pattern = [dim if rng.random() < 0.75 else None for dim in range(len(extents))]
        patterns.append(pattern[rng.choice([0, 0, rng.randrange(len(extents))]) :])

    def arguments(dtype, growth=0):
        sizes = [extent + growth * 48 * (dim == extents.index(max(extents))) for dim, extent in enumerate(extents)]
        return [laid_out(rng, [1 if d is None else sizes[d] for d in pattern], dtype) for pattern in patterns]

    values = [torch.zeros(argument.shape) for argument in arguments(torch.float32)]
    lines, count = [], rng.randint(2, 9)
    while len(lines) < count:
        first, second = max(rng.randrange(len(values)) for _ in range(3)), rng.randrange(len(values))
        x, y = values[first], values[second]
        if not x.ndim:
            first, x = 0, values[0]
        text = rng.choice(STEPS)(rng, x)
        if (
            "y" in text
            and x.numel() * y.numel() > 4_000_000 * (x.shape[-1] if "None" not in text else 1)
            and x.shape != y.shape
        ):
            continue
        if ("None" in text or "@" in text) and x.numel() * max(y.shape[-2:] or [1]) > 20_000_000:
            continue
        try:
            value = eval(text, {"torch": torch, "F": F, "x": x, "y": y})
        except (RuntimeError, IndexError, TypeError):
            continue
        if 0 < value.numel() <= 10 * most_elements and value.ndim <= 5:
            lines.append(f"x, y = v{first}, v{second}; v{len(values)} = {text}")
            values.append(value)
    results = {len(values) - 1, *rng.sample(range(len(patterns), len(values)), rng.randint(0, 2))}
    header = f"def body({', '.join(f'v{n}' for n in range(len(patterns)))}):"
    return "\n    ".join([header, *lines, f"return {''.join(f'v{n}, ' for n in sorted(results))}"]), arguments


def body_of(source):
    names = {"torch": torch, "F": F}
    exec(source, names)
    return names["body"]
