"""Programs as text, which is how one travels inside a compiled or exported PyTorch graph.

Version 1 is "opwright-1:" and then base64 of zlib of a JSON list of nodes, children first and the program last. A node
is its class's name and its fields. In a field, a list is a tuple, and {"node": n}, {"dtype": name}, {"primitive": name}
and {"reducer": name} are references. Saved graphs hold these names, so renaming one needs a new version.
"""

import base64
import json
import zlib
from typing import Any

from opwright.errors import OpwrightError
from opwright.ir import definitions, expressions, index
from opwright.ir.definitions import Program
from opwright.ir.dtypes import DTYPES, DType
from opwright.ir.expressions import PRIMITIVES, Primitive
from opwright.ir.node import Node, postorder
from opwright.ir.reductions import REDUCERS, Reducer
from opwright.ir.verifier import verify

_HEADER = "opwright-1"
_RECORDS: dict[str, tuple[type, dict[str, Any]]] = {
    "dtype": (DType, DTYPES),
    "primitive": (Primitive, PRIMITIVES),
    "reducer": (Reducer, REDUCERS),
}
_CLASSES = {
    name: kind
    for module in (index, expressions, definitions)
    for name, kind in vars(module).items()
    if isinstance(kind, type) and issubclass(kind, Node)
}


def dumps(program: Program) -> str:
    numbers = {node: number for number, node in enumerate(postorder([program]))}

    def encoded(field: Any) -> Any:
        if isinstance(field, tuple):
            return list(map(encoded, field))
        if isinstance(field, Node):
            return {"node": numbers[field]}
        return next(({tag: repr(field)} for tag, (kind, _) in _RECORDS.items() if isinstance(field, kind)), field)

    text = json.dumps([[type(node).__name__, *encoded(node.fields)] for node in numbers], separators=(",", ":"))
    return f"{_HEADER}:{base64.b64encode(zlib.compress(text.encode())).decode()}"


def loads(text: str) -> Program:
    header, _, payload = text.partition(":")
    if header != _HEADER:
        raise OpwrightError(
            f"this graph holds an op in the format {header[:20]!r}, which is not known. Upgrade Opwright."
        )
    nodes: list[Any] = []

    def decoded(field: Any) -> Any:
        if isinstance(field, list):
            return tuple(map(decoded, field))
        if isinstance(field, dict):
            ((tag, key),) = field.items()
            return nodes[key] if tag == "node" else _RECORDS[tag][1][key]
        return field

    try:
        for name, *fields in json.loads(zlib.decompress(base64.b64decode(payload))):
            nodes.append(_CLASSES[name](*decoded(fields)))
        verify(nodes[-1])
    except (ValueError, LookupError, TypeError, AttributeError, zlib.error) as error:
        message = f"this graph holds an op that is damaged, or from a newer Opwright ({error!r}). Export it again."
        raise OpwrightError(message) from None
    return nodes[-1]
