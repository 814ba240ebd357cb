"""`torch.autograd.Function` in a body. Forward and backward are both traced, and joined by a gradient rule.

A backward may read the function's own results, or apply the function again, so its derivatives have no end. The IR has
no cycles, and both are unrolled to `HIGHEST_ORDER`.
"""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.autograd.function import Function, FunctionCtx, once_differentiable

from opwright.ir.definitions import Program
from opwright.ir.node import Node, postorder, rewrite
from opwright.ir.primitives import new_check
from opwright.torch_internals import private
from opwright.trace.complex import Complex, held_as
from opwright.trace.dispatch import Dispatcher
from opwright.trace.lowerings.creation.constructors import filled
from opwright.trace.lowerings.elementwise.casts import detach
from opwright.trace.lowerings.rules import (
    cotangent_for,
    definitions_of,
    failing,
    for_each_step,
    with_gradients,
    without_gradients,
)
from opwright.trace.recording import record, recorded
from opwright.trace.symbolic import Cell, Symbolic
from opwright.trace.trees import tensors_of, tree_map
from opwright.trace.value import Value

HIGHEST_ORDER = 4

_check_backward = new_check(
    "check_backward",
    NotImplementedError(
        "a torch.autograd.Function in an op has no gradient for one of its arguments: its backward is missing, or "
        "raises. Run with OPWRIGHT_EAGER=1 to see its message, or detach that argument."
    ),
)
_check_once = new_check(
    "check_once", RuntimeError("trying to differentiate twice a function that was marked with @once_differentiable")
)
_check_order = new_check(
    "check_order",
    NotImplementedError(
        f"in an op, a torch.autograd.Function whose backward reads its results, or applies it again, has only "
        f"{HIGHEST_ORDER} derivatives. Write its backward in terms of its arguments."
    ),
)
_ONCE_DIFFERENTIABLE = once_differentiable(lambda ctx: None).__code__
Incoming = Sequence[Value | Complex | None]  # what backward is given for each of forward's results
_REFUSALS = (NotImplementedError, AssertionError)  # how a backward says that an argument has no gradient


class _Context(FunctionCtx):
    """The `ctx`. PyTorch's base class keeps what forward tells it in these attributes."""

    to_save: tuple[Any, ...] = ()
    dirty_tensors: tuple[Any, ...] = ()
    non_differentiable: tuple[Any, ...] = ()
    materialize_grads = True
    needs_input_grad: tuple[bool, ...] = ()

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        return tuple(self.to_save)

    saved_variables = saved_tensors


class Functions:
    """Applies functions for one trace."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._order = 0  # how many backwards are being traced

    def apply(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        dispatcher = self._dispatcher
        has_setup = function.setup_context is not Function.setup_context
        if kwargs:
            bound = inspect.signature(function.forward).bind(*[None] * (not has_setup), *args, **kwargs)
            args, kwargs = bound.args[not has_setup :], bound.kwargs
        args = tuple(map(self._lifted, args))
        arguments = {n: item.cell.read() for n, item in enumerate(args) if _is_differentiable(item)}
        ctx, made_before = _Context(), len(dispatcher.context.stand_ins)
        ctx.needs_input_grad = tuple(n in arguments for n in range(len(args)))
        with torch.no_grad(), dispatcher.requiring_gradients([args[n] for n in arguments]):
            if has_setup:
                result = function.forward(*args, **kwargs)
                function.setup_context(ctx, args, result)
            else:
                result = function.forward(ctx, *args, **kwargs)
        _require_tensors(function, ctx.to_save)

        given = list(map(self._lifted, result if isinstance(result, tuple) else [result]))
        marked = {id(self._lifted(tensor)) for tensor in ctx.non_differentiable}
        dirty = [(tensor, tensor.cell) for tensor in map(self._lifted, ctx.dirty_tensors)]
        if not {id(tensor) for tensor, _ in dirty} <= set(map(id, given)):
            raise RuntimeError(f"{function.__name__} marks a tensor as dirty, so its forward must return that tensor.")
        # What forward made or updated is itself the result, wherever it is kept. Any other result is a copy.
        own = {id(made()) for made in dispatcher.context.stand_ins[made_before:]} | {id(each) for each, _ in dirty}
        outputs = [
            item if id(item) in own and id(item) not in map(id, given[:n]) else self._copy(item)
            for n, item in enumerate(given)
        ]
        for output in filter(_is_differentiable, outputs):
            output.cell = Cell(recorded(detach)(output.cell.read()))
        live = [out for n, out in enumerate(outputs) if _is_differentiable(out) and id(given[n]) not in marked]
        if is_recorded := torch.is_grad_enabled() and bool(live and arguments):
            self._attach_backward(function, ctx, args, arguments, outputs, live)
        for tensor, cell in dirty:
            if is_recorded:
                cell.write(tensor.cell.read())
            tensor.cell = cell
        return tuple(outputs) if isinstance(result, tuple) else outputs[0]

    def _attach_backward(
        self,
        function: Any,
        ctx: _Context,
        args: Sequence[Any],
        arguments: Mapping[int, Value],
        outputs: Sequence[Any],
        live: Sequence[Symbolic],
    ) -> None:
        """`arguments` are the `args` that can have a gradient, as they were, and `live` the `outputs` that can."""
        results, sources = [output.cell.read() for output in live], list(arguments.values())
        last = without_gradients(results, sources, _check_order)
        _assign(live, last)
        if self._order == HIGHEST_ORDER:
            return
        cotangents = list(map(cotangent_for, results))
        of_live = {id(out): out.form.read(cotangent) for out, cotangent in zip(live, cotangents, strict=True)}
        incoming = [of_live.get(id(out)) or (_zeros(out) if ctx.materialize_grads else None) for out in outputs]
        gradients = self._gradients(function, ctx, incoming, args, arguments)
        if _is_once_differentiable(function):
            gradients = _undifferentiable(gradients, [*sources, *cotangents])
        _assign(live, for_each_step(_unrolled(results, sources, cotangents, gradients, last)))

    def _lifted(self, item: Any) -> Any:
        with private("without_functions")():
            return self._dispatcher.lifted(item)

    def _copy(self, item: Any) -> Any:
        """A tensor that can be updated without changing this one."""
        return self._dispatcher.symbolic(item.read()) if isinstance(item, Symbolic) else item

    def _gradients(
        self,
        function: Any,
        ctx: _Context,
        incoming: Incoming,
        args: Sequence[Any],
        arguments: Mapping[int, Value],
    ) -> list[Value | None]:
        """One trace serves whichever arguments need a gradient, so all are asked for. The unused ones cost nothing."""
        try:
            return self._backward(function, ctx, incoming, args, list(arguments))
        except _REFUSALS:
            pass
        gradients = []
        for place, argument in arguments.items():
            try:
                gradients += self._backward(function, ctx, incoming, args, [place])
            except _REFUSALS:
                gradients.append(failing(_check_backward, argument))
        return gradients

    def _backward(
        self, function: Any, ctx: _Context, incoming: Incoming, args: Sequence[Any], wanted: Sequence[int]
    ) -> list[Value | None]:
        """It runs on copies, since it comes before the rest of the body here, and may overwrite what was saved."""
        dispatcher, own = self._dispatcher, _Context()
        held = tensors_of(vars(ctx))
        copies = {id(tensor): self._copy(self._lifted(tensor)) for tensor in held}
        for name, kept in vars(ctx).items():
            vars(own)[name] = tree_map(lambda item: copies.get(id(item), item), kept) if tensors_of(kept) else kept
        own.needs_input_grad = tuple(n in wanted for n in range(len(args)))
        trained = [copies[id(tensor)] for tensor in held if any(self._lifted(tensor) is args[n] for n in wanted)]
        grads = [value and dispatcher.symbolic(value) for value in incoming]
        self._order += 1
        try:
            with (
                torch.autocast(dispatcher.device.type, enabled=False),
                dispatcher.requiring_gradients(trained),
                dispatcher.context.tracing_backward(),
            ):
                found = _backward_of(function)(own, *([grads] if getattr(function, "boxed_grads_call", 0) else grads))
        finally:
            self._order -= 1
        found = _one_for_each(function, found, args)
        return [None if found[n] is None else held_as(self._lifted(found[n]).read(), args[n].form) for n in wanted]


def _is_differentiable(item: Any) -> bool:
    return isinstance(item, Symbolic) and item.cell.read().dtype.is_float


def _assign(tensors: Sequence[Symbolic], values: Sequence[Value]) -> None:
    for tensor, value in zip(tensors, values, strict=True):
        tensor.cell = Cell(value)


def _zeros(like: Any) -> Value | Complex | None:
    if not isinstance(like, Symbolic):
        return None
    value = like.cell.read()
    return like.form.read(record(value.context, filled, value.shape, 0, value.dtype))


def _backward_of(function: Any) -> Any:
    return function.backward if function.vjp is Function.vjp else function.vjp


def _is_once_differentiable(function: Any) -> bool:
    def is_marked(backward: Any) -> bool:
        return getattr(backward, "__code__", None) is _ONCE_DIFFERENTIABLE

    return is_marked(inspect.unwrap(_backward_of(function), stop=is_marked))


def _require_tensors(function: Any, saved: Sequence[Any]) -> None:
    for item in saved:
        if item is not None and not isinstance(item, torch.Tensor):
            raise TypeError(
                f"save_for_backward can only save tensors, but {function.__name__} gave it a "
                f"{item.__class__.__name__}. Keep that in an attribute of ctx."
            )


def _one_for_each(function: Any, found: Any, args: Sequence[Any]) -> list[Any]:
    """As in PyTorch, there may be too many gradients if the extra ones are None."""
    gradients = list(found) if isinstance(found, tuple) else [found]
    name = f"{function.__name__}.backward"
    if len(gradients) < len(args) or any(gradient is not None for gradient in gradients[len(args) :]):
        raise RuntimeError(
            f"{name} returned an incorrect number of gradients (expected {len(args)}, got {len(gradients)}). "
            "Return one for each argument of forward, or None where there is none."
        )
    for position, (gradient, argument) in enumerate(zip(gradients, args, strict=False)):
        if gradient is not None and not isinstance(argument, torch.Tensor):
            raise RuntimeError(f"{name} returned a gradient for argument {position}, which is no tensor. Return None.")
        if gradient is not None and not isinstance(gradient, torch.Tensor):
            raise TypeError(f"{name} must return tensors or None, but gave a {gradient.__class__.__name__}.")
    return gradients


def _undifferentiable(gradients: Sequence[Value | None], sources: Sequence[Value]) -> list[Value | None]:
    guarded = iter(without_gradients(list(map(recorded(detach), filter(None, gradients))), sources, _check_once))
    return [gradient and next(guarded) for gradient in gradients]


@recorded
def _unrolled(
    results: Sequence[Value],
    arguments: Sequence[Value],
    cotangents: Sequence[Value],
    gradients: Sequence[Value | None],
    last: Sequence[Value],
) -> list[Value]:
    """The `gradients` read the results as `last`. Each rule's read them as the rule before, and so gain an order."""
    outside: dict[Node, Node] = {tensor: tensor for tensor in definitions_of([*arguments, *results])}
    roots, own = definitions_of([gradient for gradient in gradients if gradient]), set(definitions_of(last))
    reached = postorder(roots, lambda node: () if node in outside or node in own else node.children)
    ruled = with_gradients(results, arguments, cotangents, gradients)
    for _ in range(0 if own.isdisjoint(reached) else HIGHEST_ORDER - 1):
        fresh = list(map(cotangent_for, results))
        renamed = zip(definitions_of([*last, *cotangents]), definitions_of([*ruled, *fresh]), strict=True)
        known = rewrite(roots, given=outside | dict(renamed), enter=lambda node: not isinstance(node, Program))
        again = [each and Value(each.context, known[each.definition], each.dtype) for each in gradients]
        ruled = with_gradients(results, arguments, fresh, again)
    return ruled
