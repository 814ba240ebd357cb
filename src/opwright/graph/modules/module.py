"""Modules, which build a graph together with the recipes for its variables."""

import inspect
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

from opwright.graph.building.ir import get_ir
from opwright.graph.core.context import graphs_open
from opwright.graph.core.graphs import Tensor
from opwright.graph.core.groupings import ReplicaGrouping
from opwright.graph.core.layouts import shard_count
from opwright.graph.core.names import NamedTensors
from opwright.graph.errors import mistake
from opwright.graph.gradients.connections import GradGraphInfo
from opwright.graph.gradients.own_gradients import hand_written_gradient
from opwright.graph.modules.binding import GraphWithNamedArgs
from opwright.graph.modules.cache import GraphCache, has_own_hash, is_plain, signature_of
from opwright.graph.modules.factories import NamedVariableFactories, VariableFactory
from opwright.trace.trees import leaves_of


@dataclass
class _Build:
    """What one `build` or `build_grad` has declared. A module itself keeps nothing, so it can build many graphs."""

    root: "Module"
    aux: Any = field(default_factory=dict)
    var_grad: dict[str, Tensor] = field(default_factory=dict)
    factories: NamedVariableFactories = field(default_factory=NamedVariableFactories)
    args: NamedTensors = field(default_factory=NamedTensors)
    paths: dict[int, str] = field(default_factory=dict)
    # The variables of modules that were made in `build`, and get their names when they are put in an attribute.
    unnamed: list[tuple["Module", str, VariableFactory]] = field(default_factory=list)
    depth: int = field(default_factory=lambda: graphs_open() + 1)  # tells its own graph from those made inside it

    def declare(self, path: str, factory: VariableFactory, tensor: Tensor) -> Tensor:
        if path in self.factories:
            raise mistake(
                f"the name {path!r} is used twice: it already exists. Choose another name, or to share variables, "
                "create the child's graph, bind it to add_variable_inputs, and call that twice."
            )
        self.factories.insert(path, factory)
        self.args.insert(path, tensor)
        return tensor

    def path(self, module: "Module") -> str:
        """The attributes that lead from the root to the module, each followed by a dot."""
        if id(module) not in self.paths:
            self.paths = {id(item): path for path, item in reversed(_contents(self.root)) if isinstance(item, Module)}
        if id(module) not in self.paths:
            raise mistake(
                f"this {type(module).__name__} has no name in {type(self.root).__name__}, so its variables have none. "
                "Keep it in an attribute, or use call_module."
            )
        return self.paths[id(module)]


def _contents(root: "Module") -> list[tuple[str, Any]]:
    """What a module holds in its attributes, its children and their containers, the nearest first."""
    found: list[tuple[str, Any]] = [("", root)]
    seen = set()
    for path, item in found:
        if isinstance(item, Module | list | tuple | dict) and id(item) not in seen:
            seen.add(id(item))
            held = vars(item) if isinstance(item, Module) else item
            children = held.items() if isinstance(held, dict) else enumerate(held)
            found += [(f"{path}{key}.", child) for key, child in children]
    return found


class _Builds(threading.local):
    def __init__(self) -> None:
        self.open: list[_Build] = []


_BUILDS = _Builds()


@contextmanager
def _building(build: _Build) -> Iterator[_Build]:
    _BUILDS.open.append(build)
    try:
        yield build
    finally:
        _BUILDS.open.pop()


def _current(module: "Module") -> _Build:
    if not _BUILDS.open or _BUILDS.open[-1].depth != graphs_open():
        name = type(module).__name__
        raise mistake(f"{name} declares a variable or a gradient, so its graph must be made by {name}().create_graph.")
    return _BUILDS.open[-1]


class Module:
    """Write `build`, and optionally `build_grad`. With `cache`, equal arguments and settings give the same graph."""

    _graph_cache: GraphCache | None = None

    def __init__(self, cache: bool | GraphCache | None = False) -> None:
        self._graph_cache = cache if isinstance(cache, GraphCache) else GraphCache() if cache else None

    def build(self, *args: Any, **kwargs: Any) -> Any:
        """Adds the module's ops to the current graph."""
        raise NotImplementedError(f"{type(self).__name__} needs a `build` method.")

    def build_grad(self, *args: Any) -> Any:
        """Takes the outputs' gradients and returns the inputs'. Those of the variables go in `self.var_grad`."""
        raise NotImplementedError(f"{type(self).__name__} has no `build_grad` method.")

    @property
    def implements_grad_graph(self) -> bool:
        return type(self).build_grad is not Module.build_grad

    @property
    def aux(self) -> Any:
        """A dictionary that `build` fills with what `build_grad` will read."""
        return _current(self).aux

    @property
    def var_grad(self) -> dict[str, Tensor]:
        """Where `build_grad` puts the gradient of each variable, by name."""
        return _current(self).var_grad

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.implements_grad_graph:
            return self.build(*args, **kwargs)
        # Only a graph of its own can have a gradient of its own.
        outputs = self._outline(self, None, *args, **kwargs)
        return outputs[0] if len(outputs) == 1 else outputs

    def create_graph(self, *args: Any, **kwargs: Any) -> tuple[NamedVariableFactories, GraphWithNamedArgs]:
        """The recipes for the variables, and the graph, whose inputs are the tensor arguments and then those."""
        made = self._graph_cache.made if self._graph_cache else {}

        def current_key() -> Any:
            is_listed = self._graph_cache and not has_own_hash(self)
            settings = [entry for entry in _contents(self) if is_plain(entry[1])] if is_listed else []
            return signature_of(self, [settings, *args], kwargs)

        if (key := current_key()) not in made:
            with _building(_Build(self)) as build:
                graph = get_ir().create_graph(self, *args, **kwargs)
            for module, key_there, factory in build.unnamed:
                build.declare(build.path(module) + key_there, factory, module[key_there])
            if self.implements_grad_graph:
                graph.own_gradient = partial(self._gradient, GraphWithNamedArgs(graph, build.args), build.aux)
            lost = graph.written() - graph.by_ref
            if names := [name for name, tensor in build.args.to_dict().items() if tensor in lost]:
                warnings.warn(f"only copies of {names} are updated. Declare them with by_ref=True.", stacklevel=2)
            made[key] = made[current_key()] = build, graph  # `build` itself may have set attributes
        build, graph = made[key]
        return build.factories.copy(), GraphWithNamedArgs(graph, build.args.copy())

    def add_variable_input(
        self,
        name: str,
        data_iter: Any,
        dtype: Any = None,
        by_ref: bool = False,
        replica_grouping: ReplicaGrouping | None = None,
        overwrite: bool = False,
    ) -> Tensor:
        """An input for a variable. `data_iter` makes its initial value, which is cast to `dtype`.

        With `by_ref`, the graph's updates in place reach the variable. Each group of a `replica_grouping` has a value
        of its own. Dotted names always merge, and a name cannot be used twice even with `overwrite`.
        """
        factory = VariableFactory(data_iter, dtype, str(name), by_ref, replica_grouping)
        return self.add_variable_factory(factory, str(name))

    def add_replica_sharded_variable_input(
        self,
        name: str,
        data_iter: Any,
        dtype: Any = None,
        by_ref: bool = False,
        replica_grouping: ReplicaGrouping | None = None,
        shard_over: int | None = None,
    ) -> Tensor:
        """An input for this replica's shard of a variable, which by default its whole group shares."""
        shards = shard_count(shard_over, get_ir().checked_grouping(replica_grouping))
        factory = VariableFactory(data_iter, dtype, str(name), by_ref, replica_grouping, shards)
        return self.add_variable_factory(factory, str(name))

    def add_variable_factory(self, variable_f: VariableFactory, name: str | None = None) -> Tensor:
        build = _current(self)
        path = build.path(self) + (variable_f.name if name is None else name)
        return build.declare(path, variable_f, variable_f.create_input(path))

    def add_variable_inputs(
        self, name: str | int, variable_f: NamedVariableFactories, overwrite: bool = False
    ) -> NamedTensors:
        """Inputs for a fresh set of another graph's variables, ready to be bound to that graph.

        With `overwrite` they may join others under the same name.
        """
        build = _current(self)
        if not isinstance(variable_f, NamedVariableFactories):
            raise mistake(f"add_variable_inputs takes the factories that create_graph gives, but got {variable_f!r}.")
        if (path := build.path(self) + str(name)) not in build.factories or not overwrite:
            build.factories.insert(path, NamedVariableFactories())
        factories = variable_f.to_dict().items()
        return NamedTensors.from_dict({key: self.add_variable_factory(f, f"{name}.{key}") for key, f in factories})

    def call_module(self, module: "Module", name: str | None = None) -> Any:
        """A function that creates the module's graph and calls it, with its variables under `name`."""
        return partial(self._outline, module, name or type(module).__name__)

    @classmethod
    def from_list(cls, sub_modules: Sequence["Module"]) -> Self:
        """A module whose children are named 0, 1, 2, ..."""
        module = cls()
        vars(module).update((str(position), child) for position, child in enumerate(sub_modules))
        return module

    @classmethod
    def from_variable_factories(cls, inputs: Sequence[VariableFactory]) -> Self:
        """In `build`, a module whose items 0, 1, 2, ... are inputs for these variables. Keep it in an attribute."""
        module = cls()
        for position, factory in enumerate(inputs):
            _current(module).unnamed.append((module, str(position), factory))
            setattr(module, str(position), factory.create_input())
        return module

    def get(self, key: str | int) -> Any:
        return getattr(self, str(key))

    def __getitem__(self, key: str | int) -> Any:
        return getattr(self, str(key))

    def __iter__(self) -> Iterator["Module"]:
        return (child for key, child in vars(self).items() if key.isdecimal())

    def _outline(self, module: "Module", name: str | None, /, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        factories, graph = module.create_graph(*args, **kwargs)
        prefix = f"{name}." if name else ""
        variables = {key: self.add_variable_factory(f, prefix + key) for key, f in factories.to_dict().items()}
        given = list(inspect.signature(module.build).bind(*args, **kwargs).arguments.values())
        return graph.bind(variables).call(
            [leaf for leaf in leaves_of(given) if isinstance(leaf, Tensor | NamedTensors)]
        )

    def _gradient(
        self, forward: GraphWithNamedArgs, aux: Any, provided: Sequence[Tensor], required: Sequence[Tensor]
    ) -> GradGraphInfo:
        def run(saved: Any, gradients: Sequence[Tensor]) -> tuple[Any, dict[str, Tensor]]:
            with _building(_Build(self, saved, depth=graphs_open())) as build:
                return self.build_grad(*gradients), build.var_grad

        return hand_written_gradient(forward.graph, forward.args.to_dict(), aux, run, provided, required)
