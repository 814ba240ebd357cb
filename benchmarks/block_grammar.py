"""Random blocks of 2 to 6 layers, as Python source. A seed means the same block on every machine."""

import linecache
import math
import random
from dataclasses import dataclass

import torch
import torch.nn.functional as F

# A nominal two-core machine. Blocks are sized by it and not by a clock, so that sizes do not depend on the machine.
FLOPS, ELEMENTS_PER_SECOND = 1.2e11, 6e8
SHORTEST, LONGEST = 3e-3, 0.2
MOST_ELEMENTS = 2**25  # of any one tensor, which bounds eager's memory

WIDTHS = 16, 32, 48, 64, 96, 100, 128, 192, 256, 384, 512, 768, 1024
CHANNELS = 8, 16, 24, 32, 48, 64, 96, 128, 256
SIDES = {1: (64, 100, 128, 256, 500, 1024, 4096), 2: (14, 16, 28, 32, 56, 64, 112, 128), 3: (8, 12, 16, 24, 32)}
ACTIVATIONS = (
    *("x.relu()", "F.relu(x)", "F.gelu(x)", "F.gelu(x, approximate='tanh')", "F.silu(x)", "x.tanh()", "x.sigmoid()"),
    *("F.leaky_relu(x, 0.1)", "F.elu(x)", "F.softplus(x)", "F.mish(x)", "F.hardswish(x)", "x.clamp(-1, 1)"),
)


@dataclass(frozen=True)
class Argument:
    shape: tuple[int, ...]
    scale: float = 1.0
    mean: float = 0.0
    index_below: int | None = None

    def draw(self, generator):
        if self.index_below:
            return torch.randint(self.index_below, self.shape, generator=generator)
        return (torch.randn(self.shape, generator=generator) * self.scale + self.mean).requires_grad_()


class Block:
    """Each method adds a layer that rebinds `x`, or returns False if none fits. No draw depends on the batch."""

    def __init__(self, seed, batch):
        self.random = random.Random(seed)
        self.pick = self.random.choice
        self.lines, self.layers, self.seconds, self.largest = [], [], 0.0, 0
        family = self.pick(["rows", "rows", "graph", "graph", "tokens", "tokens", 1, 2, 2, 2, 2, 3])
        self.is_image = family in SIDES
        if self.is_image:
            self.shape = (batch, self.pick((3, 3, *CHANNELS[:-1])), *[self.pick(SIDES[family])] * family)
            main = [self.convolution]
            rest = [self.convolution, self.norm, self.pool] * 2 + [self.residual]
        else:
            tokens = [self.pick([32, 50, 64, 128, 197, 256, 512, 1024])] * (family == "tokens")
            self.shape = (batch, *tokens, self.pick((3, *WIDTHS)))
            main = [self.gather, self.pairwise, self.linear] if family == "graph" else [self.linear]
            rest = [self.linear, self.linear, self.norm, self.residual, self.pairwise]
            rest += [self.gather, self.scatter, self.scatter] * (family == "graph")
        self.arguments = {"x": Argument(self.shape)}
        count = self.random.randint(2, 6)
        while len(self.layers) < count:
            options = [*rest, *[self.activation] * 4, self.softmax] if self.layers else main
            layer = self.reduction if len(self.layers) == count - 1 and self.chance(0.4) else self.pick(options)
            is_repeat = self.layers[-1:] == [layer.__name__] and layer not in main
            if not is_repeat and layer() is not False:
                self.layers.append(layer.__name__)

    @property
    def source(self):
        return "\n    ".join([f"def block({', '.join(self.arguments)}):", *self.lines, "return x\n"])

    def chance(self, probability):
        return self.random.random() < probability

    def argument(self, prefix, *shape, **distribution):
        name = f"{prefix}{len(self.arguments)}"
        self.arguments[name] = Argument(shape, **distribution)
        self.seconds += math.prod(shape) / ELEMENTS_PER_SECOND
        return name

    def assign(self, expression, shape=None, passes=1.0, products=0, temporary=0):
        """`passes` over the largest tensor, and `products` multiply-adds forward, which backward does twice more."""
        elements = max(math.prod(self.shape), math.prod(shape or self.shape), temporary)
        self.seconds += passes * elements / ELEMENTS_PER_SECOND + 6 * products / FLOPS
        self.largest, self.shape = max(self.largest, elements), shape or self.shape
        self.lines.append(f"x = {expression}")

    def linear(self, width=None):
        before, after = self.shape[-1], width or self.pick(WIDTHS)
        if self.chance(0.5):
            call = f"x @ {self.argument('w', before, after, scale=before**-0.5)}"
        else:
            weight = self.argument("w", after, before, scale=before**-0.5)
            call = f"F.linear(x, {weight}, {self.argument('b', after, scale=0.1)})"
        self.assign(call, (*self.shape[:-1], after), products=math.prod(self.shape) * after)

    def convolution(self, keeps_shape=False):
        batch, before, *sides = self.shape
        rank, after = len(sides), before if keeps_shape else self.pick(CHANNELS)
        kinds = ["plain"] * 3 + ["dilated", "grouped", "depthwise"] + ["strided", "transposed"] * (not keeps_shape)
        kind, size = self.pick(kinds), self.pick([1, 3, 3, 3, 5] + [7] * (rank < 3))
        stride, dilation, groups = 2 if kind == "strided" else 1, self.pick([2, 3]) if kind == "dilated" else 1, 1
        if kind == "depthwise":
            after, groups, size = before, before, max(size, 3)
        elif kind == "grouped":
            groups = math.gcd(before, after, self.pick([2, 4, 8]))
        padding = dilation * (size // 2)
        if kind == "transposed":
            size, stride, padding = self.pick([(2, 2, 0), (3, 1, 1), (3, 2, 1), (4, 2, 1)])
            new = [(side - 1) * stride - 2 * padding + size for side in sides]
            name, channels, places = f"conv_transpose{rank}d", (before, after), sides
        else:
            padding *= keeps_shape or min(sides) <= 4 * padding or self.chance(0.7)
            new = [(side + 2 * padding - dilation * (size - 1) - 1) // stride + 1 for side in sides]
            name, channels, places = f"conv{rank}d", (after, before // groups), new
        terms = before // groups * size**rank
        operands = ["x", self.argument("w", *channels, *[size] * rank, scale=terms**-0.5)]
        operands += [self.argument("b", after, scale=0.1)] if self.chance(0.5) else []
        settings = {"stride": (stride, 1), "padding": (padding, 0), "dilation": (dilation, 1), "groups": (groups, 1)}
        operands += [f"{key}={value}" for key, (value, default) in settings.items() if value != default]
        # Few channels in a group leave part of each vector idle.
        products = batch * math.prod(places) * after * max(before // groups, 6) * size**rank
        self.assign(f"F.{name}({', '.join(operands)})", (batch, after, *new), passes=2, products=products)

    def activation(self):
        self.assign(self.pick(ACTIVATIONS))

    def softmax(self):
        self.assign(f"x.{self.pick(['softmax', 'log_softmax'])}({1 if self.is_image else -1})", passes=1.5)

    def residual(self):
        self.lines.append("skip = x")
        if self.is_image:
            self.convolution(keeps_shape=True)
        else:
            width = self.shape[-1]
            if self.chance(0.5):
                self.linear()
                self.activation()
            self.linear(width)
        self.assign(self.pick(["x + skip", "(x + skip).relu()", "skip + F.gelu(x)", "skip * x.sigmoid()"]))

    def norm(self):
        kinds = ["batch", "group", "instance", "layer"] if self.is_image else ["layer", "layer", "batch"]
        kind = self.pick(kinds if self.is_image or len(self.shape) == 2 else ["layer"])
        if self.is_image and min(self.shape[2:]) < 3:
            return False
        width = self.shape[-1 if kind == "layer" else 1]
        affine = f"weight={self.argument('g', width, scale=0.1, mean=1)}, bias={self.argument('b', width, scale=0.1)}"
        calls = {
            "batch": f"F.batch_norm(x, None, None, {affine}, training=True)",
            "group": f"F.group_norm(x, {math.gcd(width, self.pick([1, 4, 8, 32]))}, {affine})",
            "instance": f"F.instance_norm(x, {affine})",
            "layer": f"F.layer_norm(x, ({width},), {affine})",
        }
        return self.assign(calls[kind], passes=1.5)

    def pool(self):
        sides, kind = self.shape[2:], self.pick(["max", "max", "avg"])
        if min(sides) < 4:
            return False
        if self.chance(0.25):
            side = self.pick([side for side in (1, 2, 4, 7) if side < min(sides)])
            call, new = f"F.adaptive_{kind}_pool{len(sides)}d(x, {side})", [side] * len(sides)
        else:
            size, stride, padding = self.pick([(2, 2, 0), (2, 2, 0), (4, 4, 0), (3, 2, 1), (3, 2, 0), (3, 1, 1)])
            call = f"F.{kind}_pool{len(sides)}d(x, {size}, {stride}, {padding})"
            new = [(side + 2 * padding - size) // stride + 1 for side in sides]
        return self.assign(call, (*self.shape[:2], *new), passes=3)

    def gather(self):
        rows, width = self.shape
        count = rows * self.pick([1, 2, 4, 8])
        index = self.argument("index", count, index_below=rows)
        if self.chance(0.4):
            call = f"x[{index}] {self.pick('-*+')} x[{self.argument('index', count, index_below=rows)}]"
        else:
            call = self.pick([f"x[{index}]", f"x.index_select(0, {index})", f"F.embedding({index}, x)"])
        self.assign(call, (count, width), passes=3)

    def scatter(self):
        rows, width = self.shape
        count = max(2, rows // self.pick([1, 2, 8, 32]))
        index, zeros = self.argument("index", rows, index_below=count), f"x.new_zeros({count}, {width})"
        operands = f"0, {index}[:, None].expand_as(x), x"
        calls = [(f"index_add(0, {index}, x)", 1.5)] * 2 + [(f"scatter_add({operands})", 2)]
        calls += [(f"scatter_reduce({operands}, '{name}', include_self=False)", 6) for name in ("amax", "mean")]
        call, passes = self.pick(calls)
        self.assign(f"{zeros}.{call}", (count, width), passes)

    def pairwise(self):
        *rows, width = self.shape
        if len(rows) == 2 and self.chance(0.6):
            count, call = rows[1], f"(x @ x.mT * {width**-0.5:.4f}).softmax(-1) @ x"
            pairs = math.prod(rows) * count
            return self.assign(call, passes=3, products=2 * pairs * width, temporary=pairs)
        count = self.pick([16, 32, 64, 128, 256, 512, 1024])
        centres, pairs = self.argument("c", count, width), math.prod(rows) * count
        if width > 64 or self.chance(0.3):
            call = self.pick([f"(x @ {centres}.T / {width}).tanh()", f"(x @ {centres}.T / {width} + 1) ** 2"])
            return self.assign(call, (*rows, count), passes=3, products=pairs * width)
        difference = f"(x[..., None, :] - {centres})"
        calls = [f"(-{difference}.square().mean(-1)).exp()", f"{difference}.abs().mean(-1)"]
        calls += [f"1 / (1 + {difference}.square().sum(-1))"]
        return self.assign(self.pick(calls), (*rows, count), passes=3, temporary=pairs * width)

    def reduction(self):
        calls = ["x.mean()", "x.square().mean()", "x.sum(1)", "x.mean(1)", "x.amax(1)", "x.logsumexp(1)", "x.mean(0)"]
        calls += [f"x.mean({tuple(range(2, len(self.shape)))})", "x.flatten(2).amax(2)"] * 2 * self.is_image
        self.assign(self.pick(calls))


def sized_block(seed):
    """The first block of this seed for which some batch gives the time drawn, log-uniformly, for the seed."""
    draws = random.Random(seed)
    seconds = SHORTEST * (LONGEST / SHORTEST) ** draws.random()
    while True:
        structure = draws.getrandbits(64)
        small, large = Block(structure, 64), Block(structure, 128)
        batch = round(64 + 64 * (seconds - small.seconds) / (large.seconds - small.seconds))
        if batch < (16 if len(small.arguments["x"].shape) == 2 else 2):
            continue
        if draws.random() < 0.7:  # most people choose round numbers
            step = 1 << max(0, batch.bit_length() - 2)
            batch = round(batch / step) * step
        block = Block(structure, batch)
        if batch <= (200_000 if len(block.arguments["x"].shape) == 2 else 256) and block.largest <= MOST_ELEMENTS:
            return block


def block_for(seed):
    """(source, body, arguments). The floating-point arguments require gradients."""
    block, filename, names = sized_block(seed), f"<block {seed}>", {"torch": torch, "F": F}
    linecache.cache[filename] = len(block.source), None, block.source.splitlines(keepends=True), filename
    exec(compile(block.source, filename, "exec"), names)
    generator = torch.Generator().manual_seed(seed)
    return block.source, names["block"], [argument.draw(generator) for argument in block.arguments.values()]
