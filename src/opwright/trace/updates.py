"""What a body writes to its arguments and captured tensors.

A trace stays a pure program, whose leading outputs are the new values of the inputs that were written. That is the
program which is differentiated, batched and exported. `Updates.in_place` gives the one that runs in their memory.
"""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from opwright.ir.definitions import Definition, Program, Scatter, reads_data
from opwright.ir.expressions import FALSE
from opwright.ir.index import ZERO, Index, product
from opwright.ir.node import Node, rewrite
from opwright.ir.patches import in_stored_type
from opwright.trace.context import Unsupported
from opwright.trace.lowerings.elementwise.casts import rounded
from opwright.trace.recording import recorded
from opwright.trace.value import Value

MOST_PATCHES = 256  # of one tensor. Each is a kernel, so a longer loop is better rolled up.

Version = tuple[Definition, Definition]  # a tensor after a write, and the same as a patch of the version before
# Where one tensor is given twice: from a position, among the arguments and then the state's tensors, to the first.
Twins = Mapping[int, int]


class Visibility(enum.IntEnum):
    """What autograd sees of a write."""

    UNSEEN = 0  # it goes through `.data`, or is of running statistics
    COUNTED = 1  # the tensor's version goes up: it goes through `detach`, or is under `no_grad`
    RECORDED = 2  # it becomes part of the tensor's history too


@dataclass(eq=False)
class WriteLog:
    """The writes to one input so far."""

    slot: int
    value: Value
    patches: list[tuple["WriteLog", Version]]  # of all the inputs, in the order of the writes
    visibility: Visibility | None = None  # None until it is written
    is_patched: bool = True  # every write has been to a small part
    covered: Index = ZERO  # the elements of those parts
    count: int = 0

    def note(self, new: Value, patch: Scatter | None, visibility: Visibility) -> Value:
        """The input's value after one more write. A patch is read back from memory, so it is rounded at once."""
        if new.context.is_in_backward:
            raise Unsupported("a backward cannot write to a captured tensor. Update it in forward, or outside the op.")
        old, self.value = self.value, new
        self.visibility = max(visibility, self.visibility or Visibility.UNSEEN)
        self.count += 1
        self.is_patched &= self.count <= MOST_PATCHES
        if patch is None or not self.is_patched or not (patch.mask is FALSE or self._is_small(patch, old)):
            self.is_patched = False
            return new
        new = self.value = recorded(rounded)(new)
        patched = old.definition if patch.mask is FALSE else in_stored_type(Scatter(old.definition, *patch.fields[1:]))
        if new.definition is not old.definition:
            self.patches.append((self, (new.definition, patched)))
        return new

    def _is_small(self, patch: Scatter, whole: Value) -> bool:
        """While the patches together are less work than one pass. At indices from data, only a scatter will do."""
        if not whole.ndim:
            return False
        if any(map(reads_data, patch.indices)):
            return True
        self.covered = whole.context.canonical(self.covered + product(patch.domain))
        return not whole.context.at_least(self.covered, whole.numel)


class Writes:
    """The logs of one trace."""

    def __init__(self) -> None:
        self._logs: list[WriteLog] = []
        self._patches: list[tuple[WriteLog, Version]] = []

    def new_log(self, slot: int, value: Value) -> WriteLog:
        self._logs.append(WriteLog(slot, value, self._patches))
        return self._logs[-1]

    @property
    def written(self) -> list[WriteLog]:
        return [log for log in self._logs if log.visibility is not None]

    def summary(self, values: Sequence[Definition], returned: Sequence[int]) -> "Updates":
        written = {log.slot: log.visibility for log in self._logs if log.visibility is not None}
        versions = tuple(version for log, version in self._patches if log.is_patched)
        return Updates(tuple(written), tuple(written.values()), tuple(values), versions, tuple(returned))


def _is_own(node: Node) -> bool:
    """The body of a loop has inputs of its own."""
    return not isinstance(node, Program)


@dataclass(frozen=True, eq=False)
class Updates:
    slots: tuple[int, ...]  # the input that each of the leading outputs is the new value of
    visibilities: tuple[Visibility, ...]
    values: tuple[Definition, ...]  # those outputs as the rest of the program reads them, never detached
    versions: tuple[Version, ...]
    returned: tuple[int, ...]  # for each tensor in the body's result, its output

    @property
    def definitions(self) -> list[Definition]:
        return [*self.values, *(definition for version in self.versions for definition in version)]

    def rewritten(self, new: Mapping[Any, Any]) -> "Updates":
        versions = tuple((new[version], new[patched]) for version, patched in self.versions)
        return replace(self, values=tuple(new[value] for value in self.values), versions=versions)

    def in_place(self, program: Program) -> Program:
        """`program` is the trace's, or that with more outputs. Whoever reads a patched input reads the patch."""
        outputs, new = (*self.values, *program.outputs[len(self.slots) :]), self.renaming(program)
        return Program(program.inputs, tuple(new.get(out, out) for out in outputs), program.budget, program.layouts)

    def renaming(self, program: Program) -> dict[Any, Any]:
        """From the nodes of `program` to those that `in_place` has for them."""
        given: dict[Any, Any] = {}
        for version, patched in self.versions:
            given = rewrite([patched], given=given, enter=_is_own)
            given[version] = given[patched]
        return given and rewrite([*self.values, *program.outputs], given=given, enter=_is_own)

    def results(self, outputs: Sequence[Any], inputs: Sequence[Any]) -> list[Any]:
        """An updated input that the body returns is that very tensor, as in PyTorch."""
        return [inputs[self.slots[n]] if n < len(self.slots) else outputs[n] for n in self.returned]
