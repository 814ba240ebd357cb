"""What the tracer needs to know of an op."""

import inspect
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from opwright.trace.trees import Structure, is_container, leaves_of, tensors_of, unflatten

OWN_ATTRIBUTE = "_opwright_ops"  # where an object keeps the caches of its methods


class Body:
    def __init__(self, function: Callable[..., Any], memory_limit: int | None = None) -> None:
        self.function = function
        self.memory_limit = memory_limit  # bytes
        self.backward: Callable[..., Any] | None = None
        self._known: tuple[Any, inspect.Signature] | None = None

    @property
    def signature(self) -> inspect.Signature:
        defaults = getattr(self.function, "__defaults__", None), getattr(self.function, "__kwdefaults__", None)
        if self._known is None or not all(map(operator.is_, defaults, self._known[0])):
            try:
                signature = inspect.signature(self.function, follow_wrapped=False)
            except ValueError:  # a builtin such as torch.relu
                signature = inspect.signature(lambda *args, **kwargs: None)
            self._known = defaults, signature
        return self._known[1]

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> inspect.BoundArguments:
        """With defaults filled in, so that every way of spelling a call shares one trace."""
        bound = self.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return bound

    def statics(self, structure: Structure) -> Mapping[str, Any]:
        """A call's arguments by name, with None for each tensor and float."""
        nothing = itertools.repeat(None)
        return self.bind(*unflatten(structure, nothing, nothing)).arguments

    def given_gradients(self, cotangents: Sequence[Any], bound: inspect.BoundArguments) -> list[Any]:
        """Run the registered backward. It gives one gradient, or None, for each tensor among the arguments."""
        assert self.backward is not None
        args, kwargs = _arguments_for(inspect.signature(self.backward), len(cotangents), bound)
        found = self.backward(*cotangents, *args, **kwargs)
        gradients = leaves_of(found) if is_container(found) else [found]
        if len(tensors_of(gradients)) < sum(gradient is not None for gradient in gradients):
            raise TypeError(
                "a registered backward must return tensors or None. Multiply the gradient that it is given."
            )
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


def _arguments_for(
    backward: inspect.Signature, cotangents: int, bound: inspect.BoundArguments
) -> tuple[Sequence[Any], Mapping[str, Any]]:
    """By name if the backward uses the op's own names, and otherwise in order. It may leave optional ones out."""
    parameters = list(backward.parameters.values())[cotangents:]
    kinds = {parameter.kind for parameter in (*parameters, *bound.signature.parameters.values())}
    named = [parameter.name for parameter in parameters if parameter.kind is not parameter.VAR_KEYWORD]
    takes_rest = len(named) < len(parameters)
    if any(parameter.kind is parameter.VAR_POSITIONAL for parameter in backward.parameters.values()):
        return bound.args, bound.kwargs
    rest = {name: value for name, value in bound.arguments.items() if name not in named}
    is_by_name = kinds.isdisjoint({inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.POSITIONAL_ONLY})
    count = next((n for n, name in enumerate(named) if set(named[n:]) <= bound.arguments.keys()), len(named))
    if not is_by_name or count > len(bound.args):
        return bound.args, bound.kwargs
    by_order = list(bound.arguments)[:count]
    if not set(by_order).isdisjoint(named[count:]):
        return bound.args[: len(named)], bound.kwargs
    extra = {name: value for name, value in rest.items() if name not in by_order} if takes_rest else {}
    for name, parameter in bound.signature.parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            extra |= extra.pop(name, {})
    return bound.args[:count], {name: bound.arguments[name] for name in named[count:]} | extra
