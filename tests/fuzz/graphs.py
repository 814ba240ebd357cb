"""Random functions for the `torch.compile` back end, each called several times with its inputs placed differently.

A function mixes views, updates in place, casts, ops, autocast, checkpoints and random draws. Its results, its gradients
and every byte of its inputs' memory are compared with eager PyTorch's on the CPU, in the same dtypes.
"""

import random
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from oracle import table
from torch.utils.checkpoint import checkpoint

import opwright as ow

SIDE = 4
_MEMORY = 96  # elements, which hold three separate inputs of any of these layouts
_STRIDES = [(SIDE, 1), (SIDE, 1), (1, SIDE), (2 * SIDE, 2), (2 * SIDE, 1)]
_INPUTS = ("x", "y", "z")

# Each step of these is rounded correctly, so a function of these alone must give eager PyTorch's bits.
_EXACT = table("""
{a} + {b} ~ {a} - {b} ~ {a} * {b} ~ {a} * 1.5 ~ {a}.clone() ~ {a}.T ~ {a}[:] ~ {a}.flip(1) ~ {a}[2] * {b} ~ {a}.relu()
({a} + {b}) - {a} ~ ({a} * {b}).amax(1, keepdim=True) + {b} ~ ({a} * {b}).max().to({a}.dtype) * {a}
({a} + {b}).amin(0) * {b} ~ {a}.masked_fill({a} * {b} == ({a} * {b}).amax(0), 2)
torch.where({a} * {b} > {b}, {a}, {b}) ~ torch.maximum({a}, {b}) ~ torch.cat([{a}[2:], {b}[:2]]) ~ {a}.cummax(0).values
{a}.bfloat16() ~ {a}.half() ~ {a}.float() ~ {a}.masked_fill({b} > 0, n) ~ {a}.reshape(2, 8).abs().reshape(4, 4)
larger({a}, {b}.to({a}.dtype)) ~ {a}.T.contiguous()
""")
_INEXACT = table("""
{a} @ {b}.to({a}.dtype) / 4 ~ F.gelu({a} @ {b}.to({a}.dtype)).amax(1) + {b} ~ {a}.softmax(0) ~ {a}.sin() ~ {a}.tanh()
{a} - {b}.mean(1, keepdim=True) ~ ({a} * {b}).sum(0).amax() * {a} / 4 ~ {a}.cumsum(1) / 2 ~ {a} * {b}.sigmoid()
F.linear({a}, {b}.to({a}.dtype), {a}[0]) / 4 ~ heaviest_row({a} * {b}) * {a} / 4 ~ {a}.log_softmax(1).amax(0) + {b}
""")
_UPDATES = table("""
{a}.mul_(1.5) ~ {a}.add_({b} * 1) ~ {a}.copy_({a} + {b}) ~ {a}.copy_({b}.T + 0) ~ {a}[1].copy_({b}[:, 2] * 1)
{a}[:, 1:3].zero_() ~ {a}.T[2:].neg_() ~ {a}.sub_({a} * {b}) ~ {a}.masked_fill_({b} > 0, n)
{a}.index_copy_(0, torch.tensor([3], device={a}.device), {b}[:1].to({a}.dtype) * 1)
""")
_DRAWS = table("""
torch.rand_like({a}) ~ torch.randn_like({a}) ~ F.dropout(torch.ones_like({a}), 0.5) ~ coins({a}.detach())
torch.empty_like({a}).uniform_(-1, 1) ~ torch.randint_like({a}, 1, 9) ~ torch.full_like({a}, 0.5).bernoulli()
torch.randperm(16, device={a}.device).view(4, 4).to({a}.dtype) / 8
""")
_OPS = {
    "larger": ow.op(lambda a, b: torch.where(a > b, a, b)),
    "heaviest_row": ow.op(lambda a: a.float().sum(1).amax().to(a.dtype)),
    "coins": ow.op(lambda a: F.dropout(torch.ones_like(a), 0.5)),
}


@dataclass(frozen=True)
class Step:
    """Assigns `formula` to `name`, or is an update if it has no name. A `draw` is first made, and named `r`."""

    name: str
    formula: str
    operands: tuple[str, ...]
    draw: str = ""
    is_checkpointed: bool = False
    is_autocast: bool = False

    def lines(self, replays):
        """The reference `replays` the numbers that the compiled function drew and returned."""
        formula, draw = (text.format(a="a", b="b") for text in (self.formula, self.draw))
        body = [f"r = {f'drawn[{self.name!r}]' if replays else draw}", f"return {formula}, r.detach()"]
        body = body if draw else [f"return {formula}"]
        call = "checkpoint(step, {}, use_reentrant=False)" if self.is_checkpointed else "step({})"
        call = call.format(", ".join(self.operands))
        call = f"{self.name}, drawn[{self.name!r}] = {call}" if draw else f"{self.name or '_'} = {call}"
        call = f"with torch.autocast(device, torch.bfloat16): {call}" if self.is_autocast else call
        return [f"def step(a, b): {'; '.join(body)}", call]


@dataclass(frozen=True)
class Placement:
    memory: int  # which of three buffers
    offset: int
    is_negated: bool = False  # lazily


@dataclass(frozen=True)
class Graph:
    seed: str
    steps: tuple[Step, ...]
    results: tuple[str, ...]
    dtype: torch.dtype
    strides: tuple[tuple[int, int], ...]
    calls: tuple[tuple[Placement, ...], ...]
    trains: bool
    is_dynamic: bool
    frozen: int | None = None  # the buffer that needs no gradient

    def source(self, replays=False):
        lines = [line for step in self.steps for line in step.lines(replays)]
        lines = ["drawn = dict(drawn)", *lines, f"return [{', '.join(self.results)}], drawn"]
        return "\n    ".join(["def function(x, y, z, n, drawn):", *lines])

    def function(self, device, replays=False, has_ops=True):
        ops = {name: op if has_ops and not replays else op.reference for name, op in _OPS.items()}
        names = {"torch": torch, "F": F, "checkpoint": checkpoint, "device": device, **ops}
        exec(self.source(replays), names)
        return names["function"]

    @property
    def tolerance(self):
        """Of gradients and of inexact results, as a share of the largest."""
        is_half = any(step.is_autocast or "half" in step.formula or "bfloat" in step.formula for step in self.steps)
        return 0.04 if is_half or self.dtype.itemsize == 2 else 1e-4

    @property
    def is_exact(self):
        return not any(formula in step.formula for step in self.steps for formula in _INEXACT)


def graph_of(seed):
    chance = random.Random(seed)
    values = _EXACT if chance.random() < 0.5 else _EXACT + 2 * _INEXACT
    updates, draws, checkpoints, autocasts = (chance.choice([0, share]) for share in (0.4, 0.25, 0.5, 0.5))
    trains = chance.random() < (0.35 if updates else 0.9)
    names, steps = list(_INPUTS), []
    for number in range(chance.randint(2, 6)):
        operands = (chance.choice(names[-3:]), chance.choice(names))
        if chance.random() < updates:
            steps.append(Step("", chance.choice(_UPDATES), operands[::-1]))
            continue
        formula, draw = chance.choice(values), chance.choice(_DRAWS) if chance.random() < draws else ""
        formula = f"({formula}) * r" if draw else formula
        settings = chance.random() < checkpoints, chance.random() < autocasts
        steps.append(Step(f"v{number}", formula, operands, draw, *settings))
        names.append(f"v{number}")

    def placements():
        if chance.random() < 0.4 or not updates:
            return tuple(Placement(n, chance.choice([0, 3]), chance.random() < 0.04) for n in range(3))
        return tuple(Placement(chance.choice([0, 0, 1]), chance.choice([0, 1, 4, 16, 32, 64])) for _ in _INPUTS)

    return Graph(
        seed,
        tuple(steps),
        tuple(dict.fromkeys([names[-1], chance.choice(names)])),
        chance.choice([torch.float32, torch.float32, torch.bfloat16, torch.bfloat16, torch.float16]),
        tuple(chance.choice(_STRIDES) for _ in _INPUTS),
        tuple(placements() for _ in range(4 if updates else 2)),
        trains,
        chance.random() < 0.08,
        chance.choice([None, 1, 2]) if updates else None,
    )


def _observed(graph, function, call, device, drawn):
    """By name, the results, the memory under the inputs, and the gradient of that memory. Also the numbers drawn."""
    numbers = torch.Generator().manual_seed(random.Random(f"{graph.seed}.{call}").getrandbits(32))
    leaves = [torch.randn(_MEMORY, generator=numbers).to(device, graph.dtype) for _ in _INPUTS]
    memories = [leaf.requires_grad_(graph.trains and n != graph.frozen).clone() for n, leaf in enumerate(leaves)]
    inputs = []
    for place, strides in zip(graph.calls[call], graph.strides, strict=True):
        view = memories[place.memory].as_strided((SIDE, SIDE), strides, place.offset)
        inputs.append(view._neg_view() if place.is_negated else view)
    results, drawn = function(*inputs, 3, drawn)
    seen = {f"result {name}": result for name, result in zip(graph.results, results, strict=True)}
    seen |= {f"memory {n}": memory for n, memory in enumerate(memories)}
    if graph.trains:
        live = [tensor for tensor in seen.values() if tensor.requires_grad]
        weights = [torch.randn(tensor.shape, generator=numbers).to(tensor) for tensor in live]
        gradients = torch.autograd.grad(live, [leaf for leaf in leaves if leaf.requires_grad], weights)
        seen |= {f"gradient {n}": gradient for n, gradient in enumerate(gradients)}
    return tuple({name: tensor.detach().cpu() for name, tensor in found.items()} for found in (seen, drawn))


def faults_of(graph, device="cpu"):
    """None if eager PyTorch refuses every call, as it does an update of a tensor that backward needs."""
    torch.compiler.reset()
    torch.manual_seed(0)
    fast = torch.compile(graph.function(device), backend="opwright", fullgraph=True, dynamic=graph.is_dynamic)
    reference, faults, is_valid = graph.function("cpu", replays=True), [], False
    for call in range(len(graph.calls)):
        try:
            _observed(graph, graph.function("cpu"), call, "cpu", {})
        except RuntimeError:
            continue
        try:
            got, drawn = _observed(graph, fast, call, device, {})
        except Exception as error:
            if _fails_in_capture(graph, call, device, error) or _fails_in_tracing(graph, call, device, error):
                continue
            return [f"call {call} raised {type(error).__name__}: {str(error)[:600]}"]
        is_valid = True
        wanted, _ = _observed(graph, reference, call, "cpu", drawn)
        faults += [f"call {call}, {name}: {text}" for name in wanted if (text := _fault(graph, name, got, wanted))]
        fine = [tuple(tensor.flatten().tolist()) for tensor in drawn.values() if len(tensor.unique()) > 2]
        faults += [f"call {call}: two draws gave the same numbers"] * (len(set(fine)) < len(fine))
    return faults if is_valid else None


def _fails_in_capture(graph, call, device, error):
    """Whether Dynamo raises the same without any of Opwright, as it does for a view whose base gains a gradient."""
    captured = []
    bare = torch.compile(
        graph.function(device, has_ops=False),
        backend=lambda module, inputs: captured.append(module) or module,
        fullgraph=True,
        dynamic=graph.is_dynamic,
    )
    try:
        _observed(graph, bare, call, device, {})
    except Exception as again:
        return not captured and str(again) == str(error)
    return False


def _fails_in_tracing(graph, call, device, error):
    """Whether AOTAutograd raises the same without Opwright, as it does for an update of what a checkpoint saves."""
    if not isinstance(error, torch._dynamo.exc.BackendCompilerFailed):
        return False
    function = graph.function(device, has_ops=False)
    bare = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=graph.is_dynamic)
    try:
        _observed(graph, bare, call, device, {})
    except Exception as again:
        return str(getattr(again, "inner_exception", "")) == str(error.inner_exception)
    return False


def _fault(graph, name, got, wanted):
    a, b = got[name], wanted[name]
    is_exact = graph.is_exact and not name.startswith("gradient")
    allowed = 0 if is_exact else graph.tolerance * max(1, b.nan_to_num(0, 0, 0).abs().max().item())
    try:
        torch.testing.assert_close(a, b, atol=allowed, rtol=0, equal_nan=True)
    except AssertionError as error:
        return " ".join(str(error).split())
    return None


def shrunk(graph, device):
    """With every step dropped that the failure can do without. Its users take its first operand."""
    for position in reversed(range(len(graph.steps))):
        gone, rest = graph.steps[position], graph.steps[:position] + graph.steps[position + 1 :]

        def renamed(names, gone=gone):
            return tuple(gone.operands[0] if name == gone.name else name for name in names)

        steps = tuple(replace(step, operands=renamed(step.operands)) for step in rest)
        smaller = replace(graph, steps=steps, results=tuple(dict.fromkeys(renamed(graph.results))))
        graph = smaller if faults_of(smaller, device) else graph
    return graph


def search(device, seed, count, shrinks=True):
    """How many graphs passed, and the first that failed, with its faults, or None."""
    if device == "ocl":
        import opwright.ocl  # noqa: F401
    passed = number = 0
    while passed < count:
        graph, number = graph_of(f"{seed}.{number}"), number + 1
        if faults := faults_of(graph, device):
            graph = shrunk(graph, device) if shrinks else graph
            return passed, (graph, faults_of(graph, device) or faults)
        passed += faults is not None
    return passed, None
