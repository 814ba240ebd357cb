"""The oracle: a case run by PyTorch in float64, and how far rounding could move each element of its results.

A fixed tolerance would raise false alarms at near-ties and after cancellation, and a wide one would hide bugs. So an
element that is not close is judged against many more runs, in which every step that may round is disturbed by a few
units in the last place. A third of them are in the case's own precision, and so show what eager PyTorch itself loses
inside a step. An element passes only if those runs move that very element about as far.
"""

import re
from contextlib import contextmanager
from itertools import accumulate

import torch
from fuzz.cases import GAIN, NAMES

_TOLERANCES = {torch.float32: 2e-5, torch.float64: 1e-12}
_ULPS, _SPREADS, _RUNS = 8, 4, 48


def cotangent(like, number):
    """It is the same in every dtype, and never zero."""
    generator = torch.Generator().manual_seed(number)
    return ((torch.randint(-8, 8, like.shape, generator=generator) + 0.5) / 8).to(like.dtype)


def derivatives(case, function, tensors, place=lambda tensor: tensor):
    """A list of tensors for each order: the outputs, and then a gradient for each argument that is trained."""
    trained = [
        t.requires_grad_(case.order > 0)
        for t, a in zip(tensors, case.arguments, strict=True)
        if a.is_trained and t.is_floating_point()
    ]
    levels = [function(*tensors)]
    for order in range(1, case.order + 1):
        live = {n: tensor for n, tensor in enumerate(levels[-1]) if tensor.requires_grad}
        found = [torch.zeros_like(tensor) for tensor in trained]
        if live:
            given = [place(cotangent(tensor, n)) for n, tensor in live.items()]
            options = {"create_graph": order < case.order, "materialize_grads": True}
            found = torch.autograd.grad(list(live.values()), trained, given, **options)
        levels.append(list(found))
    return [[tensor.detach().cpu() for tensor in level] for level in levels]


@contextmanager
def _default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def _where_positive(function, x):
    return torch.where(x > 0, function(torch.where(x > 0, x, 1)), x)


class Reference:
    def __init__(self, case):
        self._case = case
        everything = case._replace(outputs=range(len(case.arguments) + len(case.steps)))
        values = everything.body()(*case.tensors(), GAIN)
        self._outputs = [values[n] for n in case.outputs]
        self._dtypes = [value.dtype for value in values]
        is_double = all(dtype is torch.float64 for dtype in self._dtypes if dtype.is_floating_point)
        is_double &= all(dtype is torch.float64 for dtype in self._dtypes[: len(case.arguments)])
        self._precision = torch.float64 if is_double else torch.float32
        self._exact_values = []
        self._exact = self._run(torch.float64)

    def faults(self, levels):
        """What is wrong with these results of `derivatives`."""
        tensors = zip(self._case.tensors(), self._case.arguments, strict=True)
        trained = [tensor for tensor, argument in tensors if argument.is_trained and tensor.is_floating_point()]
        suspects = {}
        for order, level in enumerate(levels):
            for n, (got, like) in enumerate(zip(level, trained if order else self._outputs, strict=True)):
                if (got.dtype, got.shape) != (like.dtype, like.shape):
                    return [f"{_name(order, n)} is {got.dtype} {got.shape}, not {like.dtype} {like.shape}"]
                suspects[order, n] = _Suspects(got, self._exact[order][n], _TOLERANCES[self._precision], bool(order))
                if order > 1:  # what is not finite has no derivative
                    suspects[order, n].remain &= self._exact[order - 1][n].isfinite()
        for run in range(_RUNS):
            if not (suspects := {key: elements for key, elements in suspects.items() if elements.remain.any()}):
                break
            noise = torch.Generator().manual_seed(run) if run else None
            sample = self._run(torch.float64 if run % 3 else self._precision, noise, cancels=run % 4 == 1)
            for (order, n), elements in suspects.items():
                elements.excuse(sample[order][n])
        return [f"{_name(*key)} {elements}" for key, elements in suspects.items() if elements.remain.any()]

    def _run(self, dtype, noise=None, cancels=False):
        """With every float in `dtype`, so that 16-bit floats are not rounded on the way."""

        def function(*arguments):
            values = list(arguments)
            for step, own in zip(self._case.steps, self._dtypes[len(arguments) :], strict=True):
                value = self._step(step, own, values, dtype, noise)
                values.append(_cancelled(value, self._exact_values[len(values)]) if cancels else value)
            self._exact_values = self._exact_values or [value.detach() for value in values]
            return [values[n] for n in self._case.outputs]

        with _default_dtype(dtype):
            return derivatives(self._case, function, [_widened(tensor, dtype) for tensor in self._case.tensors()])

    def _step(self, step, own, values, dtype, noise):
        kind, _, text = step.partition(": ")
        eps = torch.finfo(own).eps if kind == "narrows" else _ULPS * torch.finfo(self._precision).eps

        def use(n):
            """Each use has errors of its own, since one may be fused into a multiply-add, and two may cancel."""
            operand = _disturbed(values[n], eps * (kind == "sums"), False, noise)
            if noise is not None and kind in ("chooses", "rounds", "sums"):
                operand = _with_unspecified_gradient(operand, "prod(" in step)
            return _with_disturbed_gradient(operand, eps, noise)

        text = re.sub(r"\.(half|bfloat16|float|double)\(\)", f".to({dtype})", text)
        names = {"use": use, "where_positive": _where_positive}
        if noise is not None:
            names["softmax"] = lambda x: _disturbed_softmax(x, eps, noise)
            text = re.sub(r"^(.*)\.softmax\(-1\) @", r"softmax(\1) @", text)
            # PyTorch's own drop a NaN from the gradient that they are given, unless they are differentiated twice.
            names["cumprod"] = _stepwise_cumprod
            text = re.sub(r"^(.*\])\.cumprod\(-1\)", r"cumprod(\1)", text)
            text = re.sub(r"\.logcumsumexp(\(.*?\))", r".exp().cumsum\1.log()", text)
        value = _widened(eval(re.sub(r"\bv(\d+)", r"use(\1)", text), NAMES | names | {"s": GAIN}), dtype)
        if kind == "narrows" and dtype is torch.float32:  # equal elements round alike, which noise does not show
            value = value.to(own).to(dtype)
        is_exact, frees_zeros = kind in ("moves", "chooses"), kind in ("chooses", "rounds", "sums")
        return _disturbed(value, 0 if is_exact else eps, frees_zeros, noise)


def _widened(tensor, dtype):
    return tensor.to(dtype) if tensor.is_floating_point() else tensor


def _shares(like, noise):
    return torch.rand(like.shape, generator=noise, dtype=torch.float64) * 2 - 1


def _with_disturbed_gradient(tensor, eps, noise):
    if noise is not None and tensor.requires_grad:
        tensor = tensor.clone()
        tensor.register_hook(lambda gradient: gradient if gradient is None else _disturbed(gradient, eps, False, noise))
    return tensor


def _with_unspecified_gradient(tensor, is_multiplied):
    """PyTorch's gradient at a NaN differs between a vector and a tail, or with the kernel that it picks.

    So does a product's beside an infinity or a NaN, with whether some other row has a zero.
    """
    if tensor.requires_grad:
        is_open = ~tensor.isfinite().all() if is_multiplied else tensor.isnan()
        tensor = tensor.clone()
        tensor.register_hook(lambda given: given if given is None else given * torch.where(is_open, torch.nan, 1))
    return tensor


def _disturbed_softmax(scores, eps, noise):
    """Fused attention finds the two terms of its gradient apart, so they do not cancel exactly where a weight is 1."""
    scores = _disturbed(scores, eps, False, noise)
    weights = (scores - scores.amax(-1, True).detach()).exp() if scores.numel() else scores
    above, below = (_with_disturbed_gradient(weights, eps, noise) for _ in range(2))
    return above / below.sum(-1, True)


def _stepwise_cumprod(x):
    if not x.is_floating_point() or not x.numel():
        return x.cumprod(-1)
    return torch.stack(list(accumulate(x.unbind(-1), torch.mul)), -1)


def _disturbed(tensor, eps, frees_zeros, noise):
    if noise is None or not tensor.is_floating_point() or not (eps or frees_zeros):
        return tensor
    shares = _shares(tensor, noise)
    result = tensor * (1 + shares * eps).to(tensor.dtype)
    has_either_sign = result.isnan() | ((result == 0) & frees_zeros)
    result.data = torch.where(has_either_sign & (shares > 0), -result, result).detach()
    return result


def _cancelled(tensor, exact):
    """What noise has moved by its whole size may also cancel to exactly zero, which noise alone never does."""
    if not tensor.is_floating_point():
        return tensor
    is_lost = tensor.isfinite() & (exact.abs() < 1e-3) & ((tensor - exact).abs() >= exact.abs())
    return torch.where(is_lost, tensor - tensor.detach(), tensor)


def _name(order, n):
    return f"derivative {order} of trained argument {n}" if order else f"output {n}"


class _Suspects:
    """The elements of one result that nothing has yet accounted for."""

    def __init__(self, got, exact, tolerance, is_gradient):
        self.got, self.exact, self.is_gradient = got, exact, is_gradient
        self.remain = ~self._same(got, exact.to(got.dtype))
        if got.is_floating_point():
            self.error = (got.double() - exact).abs()
            self.allowed = tolerance * (exact.abs() + 1) + torch.finfo(got.dtype).eps * exact.abs()
            self.remain &= ~((self.error <= self.allowed) & exact.isfinite()) | self._flipped(got)
            if is_gradient:  # PyTorch's is not finite where a zero meets an infinity, and there an op may do better
                self.remain &= exact.isfinite()

    def excuse(self, sample):
        if not self.got.is_floating_point():
            self.remain &= sample == self.exact
            return
        is_unstable = ~(sample.isfinite() & self.exact.isfinite()) & ~self._same(sample, self.exact) | self._flipped(
            sample
        )
        moved = (sample - self.exact).abs()
        is_near = (self.error <= self.allowed + _SPREADS * moved) & (~self._flipped(self.got) | (moved > 0))
        # A result that rounding can move by more than its own size could be anything.
        is_lost = moved > 1 + self.exact.abs()
        self.remain &= ~(is_unstable | is_near | is_lost | self._same(self.got, sample.to(self.got.dtype)))

    def _flipped(self, values):
        """A zero of the wrong sign."""
        if self.is_gradient or not values.is_floating_point():
            return torch.zeros_like(values, dtype=torch.bool)
        return (values == 0) & (self.exact == 0) & (values.signbit() != self.exact.signbit())

    def _same(self, a, b):
        return ((a == b) & (self._flipped(a) == self._flipped(b))) | (a.isnan() & b.isnan())

    def __str__(self):
        where = self.remain.flatten().nonzero()[:4, 0]
        got, exact = (tensor.flatten()[where].tolist() for tensor in (self.got, self.exact))
        return f"is wrong in {self.remain.sum()} of {self.remain.numel()}: at {where.tolist()} it is {got}, not {exact}"
