"""The IR as text, one line for each definition."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence

from opwright.ir.convolutions import Convolution, Side
from opwright.ir.definitions import Carry, Define, Definition, Input, Load, Opaque, Program, Scan, Scatter, is_local
from opwright.ir.expressions import TRUE, Apply, Const, IndexValue, Lookup, NotNegative, Scalar
from opwright.ir.index import Axis, Index, Least, Quotient, Size, axes_of
from opwright.ir.node import Node, postorder
from opwright.ir.recurrences import RecurrenceResult, State
from opwright.ir.reductions import Reduce

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "lt": "<", "le": "<=", "and": "&", "or": "|"}
_LONGEST_INLINE = 100


def format_program(program: Program, given: Mapping[Definition, str] | None = None) -> str:
    """`given` has names for some definitions, and the others are numbered."""
    given = given or {}
    names: dict[Definition, str] = {}
    lines: list[str] = []
    for definition in _with_bodies(program.definitions):
        if isinstance(definition, Input):
            names[definition] = given.get(definition, f"in{definition.slot}")
            continue
        name = names[definition] = given.get(definition, f"t{len(lines)}")
        place = f"{name}[{', '.join(axis.name for axis in axes_of(definition.shape))}]"
        if isinstance(definition, Define):
            lines.append(f"{place} = {format_node(definition.body, names.__getitem__)}")
        elif isinstance(definition, Scan):
            body, start = (format_node(part, names.__getitem__) for part in (definition.body, definition.start))
            lines.append(f"{place} = {body}, carried along i{definition.along} from {start}")
        elif isinstance(definition, Scatter):
            parts = [format_node(part, names.__getitem__) for part in (definition.value, *definition.indices)]
            start = names[definition.initial]
            lines.append(f"{name} = {start} with {definition.reducer} of {parts[0]} at [{', '.join(parts[1:])}]")
        elif isinstance(definition, Convolution):
            operands = " and ".join(names[operand] for operand in definition.operands)
            lines.append(f"{name} = the {Side(definition.side).name.lower()} of a convolution, from {operands}")
        elif isinstance(definition, State):
            lines.append(f"{place} = state {definition.number}, carried along i{definition.along}")
        elif isinstance(definition, RecurrenceResult):
            loop, kind = definition.recurrence, type(definition).__name__.lower()
            following, start = (names[side[definition.position]] for side in (loop.nexts, loop.starts))
            direction = " in reverse" * loop.is_reversed
            lines.append(f"{name} = the {kind} of state {definition.position}, from {start} by {following}{direction}")
        elif isinstance(definition, Opaque):
            lines.append(f"{name} = a result of a loop over {', '.join(names[s] for s in definition.sources)}")
        else:
            lines.append(f"{name} = {names[definition.sources[0]]} with a gradient given by hand")
    return "\n".join([*lines, f"return {', '.join(names[output] for output in program.outputs)}"])


def _with_bodies(definitions: Iterable[Definition]) -> list[Definition]:
    def parts(tensor: Definition) -> Sequence[Definition]:
        return (*tensor.sources, *tensor.recurrence.nexts) if isinstance(tensor, RecurrenceResult) else tensor.sources

    return postorder(definitions, parts)


def format_node(
    root: Node,
    name_of: Callable[[Definition], str] = lambda definition: "t",
    own_text: Callable[[Node], str | None] = lambda node: None,
) -> str:
    """An expression or an index. Shared and long parts are named, so the text grows no faster than the graph.

    `own_text` prints the nodes that are not of the index IR.
    """
    nodes = postorder([root], lambda node: () if own_text(node) else filter(is_local, node.children))
    uses = Counter(child for node in nodes for child in node.children)
    texts: dict[Node, str] = {}
    named: list[str] = []

    def text_of(child: Node) -> str:
        return child.name if isinstance(child, Axis) else texts[child]

    for node in nodes:
        text = own_text(node) or _format(node, text_of, name_of)
        if isinstance(node, Apply | Reduce) and node is not root and (uses[node] > 1 or len(text) > _LONGEST_INLINE):
            named.append(f"v{len(named)} = {text}")
            text = f"v{len(named) - 1}"
        texts[node] = text
    return texts[root] + (f" where {'; '.join(named)}" if named else "")


def _format(node: Node, text: Callable[[Node], str], name_of: Callable[[Definition], str]) -> str:
    def listed(nodes: Sequence[Node]) -> str:
        return ", ".join(map(text, nodes))

    match node:
        case Carry():
            return "carry"
        case Size() | Axis():
            return node.name
        case Index():
            terms = ["*".join([str(c)] * (c != 1 or not atoms) + list(map(text, atoms))) for atoms, c in node.terms]
            return " + ".join(terms).replace("+ -1*", "- ").replace("+ -", "- ") or "0"
        case Quotient():
            return f"(({text(node.dividend)}) // ({text(node.divisor)}))"
        case Least():
            return f"min({listed(node.children)})"
        case Const():
            return node.literal
        case Scalar():
            return f"float{node.slot}"
        case IndexValue() | Lookup():
            return f"({text(node.children[0])})"
        case NotNegative():
            return f"({text(node.index)} >= 0)"
        case Load():
            mask = "" if node.mask is TRUE else f" if {text(node.mask)}"
            return f"{name_of(node.source)}[{listed(node.indices)}{mask}]"
        case Reduce():
            return f"{node.reducer}({text(node.body)} for {listed(node.over)})"
        case Apply() if node.primitive.name in _INFIX:
            return f"({f' {_INFIX[node.primitive.name]} '.join(map(text, node.operands))})"
        case Apply():
            return f"{node.dtype if node.primitive.name == 'cast' else node.primitive}({listed(node.operands)})"
    return f"{type(node).__name__}({listed(node.children)})"
