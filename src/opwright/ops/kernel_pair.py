"""A user's own forward and backward: how they are called, and what they may return."""

import inspect
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from opwright.trace.body import Body
from opwright.trace.trees import tensors_of

# The ATen operators that users have replaced, each with its device type. A compiler must leave their calls as they are.
REPLACED: set[tuple[Any, str]] = set()

_SAVED = "saved"


class Saved:
    """What a hand-written forward returns to pass more to its backward, which gets the tuple `saved=extras`."""

    def __init__(self, outputs: Any, *extras: Any) -> None:
        self.outputs = outputs
        self.extras = extras


class _Running(threading.local):
    is_set = False


class KernelPair:
    """`forward` takes the arguments of `signature`. `backward` is like one given to `register_backward`."""

    def __init__(
        self,
        name: str,
        signature: inspect.Signature,
        forward: Callable[..., Any],
        backward: Callable[..., Any] | None,
    ) -> None:
        for role, function in ("forward", forward), ("backward", backward or forward):
            if not callable(function):
                raise TypeError(f"the {role} of {name} must be a function, but is a {type(function).__name__}.")
        self.name = name
        self.signature = signature
        self.forward = forward
        self.backward = backward
        self._running = _Running()
        declared = signature_of(backward or forward)
        self._takes_saved = _SAVED in declared.parameters and _SAVED not in signature.parameters
        self._takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in declared.parameters.values())
        self._declared = declared
        others = [p for p in declared.parameters.values() if not (self._takes_saved and p.name == _SAVED)]
        self._without_saved = declared.replace(parameters=others)

    @property
    def is_running(self) -> bool:
        """Whether this thread is inside the pair, which may call the operator that it stands for."""
        return self._running.is_set

    def run_forward(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, tuple[Any, ...]]:
        """The result, and the extras for backward."""
        result = self._run(self.forward, args, kwargs)
        return (result.outputs, result.extras) if isinstance(result, Saved) else (result, ())

    def run_backward(
        self, cotangents: Sequence[Any], args: Sequence[Any], kwargs: Mapping[str, Any], extras: tuple[Any, ...]
    ) -> list[Any]:
        """One gradient, or None, for each tensor among the arguments."""
        saved = {_SAVED: extras} if self._takes_saved or (extras and self._takes_any) else {}

        def backward(*given: Any, **named: Any) -> Any:
            return _without_settings(self._run(self.backward, given, named | saved), args)

        return self._gradients(backward, cotangents, args, kwargs)

    def misfit(self, outputs: int | None) -> str | None:
        """Why a function cannot take the arguments, if one cannot. Backward is judged only given a count of outputs."""
        parameters = self.signature.parameters.values()
        if any(parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD) for parameter in parameters):
            return None
        args = [None for parameter in parameters if parameter.kind is not parameter.KEYWORD_ONLY]
        kwargs = {parameter.name: None for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY}
        saved = {_SAVED: ()} if self._takes_saved else {}
        try:
            signature_of(self.forward).bind(*args, **kwargs)
        except TypeError as error:
            return f"forward{signature_of(self.forward)} cannot take the arguments ({error})"

        def bind(*given: Any, **named: Any) -> list[Any]:
            self._declared.bind(*given, **named, **saved)
            return []

        try:
            if self.backward is not None and outputs is not None:
                self._gradients(bind, [None] * outputs, args, kwargs)
        except TypeError as error:
            gradients = f"{outputs} output gradient{'s' * (outputs != 1)}"
            return f"backward{self._declared} cannot take {gradients} and then the arguments ({error})"
        return None

    def _run(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        before, self._running.is_set = self._running.is_set, True
        try:
            return function(*args, **kwargs)
        finally:
            self._running.is_set = before

    def _gradients(
        self, backward: Any, cotangents: Sequence[Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> list[Any]:
        backward.__signature__ = self._without_saved
        body = Body(self.forward)
        body.backward = backward
        return body.given_gradients(cotangents, self.signature.bind(*args, **kwargs))


def _without_settings(gradients: Any, args: Sequence[Any]) -> Any:
    """As in `torch.autograd.Function`, each other argument may have a None, even a list of sizes."""
    if isinstance(gradients, tuple | list) and len(gradients) == len(args) != len(tensors_of(args)):
        return [gradient for gradient, arg in zip(gradients, args, strict=True) if arg is None or tensors_of(arg)]
    return gradients


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(function)
    except ValueError:  # a builtin such as torch.relu
        return inspect.signature(lambda *args, **kwargs: None)


def memory_of(tensor: torch.Tensor) -> int:
    """The same for tensors that share a storage, and zero for one that has no memory."""
    return tensor.untyped_storage().data_ptr() if tensor.layout is torch.strided else 0


def unshared(results: Sequence[torch.Tensor], given: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The results, with a copy in place of any that is, or shares memory with, a given tensor or an earlier result."""
    taken, fresh = set(map(memory_of, given)), []
    for result in results:
        memory = memory_of(result)
        fresh.append(result.clone() if memory in taken else result)
        taken.add(memory)
    return fresh
