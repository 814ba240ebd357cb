"""Running a body in PyTorch itself: for a debugger, for a reference, and on devices that have no back end."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from opwright import config
from opwright.trace.body import Body
from opwright.trace.tracer import DIVERSIONS
from opwright.trace.trees import tensors_of, tree_map


class _Forced(threading.local):
    is_on = False


FORCED = _Forced()


def is_requested() -> bool:
    return FORCED.is_on or config.runs_eagerly()


@contextmanager
def forced() -> Iterator[None]:
    before, FORCED.is_on = FORCED.is_on, True
    try:
        with DIVERSIONS.plain_flex_attention():
            yield
    finally:
        FORCED.is_on = before


def run_eagerly(body: Body, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """A registered backward still replaces the derived one."""
    if not torch.compiler.is_compiling() and not FORCED.is_on and config.runs_eagerly():
        with forced():
            return run_eagerly(body, args, kwargs)
    if body.backward is None:
        return body.function(*args, **kwargs)
    bound = body.bind(args, kwargs)
    arguments = bound.args, bound.kwargs
    cut_args, cut_kwargs = tree_map(lambda item: item.detach() if isinstance(item, torch.Tensor) else item, arguments)
    result = body.function(*cut_args, **cut_kwargs)
    results = tensors_of(result)
    outputs = iter(_GivenGradient.apply(lambda: (body, bound, len(results)), *results, *tensors_of(arguments)))
    return tree_map(lambda item: next(outputs) if isinstance(item, torch.Tensor) else item, result)


class _GivenGradient(torch.autograd.Function):
    """The results pass their gradient on as well, which reaches only the tensors that the body captured."""

    generate_vmap_rule = True

    @staticmethod
    def forward(call: Any, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(result.clone() for result in tensors[: call()[2]])

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.call = inputs[0]()
        ctx.save_for_backward(*inputs[1 + ctx.call[2] :])

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor) -> Any:
        (body, bound, _), saved = ctx.call, iter(ctx.saved_tensors)
        restored = tree_map(lambda x: next(saved) if isinstance(x, torch.Tensor) else x, (bound.args, bound.kwargs))
        return None, *cotangents, *body.given_gradients(cotangents, body.bind(*restored))
