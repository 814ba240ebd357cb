"""Trees of names, such as `variables.block.gain`."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic, Self, TypeVar

import numpy as np

from opwright.graph.core.context import get_current_graph
from opwright.graph.core.graphs import Tensor
from opwright.graph.core.groupings import ReplicaGrouping
from opwright.graph.core.remote_buffers import RemoteBuffer
from opwright.graph.core.specs import TensorSpec
from opwright.graph.errors import mistake

Leaf = TypeVar("Leaf")


class DotTree(Generic[Leaf]):
    """Children are attributes, or items for a number or the name of a method. A dotted key is a path."""

    def __init__(self, **children: Any) -> None:
        self._children: dict[str, Any] = {}
        for key, child in children.items():
            self.insert(key, child)

    def __getattr__(self, key: str) -> Any:
        if key.startswith("__") or key == "_children":
            raise AttributeError(key)
        try:
            return self.get(key)
        except KeyError as error:
            raise AttributeError(*error.args) from None

    def __setitem__(self, key: str | int, value: Any) -> None:
        self.insert(key, value, overwrite=True)

    def __setattr__(self, key: str, value: Any) -> None:
        if key.startswith("__") or key == "_children":
            super().__setattr__(key, value)
        else:
            self[key] = value

    def get(self, key: str | int) -> Any:
        if isinstance(key, int) and key < 0:
            key += max((int(name) for name in self._children if name.isdecimal()), default=-1) + 1
        first, _, rest = str(key).partition(".")
        if first not in self._children or (rest and not isinstance(self._children[first], DotTree)):
            raise KeyError(f"there is no name {key!r}. The names here are {self.keys()}.")
        return self._children[first].get(rest) if rest else self._children[first]

    __getitem__ = get
    __iter__ = None  # without this, Python would iterate by asking for items 0, 1, 2, ...

    def __contains__(self, key: str | int) -> bool:
        first, _, rest = str(key).partition(".")
        child = self._children.get(first)
        return first in self._children and (not rest or (isinstance(child, DotTree) and rest in child))

    def insert(self, key: str | int, value: Any, overwrite: bool = False) -> None:
        *path, last = parts = str(key).split(".")
        if not all(part.isidentifier() or part.isdecimal() for part in parts):
            raise mistake(f"{key!r} is not a valid name. Use Python identifiers or numbers, joined by dots.")
        tree = self
        for part in path:
            tree = tree._children.setdefault(part, type(self)())
            if not isinstance(tree, DotTree):
                raise mistake(f"the name {part!r} is used twice, so {key!r} cannot be added. Choose another name.")
        if last in tree._children and not overwrite:
            raise mistake(f"the name {key!r} is used twice: it already exists. Choose another name.")
        # An empty tree is kept itself, since it can only be there to be filled later.
        tree._children[last] = value.copy() if isinstance(value, DotTree) and value.keys() else value

    def update(self, values: "DotTree[Leaf]", overwrite: bool = False) -> None:
        for key, value in values.to_dict().items():
            self.insert(key, value, overwrite)

    def pop(self, key: str | int) -> Any:
        path, _, last = str(key).rpartition(".")
        return (self.get(path) if path else self)._children.pop(last)

    def copy(self) -> Self:
        tree = type(self)()
        tree._children = {
            key: item.copy() if isinstance(item, DotTree) else item for key, item in self._children.items()
        }
        return tree

    def filter_keys(self, keys: Iterable[str | int]) -> Self:
        return self.from_dict({key: self.get(key) for key in keys})

    def len(self) -> int:
        return len(self._children)

    def len_flat(self) -> int:
        return len(self.to_dict())

    def keys(self) -> list[str]:
        return list(self._children)

    def values(self) -> list[Any]:
        return list(self._children.values())

    def keys_flat(self) -> list[str]:
        return list(self.to_dict())

    def values_flat(self) -> list[Leaf]:
        return list(self.to_dict().values())

    def to_dict(self) -> dict[str, Leaf]:
        """Each leaf under its dotted path."""
        flat: dict[str, Leaf] = {}
        for key, child in self._children.items():
            is_tree = isinstance(child, DotTree)
            flat |= {f"{key}.{rest}": leaf for rest, leaf in child.to_dict().items()} if is_tree else {key: child}
        return flat

    @classmethod
    def from_dict(cls, d: Mapping[Any, Any]) -> Self:
        tree = cls()
        for key, value in d.items():
            tree.insert(key, cls.from_dict(value) if isinstance(value, Mapping) else value)
        return tree

    def unpack(self) -> tuple[list[str], list[Leaf]]:
        """The paths, sorted, and their leaves."""
        flat = self.to_dict()
        return sorted(flat), [flat[key] for key in sorted(flat)]

    @classmethod
    def pack(cls, keys: Iterable[str | int], values: Iterable[Leaf]) -> Self:
        return cls.from_dict(dict(zip(keys, values, strict=True)))

    def map(self, fn: Callable[[Leaf], Any]) -> Self:
        return self.from_dict({key: fn(leaf) for key, leaf in self.to_dict().items()})

    def to_mapping(self, values: "DotTree[Any]") -> dict[Leaf, Any]:
        """From this tree's leaves to those with the same names in `values`."""
        theirs = values.to_dict()
        return {leaf: theirs[key] for key, leaf in self.to_dict().items() if key in theirs}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.to_dict()})"


class NamedTensors(DotTree[Tensor]):
    """A tree of tensors."""

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """Sorted by name, so two trees with the same names line up."""
        return tuple(self.unpack()[1])

    @property
    def named_tensors(self) -> dict[str, Tensor]:
        return self.to_dict()

    def remap(self, mapping: Mapping[Tensor, Tensor]) -> Self:
        return self.map(mapping.__getitem__)


class NamedTensorData(DotTree[np.ndarray]):
    """A tree of arrays."""


class NamedRemoteBuffers(DotTree[RemoteBuffer]):
    """A tree of remote buffers."""


class NamedReplicaGrouping(DotTree[ReplicaGrouping]):
    """A tree of replica groupings."""

    @classmethod
    def build_groups(cls, names: Iterable[str], value: ReplicaGrouping | None = None) -> Self:
        """The same grouping under every name. By default it is one group of all the replicas."""
        return cls.from_dict(dict.fromkeys(names, value or get_current_graph().ir.replica_grouping()))


def sanitise(name: str) -> str:
    """The nearest Python identifier."""
    identifier = re.sub(r"\W", "_", name)
    return f"_{identifier}" if identifier[:1].isdigit() else identifier


def named_tensors(given: Any, taker: str) -> NamedTensors:
    """From a tree, or from a mapping of names to tensors and trees."""
    is_named = isinstance(given, Mapping) and all(isinstance(key, str | int) for key in given)
    tree = NamedTensors.from_dict(given) if is_named else given
    if not isinstance(tree, NamedTensors) or not all(isinstance(leaf, Tensor) for leaf in tree.values_flat()):
        raise mistake(f"{taker} takes named tensors, such as `args.init()` gives, but got {given!r}.")
    return tree


def differences(expected: Mapping[str, TensorSpec], given: Mapping[str, TensorSpec]) -> str:
    """Every missing, extra and misshapen name, or nothing if there is none."""
    kinds = {
        "missing": [name for name in expected if name not in given],
        "extra": [name for name in given if name not in expected],
        "misshapen": [
            f"{name} is {given[name]} and should be {spec}"
            for name, spec in expected.items()
            if name in given and given[name] != spec
        ],
    }
    return "; ".join(f"{kind}: {', '.join(names)}" for kind, names in kinds.items() if names)
