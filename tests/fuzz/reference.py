"""The oracle: a case run by PyTorch in float64, and how far rounding could move each element of its results.

A fixed tolerance would raise false alarms at near-ties and after cancellation, and a wide one would hide bugs. So an
element that is not close is judged against many more runs, in which every step that may round is disturbed by a few
units in the last place, and a sum by what eager PyTorch itself loses in it. A third of them are in the case's own
precision. An element passes only if those runs move that very element about as far.
"""

import re
from contextlib import contextmanager
from functools import cached_property

import torch
from fuzz.cases import GAIN, NAMES, operands_of
from fuzz.noise import Noise, with_unspecified_gradient

_TOLERANCES = {torch.float32: 2e-5, torch.float64: 1e-12}
_ULPS, _SPREADS, _RUNS, _MOST_RUNS = 8, 4, 64, 1000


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
def _serially_in(dtype):
    """On several threads PyTorch adds a gather's gradients in any order, so a verdict would change from run to run."""
    before, threads = torch.get_default_dtype(), torch.get_num_threads()
    torch.set_default_dtype(dtype)
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_default_dtype(before)
        torch.set_num_threads(threads)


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
        left = []  # near a tie some outcomes are rare, so the runs go on for as long as they account for anything
        for run in range(_MOST_RUNS):
            suspects = {key: elements for key, elements in suspects.items() if elements.remain.any()}
            left.append(sum(int(elements.remain.sum()) for elements in suspects.values()))
            if not suspects or (run >= _RUNS and left[-1] == left[run // 4]):
                break
            noise = Noise(run) if run else None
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
                if noise and len(values) in self._own_errors:
                    value = noise.with_error(value, self._own_errors[len(values)])
                values.append(noise.cancelled(value, self._exact_values[len(values)]) if cancels else value)
            self._exact_values = self._exact_values or [value.detach() for value in values]
            return [values[n] for n in self._case.outputs]

        with _serially_in(dtype):
            return derivatives(self._case, function, [_widened(tensor, dtype) for tensor in self._case.tensors()])

    @cached_property
    def _own_errors(self):
        """What eager PyTorch loses inside each step that sums floats, by the number of its result."""
        operands, errors = [_widened(value, self._precision) for value in self._exact_values], {}
        for n, step in enumerate(self._case.steps, len(self._case.arguments)):
            if step.startswith("sums") and self._dtypes[n].is_floating_point:
                results = []
                for dtype in (self._precision, torch.float64):
                    with _serially_in(dtype):
                        given = [_widened(operand, dtype) for operand in operands[:n]]
                        results.append(self._step(step, self._dtypes[n], given, dtype, None))
                errors[n] = torch.sub(*results).nan_to_num(0, 0, 0)
        return errors

    def _step(self, step, own, values, dtype, noise):
        kind, _, text = step.partition(": ")
        eps = torch.finfo(own).eps if kind == "narrows" else _ULPS * torch.finfo(self._precision).eps
        is_exact, is_loose = kind in ("moves", "chooses"), kind in ("chooses", "rounds", "sums")
        operands = {n: values[n] for n in operands_of(step)}
        if kind == "sums" and self._precision is torch.float64:
            # Nothing wider measures eager's own error here. A running sum can lose half a unit at each term.
            eps *= 1 + max((extent for x in operands.values() for extent in x.shape), default=0) / (2 * _ULPS)
        if noise and is_loose:
            operands = {n: noise.disturbed(x, eps * (kind == "sums")) for n, x in operands.items()}
            operands = {n: with_unspecified_gradient(x, "prod(" in step) for n, x in operands.items()}

        def use(n):
            """Each use has an error of its own in the gradient, since those of two uses may cancel."""
            return noise.with_disturbed_gradient(operands[n], eps) if noise else operands[n]

        text = re.sub(r"\.(half|bfloat16|float|double)\(\)", f".to({dtype})", text)
        if "scatter" in step:  # PyTorch updates the wrong rows if an expanded index is narrower than the result
            text = re.sub(r"\.expand_as\(v\d+\)", r"\g<0>.contiguous()", text)
        text, names = noise.spelled_out(text, eps) if noise else (text, {})
        names = NAMES | names | {"use": use, "where_positive": _where_positive, "s": GAIN}
        value = _widened(eval(re.sub(r"\bv(\d+)", r"use(\1)", text), names), dtype)
        if kind == "narrows" and dtype is torch.float32:  # equal elements round alike, which noise does not show
            value = value.to(own).to(dtype)
        if noise and "prod(" in step:  # it may have overflowed
            value = with_unspecified_gradient(value, is_multiplied=True)
        if noise and "places(" in step:
            value = noise.with_biased_gradient(value, eps / _ULPS)
        return noise.disturbed(value, 0 if is_exact else eps, is_loose) if noise else value


def _widened(tensor, dtype):
    return tensor.to(dtype) if tensor.is_floating_point() else tensor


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
