"""Finding the definitions of a pairwise formula, which have an element for each pair of a row and a column.

What reduces over the columns may be read by later pairs of its own row, as a softmax's maximum and sum are. So a block
of rows passes over the columns several times. What reduces over the rows is known only at the end.
"""

from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from opwright.ir.definitions import Define, Definition, Load, Program, domain_of
from opwright.ir.index import ONE, Axis, Index, axes_of, product, total, volume
from opwright.ir.node import postorder
from opwright.ir.recurrences import dependents
from opwright.ir.sizes import Sizes
from opwright.plan.pairs.ties import looks_for_ties
from opwright.plan.statements import is_tiny_reduction
from opwright.plan.sweeps.labels import Label, exact_axis, follow, lane_labels


@dataclass
class PairRegion:
    seed: Definition
    rows: Label  # which every definition of the region has
    columns: Label
    sizes: Sizes
    results: list[Definition] = field(default_factory=list)  # what the rest of the program reads

    @cached_property
    def tensors(self) -> list[Definition]:
        """In order."""
        return [tensor for tensor in postorder(self.results, self.parts) if tensor in self.rows.axes]

    @cached_property
    def pairs(self) -> list[Definition]:
        return list(filter(self.is_pair, self.tensors))

    @cached_property
    def products(self) -> list[Definition]:
        """The pairs that are long reductions."""
        reductions = (t for t in self.pairs if isinstance(t, Define) and t.is_reduction and t not in self.results)
        return [tensor for tensor in reductions if not is_tiny_reduction(tensor, self.sizes)]

    @cached_property
    def roots(self) -> list[Definition]:
        """What is put together from many blocks."""
        return [t for t in self.tensors if t in self.columns.axes and (t in self.results or not self.is_pair(t))]

    @cached_property
    def operands(self) -> list[Definition]:
        """What it reads that is not computed block by block."""
        return list(dict.fromkeys(s for tensor in self.tensors for s in tensor.sources if s not in self.rows.axes))

    @cached_property
    def earlier(self) -> set[Definition]:
        """The operands that read its pairs in some other way, as a gather does. They are computed before the sweep."""
        return set(self.operands).intersection(dependents(self.operands, self.rows.axes.__contains__))

    @cached_property
    def batches(self) -> list[Label]:
        return lane_labels(self.rows, [self.seed], {}, self.columns)

    @property
    def column_bytes(self) -> Index:
        """What its sums read, and add to, for each column."""
        return total(volume(self.own_axes(tensor)) * tensor.dtype.size for tensor in (*self.products, *self.roots))

    @cached_property
    def shared(self) -> list[Definition]:
        """The roots that several blocks of rows add to."""
        return [root for root in self.roots if not self.is_of_one_row(root)]

    @cached_property
    def serial(self) -> list[Label]:
        """The batches that a root reduces over."""
        return [label for label in self.batches if any(map(label.is_reduced_by, self.roots))]

    @property
    def members(self) -> Index:
        """How many parts of the batch share no result."""
        return product(label.extent for label in self.batches if label not in self.serial)

    @cached_property
    def passes(self) -> list[list[Definition]]:
        """The roots of each pass over the columns."""
        known: dict[Definition, int] = {}  # from which pass on
        passes: dict[int, list[Definition]] = {}
        for tensor in self.tensors:
            known[tensor] = max((known.get(source, 0) for source in tensor.sources), default=0)
            if tensor in self.roots:
                passes.setdefault(known[tensor], []).append(tensor)
                known[tensor] += not self.is_pair(tensor)
        return [passes[number] for number in sorted(passes)]

    @cached_property
    def has_ties(self) -> bool:
        computed = dependents(self.tensors, self.products.__contains__)
        return any(looks_for_ties(t) for t in self.tensors if t in computed and t in self.columns.axes)

    def is_pair(self, tensor: Definition) -> bool:
        return tensor in self.rows.dims and tensor in self.columns.dims

    def is_of_one_row(self, root: Definition) -> bool:
        """Whether one block of rows completes its own part of it."""
        is_shared = any(label.is_reduced_by(root) for label in self.batches)
        return root in self.rows.dims and root not in self.columns.dims and not is_shared

    def own_dims(self, tensor: Definition) -> list[int]:
        """Those that a block has whole."""
        labelled = {label.dims.get(tensor) for label in (self.rows, self.columns, *self.batches)}
        return [dim for dim, extent in enumerate(tensor.shape) if extent is not ONE and dim not in labelled]

    def own_axes(self, tensor: Definition) -> list[Axis]:
        """Those of its domain that a block has whole."""
        labelled = {label.axes.get(tensor) for label in (self.rows, self.columns, *self.batches)}
        return [axis for axis in domain_of(tensor) if axis not in labelled]

    def read_by(self, roots: Sequence[Definition], kept: Container[Definition]) -> list[Definition]:
        """The roots and the pairs under them, down to those that are `kept`."""

        def parts(tensor: Definition) -> Sequence[Definition]:
            return () if tensor in kept else [s for s in tensor.sources if self.is_pair(s)]

        return postorder(roots, parts)

    def parts(self, tensor: Definition) -> Sequence[Definition]:
        return tensor.sources if tensor in self.rows.axes else ()


def region_from(
    seed: Definition, dims: Sequence[int], program: Program, sizes: Sizes, reduces_rows: bool = True
) -> PairRegion | None:
    """What follows from the seed, pair by pair or row by row, and the other pairwise tensors that this reads.

    `dims` are the seed's row and column. Unless the region `reduces_rows`, that is left to a second one.
    """
    axes = axes_of(seed.shape)
    rows, columns = (Label(seed.shape[dim], {seed: dim}, {seed: axes[dim]}) for dim in dims)
    region = PairRegion(seed, rows, columns, sizes)
    late: set[Definition] = set()  # what is known only when the sweep is over
    in_memory = set(program.outputs)
    for tensor in program.definitions:
        if tensor is seed or not any(source in rows.axes or source in late for source in tensor.sources):
            continue
        if not (late.isdisjoint(tensor.sources) and isinstance(tensor, Define) and _joins(tensor, region)):
            late.add(tensor)
            in_memory.update(() if isinstance(tensor, Define) else tensor.sources)
        elif tensor not in rows.dims:
            late.add(tensor)
    for tensor in reversed(program.definitions):
        if tensor in in_memory and isinstance(tensor, Define) and isinstance(tensor.body, Load):
            in_memory.add(tensor.body.source)

    def is_result(tensor: Definition) -> bool:
        if not region.is_pair(tensor):
            return tensor in columns.axes and (reduces_rows or tensor in rows.dims)
        return tensor in in_memory and isinstance(tensor, Define) and not isinstance(tensor.body, Load)

    region.results = list(filter(is_result, postorder(program.outputs, lambda t: () if is_result(t) else t.sources)))
    _add_producers(region, program)
    needed = set(region.tensors)
    region.rows, region.columns = rows.among(needed), columns.among(needed)
    return region if seed in needed and all(_agrees(tensor, region) for tensor in region.tensors) else None


def _joins(tensor: Definition, region: PairRegion) -> bool:
    rows, columns = region.rows, region.columns
    reads_pairs = any(source in columns.dims for source in tensor.sources)
    if follow(tensor, rows) and (follow(tensor, columns) if reads_pairs else tensor in rows.dims):
        return True
    for table in (rows.dims, rows.axes):
        table.pop(tensor, None)
    return False


def _add_producers(region: PairRegion, program: Program) -> None:
    """Those that have both a row and a column, or that spread a row's values along the columns."""
    rows, columns = region.rows, region.columns
    needed = set(postorder(region.results, region.parts))
    for tensor in (t for t in reversed(program.definitions) if t in needed and t in columns.axes):
        for load in (load for load in tensor.loads if isinstance(load.source, Define)):
            source, dims = load.source, [_dim_along(load, tensor, label) for label in (rows, columns)]
            if dims[0] is not None and dims[1] is not None and source not in columns.axes:
                for label, dim in ((rows, dims[0]), (columns, dims[1])):
                    label.dims.setdefault(source, dim)
                    label.axes.setdefault(source, axes_of(source.shape)[dim])
                needed.update(source.sources)


def _dim_along(load: Load, reader: Definition, label: Label) -> int | None:
    along = [dim for dim, position in enumerate(load.indices) if label.axes[reader] in position.axes]
    return along[0] if len(along) == 1 and exact_axis(load.indices[along[0]], load.source.shape[along[0]]) else None


def _agrees(tensor: Definition, region: PairRegion) -> bool:
    """Whether it reads the others at its own row and column."""
    return all(
        load.indices[label.dims[load.source]].atom is label.axes.get(tensor, tensor)
        for load in tensor.loads
        for label in (region.rows, region.columns)
        if load.source in label.dims
    ) and all(source in region.rows.dims for source in tensor.sources if source in region.rows.axes)
