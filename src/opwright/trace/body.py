"""What the tracer needs to know of an op."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

from opwright.trace.trees import is_container, leaves_of, tensors_of


class Body:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.backward: Callable[..., Any] | None = None

    @cached_property
    def _signature(self) -> inspect.Signature:
        try:
            return inspect.signature(self.function, follow_wrapped=False)
        except ValueError:  # a builtin such as torch.relu
            return inspect.signature(lambda *args, **kwargs: None)

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> inspect.BoundArguments:
        """With defaults filled in, so that every way of spelling a call shares one trace."""
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return bound

    def given_gradients(self, cotangents: Sequence[Any], bound: inspect.BoundArguments) -> list[Any]:
        """Run the registered backward. It gives one gradient, or None, for each tensor among the arguments."""
        assert self.backward is not None
        args, kwargs, wanted = bound.args, bound.kwargs, inspect.signature(self.backward)
        try:
            wanted.bind(*cotangents, *args, **kwargs)
        except TypeError:  # it may take the optional arguments by keyword alone, or leave them out
            optional = [name for name, p in self._signature.parameters.items() if p.default is not p.empty]
            args = args[: len(args) - len(set(optional) - set(kwargs))]
            kwargs = {
                k: v
                for k, v in (kwargs | bound.arguments).items()
                if k in wanted.parameters and (k in optional or k in kwargs)
            }
        found = self.backward(*cotangents, *args, **kwargs)
        gradients = leaves_of(found) if is_container(found) else [found]
        arguments = leaves_of([bound.args, bound.kwargs])
        tensors = tensors_of(arguments)
        # An absent optional tensor, or every argument as in torch.autograd.Function, may have a place too.
        for places in (tensors, [a for a in arguments if a is None or tensors_of(a)], arguments):
            if len(gradients) == len(places):
                return [gradient for gradient, place in zip(gradients, places, strict=True) if tensors_of(place)]
        raise RuntimeError(
            f"the registered backward returned {len(gradients)} gradients for {len(tensors)} tensor arguments. "
            "Return one for each, or None where there is none."
        )
