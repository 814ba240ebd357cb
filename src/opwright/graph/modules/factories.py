"""Recipes for variables. A graph has an input for each, and `init` makes a fresh set to bind to them."""

import os
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any

import numpy as np
import torch

from opwright.graph import dtypes
from opwright.graph.core.context import get_current_graph, graphs_open
from opwright.graph.core.graphs import Tensor
from opwright.graph.core.groupings import ReplicaGrouping
from opwright.graph.core.layouts import Layout, shard_count, shard_size
from opwright.graph.core.mapped_files import create_file, file_for, map_file
from opwright.graph.core.names import DotTree, NamedRemoteBuffers, NamedReplicaGrouping, NamedTensors
from opwright.graph.core.remote_buffers import RemoteBuffer
from opwright.graph.core.specs import TensorSpec, spec_of
from opwright.graph.core.tensors import graph_input
from opwright.graph.core.variables import Variable, in_buffer
from opwright.graph.errors import mistake
from opwright.graph.ops.shapes import init

Folder = str | os.PathLike[str] | None


class VariableFactory:
    """`data_iter` is a function that is called for each new variable, or an iterable that has an array for each.

    A variable takes one array for each group of its `replica_grouping`. With a `shard_over` above 1, so many replicas
    of a group share that array, and the graph's input is one shard.
    """

    def __init__(
        self,
        data_iter: Any,
        dtype: Any = None,
        name: str | None = None,
        by_ref: bool = False,
        replica_grouping: ReplicaGrouping | None = None,
        shard_over: int = 1,
    ) -> None:
        self.name = name or "variable"
        self.by_ref = by_ref
        is_data = isinstance(data_iter, np.ndarray | torch.Tensor | Tensor) or not isinstance(data_iter, Iterable)
        if is_data and not callable(data_iter):
            raise mistake(f"the initialiser of {self.name} must be a function or an iterable. Write `lambda: data`.")
        self._ir = get_current_graph().ir if graphs_open() else None
        self._grouping = replica_grouping
        if self._ir:
            self._ir.checked_grouping(replica_grouping)
        self._shards = None if shard_over == 1 else shard_count(shard_over, self.replica_grouping)
        # The first array tells the shape, and is not wasted: it goes to the first variable.
        source = (data_iter() for _ in iter(int, 1)) if callable(data_iter) else iter(data_iter)
        self._source: Any = source
        first = self._next(dtype)
        self._source = chain([first], source)
        self._whole: tuple[int, ...] = first.shape
        self.spec = spec_of(first.shape, first.dtype)
        if self._shards:
            self.spec = spec_of(shard_size(first.shape, self._shards), first.dtype, first.shape)
        self.shape, self.dtype = self.spec
        self.meta_shape = self.spec.meta_shape

    @property
    def replica_grouping(self) -> ReplicaGrouping:
        return self._grouping or (self._ir or get_current_graph().ir).replica_grouping()

    def create_input(self, name: str | None = None) -> Tensor:
        return graph_input(self.shape, self.dtype, name or self.name, self.by_ref, self.meta_shape)

    def create_tensor(
        self, name: str | None = None, empty: bool = False, memmap_dir: Folder = None, read_only_if_exists: bool = False
    ) -> Variable:
        """With `empty` it is zeros. With `memmap_dir` it starts as its file there, which is made if it is missing."""
        data, layout = self._data(name or self.name, empty, memmap_dir, read_only_if_exists)
        created = Variable(data, name or self.name, layout)
        created.is_from_initialiser = not (empty or memmap_dir)
        return created

    def create_remote_tensor(
        self,
        buffer: RemoteBuffer,
        entry: int,
        name: str | None = None,
        empty: bool = False,
        memmap_dir: Folder = None,
        read_only_if_exists: bool = False,
    ) -> Variable:
        """As `create_tensor`, in an entry of a buffer. A mapped variable stays in its file, where stores reach it."""
        data, layout = self._data(name or self.name, empty, memmap_dir, read_only_if_exists)
        created = in_buffer(data, name or self.name, layout, buffer, entry)
        created.is_from_initialiser = not (empty or memmap_dir)
        return created

    def _data(self, name: str, empty: bool, memmap_dir: Folder, is_read_only: bool) -> tuple[np.ndarray, Layout]:
        ir = get_current_graph().ir
        layout = Layout(self._whole, ir.checked_grouping(self._grouping), self._shards)
        if not memmap_dir:
            return self._drawn(layout, empty), layout
        path = file_for(memmap_dir, name)
        taken = (getattr(other.data, "filename", None) for other in ir.variables if isinstance(other, Variable))
        # Names that differ in case alone are one file on macOS.
        if path.exists() and any(other and other.exists() and path.samefile(other) for other in taken):
            raise mistake(f"two variables would share the file {path}. Give each set of variables its own prefix.")
        if is_new := not path.exists():
            create_file(path, self._drawn(layout, empty))
        mode: Any = "r" if is_read_only and not is_new else "r+"
        return map_file(path, TensorSpec(layout.host_shape, self.dtype), mode), layout

    def _drawn(self, layout: Layout, empty: bool) -> np.ndarray:
        arrays = [] if empty else [self._next(self.dtype) for _ in range(layout.grouping.num_groups)]
        for array in arrays:
            if array.shape != self._whole:
                raise mistake(
                    f"the initialiser of {self.name} gave the shape {self._whole} first, and now {array.shape}."
                )
        if not any(array.reshape(-1).view(np.uint8).any() for array in arrays):  # so zeros take no memory
            return np.broadcast_to(np.zeros((), self.dtype.name), layout.host_shape)
        return np.stack(arrays) if len(arrays) > 1 else arrays[0]

    def _next(self, dtype: Any) -> np.ndarray:
        data = next(self._source, None)
        if data is None:
            raise mistake(f"the initialiser of {self.name} gave no array. It needs one for each variable.")
        return dtypes.initial_data(data, dtype, True, f"the initial value of {self.name}")

    def __repr__(self) -> str:
        return f"<factory of {self.spec}>"


class NamedVariableFactories(DotTree[VariableFactory]):
    """A tree of factories."""

    def init(
        self,
        prefix: str | None = None,
        empty: bool = False,
        memmap_dir: Folder = None,
        read_only_if_exists: bool = False,
    ) -> NamedTensors:
        """Fresh variables with unique names, made in alphabetical order. The options are those of `create_tensor`."""
        options = empty, memmap_dir, read_only_if_exists
        return self._each(prefix, lambda factory, key, name: factory.create_tensor(name, *options))

    def init_remote(
        self,
        buffers: NamedRemoteBuffers,
        entry: int = 0,
        prefix: str | None = None,
        empty: bool = False,
        memmap_dir: Folder = None,
        read_only_if_exists: bool = False,
    ) -> NamedTensors:
        """As `init`, with each variable in that entry of the buffer of its name."""
        if absent := [name for name in self.to_dict() if not isinstance(buffers, DotTree) or name not in buffers]:
            raise mistake(f"there is no remote buffer for {absent}. Make them with named_variable_buffers.")
        options = empty, memmap_dir, read_only_if_exists
        return self._each(prefix, lambda f, key, name: f.create_remote_tensor(buffers[key], entry, name, *options))

    def init_zero(self) -> NamedTensors:
        """Tensors of the current graph that are zero at each run."""
        named = self.to_dict().items()
        return NamedTensors.from_dict({name: init(f.shape, f.dtype, name, "zero", f.meta_shape) for name, f in named})

    init_undef = init_zero

    @property
    def replica_groupings(self) -> NamedReplicaGrouping:
        return NamedReplicaGrouping.from_dict({name: f.replica_grouping for name, f in self.to_dict().items()})

    def _each(self, prefix: str | None, create: Callable[[VariableFactory, str, str], Variable]) -> NamedTensors:
        named = zip(*self.unpack(), strict=True)
        return NamedTensors.from_dict({key: create(f, key, f"{prefix}.{key}" if prefix else key) for key, f in named})


def add_variable_input(
    name: str, data_iter: Any, dtype: Any = None, by_ref: bool = False, replica_grouping: ReplicaGrouping | None = None
) -> tuple[Tensor, VariableFactory]:
    """An input of the current graph, and the factory of its variables."""
    factory = VariableFactory(data_iter, dtype, name, by_ref, replica_grouping)
    return factory.create_input(), factory


def add_replica_sharded_variable_input(
    name: str,
    data_iter: Any,
    dtype: Any = None,
    by_ref: bool = False,
    replica_grouping: ReplicaGrouping | None = None,
    shard_over: int | None = None,
) -> tuple[Tensor, VariableFactory]:
    """As `add_variable_input`, for one shard. By default a whole group shares the variable."""
    shards = shard_count(shard_over, get_current_graph().ir.checked_grouping(replica_grouping))
    factory = VariableFactory(data_iter, dtype, name, by_ref, replica_grouping, shards)
    return factory.create_input(), factory
