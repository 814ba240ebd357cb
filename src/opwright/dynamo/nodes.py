"""What AOTAutograd's graph declares about each of its nodes."""

import operator
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch.fx import Graph, Node

from opwright.dynamo.draws import Seeded, operator_of
from opwright.dynamo.torch_internals import example_of, formula_of, schema_of
from opwright.ops.tensor_kinds import draw_seed

aten = torch.ops.aten


def value_of(node: Node) -> Any:
    """A fake tensor, a symbolic number, or a sequence of them."""
    return node.meta.get("val")


def is_tensor(node: Node) -> bool:
    return isinstance(value_of(node), torch.Tensor)


def is_float(node: Node) -> bool:
    return isinstance(value_of(node), float | torch.SymFloat)


def is_number(node: Node) -> bool:
    return is_float(node) or isinstance(value_of(node), int | torch.SymInt | torch.SymBool)


def by_kind(nodes: Iterable[Node]) -> tuple[list[Node], list[Node], list[Node]]:
    """The tensors, the ints and the floats, each once."""
    unique = list(dict.fromkeys(nodes))
    integers = [node for node in unique if is_number(node) and not is_float(node)]
    return list(filter(is_tensor, unique)), integers, list(filter(is_float, unique))


def is_part(node: Node) -> bool:
    """Whether it picks one of another node's several results."""
    return node.target is operator.getitem


def results_of(node: Node) -> list[Node]:
    """The node itself, or the nodes that pick its results."""
    return list(node.users) if isinstance(value_of(node), list | tuple) else [node]


def name_of(node: Node) -> str:
    """The operator's name without its namespace and overload, or nothing if the node is not an operator."""
    schema = schema_of(operator_of(node.target))
    return schema.name.partition("::")[2] if schema else ""


def has_tag(node: Node, tag: torch.Tag) -> bool:
    return tag in getattr(operator_of(node.target), "tags", ())


def is_random(node: Node) -> bool:
    """Whether it advances a generator."""
    is_tagged = has_tag(node, torch.Tag.nondeterministic_seeded)
    return node.target is draw_seed or (is_tagged and not isinstance(node.target, Seeded))


def is_alias(node: Node) -> bool:
    """Whether its result shares memory with its first argument."""
    if is_part(node):
        return is_alias(node.all_input_nodes[0])
    if not node.all_input_nodes:  # the backward of `z * 2j` takes the conjugate of a number, which is a view
        return False
    schema = schema_of(node.target)
    return node.target is aten._unsafe_view.default or bool(schema and schema.returns and schema.returns[0].alias_info)


def owner_of(node: Node) -> Node:
    """The node that brought this one's memory into the graph."""
    while is_alias(node):
        node = node.all_input_nodes[0]
    return node


def arguments_of(node: Node) -> dict[str, Any]:
    """An operator's arguments by name, with the defaults of those that are left out."""
    schema = schema_of(node.target)
    defaults = {argument.name: argument.default_value for argument in (schema.arguments if schema else ())}
    return {**defaults, **dict(zip(defaults, node.args, strict=False)), **node.kwargs}


def written_by(node: Node) -> list[Node]:
    """The arguments that it updates in place."""
    schema = schema_of(node.target)
    written: list[Node] = []
    if schema and schema.is_mutable:
        given = arguments_of(node)
        for argument in schema.arguments:
            if argument.alias_info and argument.alias_info.is_write:
                torch.fx.map_arg(given.get(argument.name), written.append)
    return written


def shape_of(node: Node) -> tuple[Any, ...]:
    """As formulas, which can be compared without adding a guard."""
    return tuple(map(formula_of, value_of(node).shape))


def example_shape(node: Node) -> tuple[int, ...]:
    return tuple(map(example_of, value_of(node).shape))


def symbol_nodes(graph: Graph) -> dict[Any, Node]:
    """The input that gives each symbol its value."""
    inputs = [node for node in graph.find_nodes(op="placeholder") if isinstance(value_of(node), torch.SymInt)]
    return {formula: node for node in inputs if getattr(formula := formula_of(value_of(node)), "is_Symbol", False)}


@dataclass(frozen=True)
class SymbolicLayout:
    """The shape and strides are ints, or formulas in the graph's symbols."""

    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    dtype: torch.dtype

    @staticmethod
    def of(node: Node) -> "SymbolicLayout":
        return SymbolicLayout(shape_of(node), tuple(map(formula_of, value_of(node).stride())), value_of(node).dtype)

    @property
    def symbols(self) -> set[Any]:
        return {symbol for size in self.shape + self.strides for symbol in getattr(size, "free_symbols", ())}

    def given(self, values: tuple[tuple[Any, int], ...]) -> "SymbolicLayout":
        shape, strides = (tuple(_evaluated(size, values) for size in sizes) for sizes in (self.shape, self.strides))
        return SymbolicLayout(shape, strides, self.dtype)


@lru_cache(maxsize=4096)
def _evaluated(size: Any, values: tuple[tuple[Any, int], ...]) -> int:
    return size if isinstance(size, int) else int(size.subs(values))
