"""Interned immutable nodes, and walks over them that never recurse.

Building the same node twice gives the same object, so equality is identity and common subexpressions are shared.
"""

import inspect
import weakref
import zlib
from collections.abc import Callable, Generator, Iterable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar, dataclass_transform

if TYPE_CHECKING:
    from opwright.ir.index import Axis

T = TypeVar("T")
_interned: "weakref.WeakValueDictionary[tuple[Any, ...], Any]" = weakref.WeakValueDictionary()
NO_AXES: "frozenset[Axis]" = frozenset()


class _Derived:
    """What every node works out from its fields when it is made."""

    fields: tuple[Any, ...]
    children: "tuple[Node, ...]"
    axes: "frozenset[Axis]"  # the axes that the node's value depends on
    digest: int  # the same in every process, so that sorting by it gives the same generated code


@dataclass_transform(eq_default=False)
class Node(_Derived):
    """A subclass declares its fields as annotations, and is built from them by position."""

    field_names: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        cls.field_names = tuple(inspect.get_annotations(cls)) or cls.field_names

    def __new__(cls, *fields: Any) -> Self:
        key = (cls, *fields)
        node = _interned.get(key)
        if node is None:
            node = object.__new__(cls)
            node.__dict__.update(zip(cls.field_names, fields, strict=True))
            children: list[Node] = []
            node.fields = fields
            node.digest = _scan(node.stored_form(), children)
            node.children = tuple(children)
            node.axes = node.free_axes()
            getattr(node, "dtype", None)  # found now from its children's, or a long chain would recurse later
            _interned[key] = node
        return node

    def stored_form(self) -> tuple[Any, ...]:
        """A class's name, then fields. Exported programs hold it and tuning files its digest, so it never changes."""
        return type(self).__name__, *self.fields

    def free_axes(self) -> "frozenset[Axis]":
        axes = NO_AXES
        for child in self.children:
            if not child.axes <= axes:
                axes = child.axes if axes <= child.axes else axes | child.axes
        return axes

    @classmethod
    def build(cls, *fields: Any) -> Any:
        """Make the node from changed fields, simplified where the class knows how."""
        return cls(*fields)

    def rebuilt(self, changed: "Mapping[Node, Any]") -> Any:
        """This node with its children looked up in `changed`."""
        if all(changed.get(child, child) is child for child in self.children):
            return self
        return self.build(*_replace(self.fields, changed))


def _scan(field: Any, children: list[Node]) -> int:
    if isinstance(field, Node):
        children.append(field)
        return field.digest
    if isinstance(field, tuple):
        return hash(tuple([_scan(item, children) for item in field]))
    return field if isinstance(field, int) else zlib.crc32(str(field).encode())


def _replace(field: Any, changed: Mapping[Node, Any]) -> Any:
    if isinstance(field, tuple):
        return tuple([_replace(item, changed) for item in field])
    return changed.get(field, field) if isinstance(field, Node) else field


def _all_children(node: Node) -> Iterable[Node]:
    return node.children


def postorder(roots: Iterable[Any], children: Callable[[Any], Iterable[Any]] = _all_children) -> list[Any]:
    """Everything reachable from `roots`, once each, children before parents."""
    order: list[Any] = []
    seen = set()
    stack = [(None, iter(roots))]
    while stack:
        for child in stack[-1][1]:
            if child not in seen:
                seen.add(child)
                stack.append((child, iter(children(child))))
                break
        else:
            order.append(stack.pop()[0])
    return order[:-1]


def rewrite(
    roots: Iterable[Node],
    rule: Callable[[Any, Any], Any] | None = None,
    given: Mapping[Any, Any] | None = None,
    enter: Callable[[Any], bool] = lambda node: True,
) -> dict[Any, Any]:
    """Map every node under `roots` to its rewritten form.

    Nodes in `given` are replaced outright and nodes that fail `enter` are kept. Any other is rebuilt from its
    rewritten children and passed through `rule(original, rebuilt)`.
    """
    changed = dict(given or {})

    def wanted(nodes: Iterable[Node]) -> list[Node]:
        return [node for node in nodes if node not in changed and enter(node)]

    roots = list(roots)
    for node in postorder(wanted(roots), lambda node: wanted(node.children)):
        rebuilt = node.rebuilt(changed)
        changed[node] = rule(node, rebuilt) if rule else rebuilt
    for root in roots:
        changed.setdefault(root, root)
    return changed


def replaced(nodes: Iterable[T], given: Mapping[Any, Any]) -> tuple[T, ...]:
    """Each of `nodes`, with those in `given` replaced wherever they occur."""
    nodes = tuple(nodes)
    return tuple(map(rewrite(nodes, given=given).__getitem__, nodes))  # type: ignore[arg-type]


Steps = Generator[Any, Any, T]


def run_steps(steps: Steps[T]) -> T:
    """Run a recursive generator, in which `yield call(...)` stands for the call, without using Python's stack."""
    stack: list[Steps[Any]] = [steps]
    result: Any = None
    while stack:
        try:
            stack.append(stack[-1].send(result))
            result = None
        except StopIteration as done:
            stack.pop()
            result = done.value
    return result
