"""An ATen operator's schema, as a contract for a user's functions."""

import difflib
import inspect
import keyword
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from opwright.ocl.arguments.schemas import overload
from opwright.ocl.torch_internals import private, schema_of
from opwright.ops.kernel_pair import memory_of
from opwright.trace.trees import tensors_of


def operator_named(name: Any) -> Any:
    """The overload that `aten::add.Tensor`, `add.Tensor` or `torch.ops.aten.add.Tensor` stands for."""
    text = name if isinstance(name, str) else str(name).replace(".", "::", 1)
    text = (text if "::" in text else f"aten::{text.removeprefix('aten.')}").removesuffix(".default")
    known = private("operator_names")()
    if text in known:
        return overload(text)
    family = sorted(other for other in known if other.partition(".")[0] == text.partition(".")[0])
    near = family or difflib.get_close_matches(text, known, 3)
    listed = "".join(f"\n  {schema_of(overload(other))}" for other in near)
    remedy = (
        "Name one of its overloads:" if family else "The nearest are:" if near else "Give one such as 'aten::relu'."
    )
    raise ValueError(f"PyTorch has no operator named {name!r}. {remedy}{listed}")


def python_signature(schema: torch.FunctionSchema) -> inspect.Signature:
    kinds = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY
    return inspect.Signature(
        [inspect.Parameter(a.name + "_" * keyword.iskeyword(a.name), kinds[a.kwarg_only]) for a in schema.arguments]
    )


def _as_tensor(number: Any, beside: torch.Tensor) -> torch.Tensor:
    """Of the result's dtype, unless that would spoil the number. A wider 0-d tensor does not widen the result."""
    dtype = torch.result_type(beside, number)
    if dtype.is_floating_point:
        dtype = torch.promote_types(dtype, torch.float32) if beside.ndim else dtype
    elif (
        type(number) is int and not dtype.is_complex and not torch.iinfo(dtype).min <= number <= torch.iinfo(dtype).max
    ):
        dtype = torch.int64
    return beside.new_full((), number, dtype=dtype)


class Contract:
    def __init__(self, operator: Any) -> None:
        self.schema = schema = schema_of(operator)
        self._positional = [a.default_value for a in schema.arguments if not a.kwarg_only]
        self._keywords = {a.name: a.default_value for a in schema.arguments if a.kwarg_only}
        self._tensor_places = [
            n for n, a in enumerate(schema.arguments) if str(a.type) == "Tensor" and not a.kwarg_only
        ]
        self._returns = [str(result.type) for result in schema.returns]
        self._aliases = [result.alias_info for result in schema.returns]
        self.is_functional = not any(item.alias_info for item in (*schema.arguments, *schema.returns))
        self.returns_tensors = self._returns == ["List[Tensor]"] or set(self._returns) == {"Tensor"}
        self.outputs = None if "List[Tensor]" in self._returns else len(self._returns)

    def arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The dispatcher leaves out defaults, and passes the 2 of `x * 2` as a number where the schema has a tensor."""
        filled: list[Any] = [*args, *self._positional[len(args) :]]
        for n in self._tensor_places:
            if isinstance(filled[n], int | float | complex) and (others := tensors_of(args)):
                filled[n] = _as_tensor(filled[n], others[0])
        return tuple(filled), self._keywords | dict(kwargs)

    def result(self, outputs: Sequence[torch.Tensor]) -> Any:
        return list(outputs) if self.outputs is None else outputs[0] if self.outputs == 1 else tuple(outputs)

    def check(self, result: Any, tensors: Sequence[torch.Tensor]) -> None:
        """`tensors` are the arguments'."""
        results = [result] if len(self._returns) == 1 else () if result is None else result
        if not isinstance(results, tuple | list) or len(results) != len(self._returns):
            raise self._breach(f"must return {len(self._returns)} results")
        memories = set(map(memory_of, tensors))
        for n, (item, kind, alias) in enumerate(zip(results, self._returns, self._aliases, strict=True)):
            # An operator with several results may leave out those that were not asked for.
            if kind == "Tensor" and not isinstance(item, torch.Tensor) and (item is not None or len(results) == 1):
                raise self._breach(f"returned a {type(item).__name__} as result {n}, and must return a tensor")
            for output in [item] if isinstance(item, torch.Tensor) else tensors_of(item):
                is_given, memory = any(output is tensor for tensor in tensors), memory_of(output)
                if alias is None and (is_given or (memory and memory in memories)):
                    raise self._breach("returned a tensor that aliases an input or another result. Return a .clone()")
                if alias is not None and not (is_given if alias.is_write else memory in memories):
                    raise self._breach(f"must return {'' if alias.is_write else 'a view of '}the argument marked (a)")
                if output.is_cpu and (output.ndim or n == 0) and all(not tensor.is_cpu for tensor in tensors):
                    raise self._breach("returned a CPU tensor. Make results on the arguments' device")
                if alias is None:
                    memories.add(memory)

    def _breach(self, problem: str) -> RuntimeError:
        return RuntimeError(f"the forward registered for {self.schema.name} {problem}. The schema is\n  {self.schema}")
