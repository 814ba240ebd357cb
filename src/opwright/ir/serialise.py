"""Programs as text, which is how one travels inside a compiled or exported PyTorch graph.

Version 1 is "opwright-1:" and then base64 of zlib of a JSON list of nodes, children first and the program last. A node
is its class's name and its fields. In a field, a list is a tuple, and {"node": n}, {"dtype": name}, {"primitive": name}
and {"reducer": name} are references. Saved graphs hold these names, so renaming one needs a new version.
"""

import base64
import json
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from opwright.errors import OpwrightError
from opwright.ir import convolutions, definitions, expressions, index, loops, recurrences
from opwright.ir.definitions import Program
from opwright.ir.dtypes import DTYPES, DType, Float8
from opwright.ir.expressions import PRIMITIVES, Primitive
from opwright.ir.node import Node, postorder
from opwright.ir.reductions import REDUCERS, Reduce, Reducer
from opwright.ir.verifier import verify

_HEADER = "opwright-1"
_TAGS: dict[type, str] = {DType: "dtype", Float8: "dtype", Primitive: "primitive", Reducer: "reducer"}
_RECORDS: dict[str, dict[str, Any]] = {"dtype": DTYPES, "primitive": PRIMITIVES, "reducer": REDUCERS}


def _dimension(name: str, extent: index.Index) -> index.Dimension:
    return index.Dimension.at(int(name.removeprefix("i")), extent)


# What builds a node from its stored form. A new kind of node is added here, and none gains or loses a field.
_CONSTRUCTORS: dict[str, Callable[..., Node]] = {
    "Index": index.Index,
    "Size": index.Size,
    "Axis": _dimension,
    "Quotient": index.Quotient,
    "Least": index.Least,
    "Clamped": index.Clamped,
    "Const": expressions.Const,
    "Scalar": expressions.Scalar,
    "IndexValue": expressions.IndexValue,
    "NotNegative": expressions.NotNegative,
    "Lookup": expressions.Lookup,
    "Apply": expressions.Apply,
    "Reduce": Reduce,
    "Load": definitions.Load,
    "Input": definitions.Input,
    "Define": definitions.Define,
    "Scatter": definitions.Scatter,
    "Carry": definitions.Carry,
    "Scan": definitions.Scan,
    "Cotangent": definitions.Cotangent,
    "GradientRule": definitions.GradientRule,
    "RuleResult": definitions.RuleResult,
    "Program": Program,
    "MemoryRule": definitions.MemoryRule,
    "Counter": loops.Counter,
    "State": recurrences.State,
    "Recurrence": recurrences.Recurrence,
    "History": recurrences.History,
    "Final": recurrences.Final,
    "Checkpoints": recurrences.Checkpoints,
    "Window": convolutions.Window,
    "Convolution": lambda side, *fields: convolutions.Convolution(convolutions.Side(side), *fields),
}


def dumps(program: Program) -> str:
    text = json.dumps(encode(postorder([program])), separators=(",", ":"))
    return f"{_HEADER}:{base64.b64encode(zlib.compress(text.encode())).decode()}"


def loads(text: str) -> Program:
    header, _, payload = text.partition(":")
    if header != _HEADER:
        raise OpwrightError(
            f"this graph holds an op in the format {header[:20]!r}, which is not known. Upgrade Opwright."
        )
    try:
        program = decode(json.loads(zlib.decompress(base64.b64decode(payload))))[-1]
        verify(program)
    except (ValueError, LookupError, TypeError, AttributeError, zlib.error) as error:
        message = f"this graph holds an op that is damaged, or from a newer Opwright ({error!r}). Export it again."
        raise OpwrightError(message) from None
    return program


def encode(nodes: Sequence[Node]) -> list[Any]:
    """A row of plain data for each node. Children must come before their parents."""
    numbers = {node: number for number, node in enumerate(nodes)}

    def encoded(field: Any) -> Any:
        if isinstance(field, tuple):
            return list(map(encoded, field))
        if isinstance(field, Node):
            return {"node": numbers[field]}
        return {_TAGS[type(field)]: repr(field)} if type(field) in _TAGS else field

    return [encoded(node.stored_form()) for node in nodes]


def decode(rows: Iterable[Any]) -> list[Any]:
    nodes: list[Any] = []

    def decoded(field: Any) -> Any:
        if isinstance(field, list):
            return tuple(map(decoded, field))
        if isinstance(field, dict):
            ((tag, key),) = field.items()
            return nodes[key] if tag == "node" else _RECORDS[tag][key]
        return field

    for name, *fields in rows:
        nodes.append(_CONSTRUCTORS[name](*decoded(fields)))
    return nodes
