"""What a loop over time can afford to store for all its steps."""

from collections.abc import Collection
from functools import cached_property

from opwright.ir.definitions import STORE_ANYTHING, Define, Definition, Program
from opwright.ir.index import ZERO, Index, index, total
from opwright.ir.node import postorder
from opwright.ir.recurrences import Recurrence
from opwright.ir.reductions import MAX, MIN, Reduce
from opwright.ir.sizes import Sizes
from opwright.plan.cost import BYTE_PRICE, TOLERABLE_BYTES, WORKING_BYTES, bytes_of, operations
from opwright.plan.statements import is_tiny_reduction
from opwright.plan.storage import stored_definitions
from opwright.target import Target

_SHORTEST_STRETCH = 32


class Footprint:
    """Sizes are compared step by step where they can be, so that the answers hold for every length."""

    def __init__(self, program: Program, sizes: Sizes, target: Target) -> None:
        self.program, self.sizes, self.target = program, sizes, target
        self._rule = program.memory

    @cached_property
    def stored(self) -> set[Definition]:
        """What would be worth storing if memory were free. Any answer gives a correct sweep, so it leaves no guards."""
        unguarded = Sizes(self.sizes.values)
        return set(stored_definitions(self.program.with_memory(STORE_ANYTHING), set(), unguarded, self.target))

    def fits(self, tensor: Definition, length: Index) -> bool:
        """Whether it is within the allowance."""
        (allowed, _), (own, inexact) = self._rule.allowance.divided(length), tensor.numel.divided(length)
        if allowed is ZERO or inexact is not ZERO:
            return self.sizes.at_least(self._rule.allowance, tensor.numel)
        return self.sizes.at_least(allowed, own)

    def keeps_history(self, recurrence: Recurrence) -> bool:
        """Whether its states are better stored for all steps than computed again from checkpoints."""
        if all(self.fits(history, recurrence.length) for history in recurrence.histories):
            return True
        stored_bytes = total(map(bytes_of, recurrence.histories))
        repeated = total(map(operations, self._replayed(recurrence)))
        is_cheaper = self._rule.limit is None and self.sizes.at_least(repeated, stored_bytes * BYTE_PRICE)
        return is_cheaper and self.sizes.at_least(TOLERABLE_BYTES, stored_bytes)

    def kept_inside(self, recurrence: Recurrence) -> list[Definition]:
        """The reductions of the opened body that are stored, so that taking the steps again need not repeat them."""
        return [t for t in recurrence.opened_inside if self._is_long(t) and self.fits(t, recurrence.length)]

    def can_resume(self, recurrence: Recurrence, kept: Collection[Definition]) -> bool:
        """Terms are compared with a stored maximum, so they must have the same bits in every sweep. A sum may not."""
        if not any(self._is_long(t) or not isinstance(t, Define) for t in self._replayed(recurrence)):
            return True
        extremes = [t for t in kept if isinstance(t, Define) and isinstance(t.body, Reduce) and t.dtype.is_float]
        extremes = [t for t in extremes if isinstance(t.body, Reduce) and t.body.reducer in (MAX, MIN)]
        terms = postorder([s for t in extremes for s in t.sources], lambda t: () if t in kept else t.sources)
        return set(recurrence.histories).isdisjoint(terms)

    def interval(self, recurrence: Recurrence) -> Index:
        """The steps between checkpoints. More if those would outweigh the op, the working memory and a stretch."""
        steps, state_bytes = _SHORTEST_STRETCH, total(map(bytes_of, recurrence.finals))
        length, limit, at_least = recurrence.length, self._rule.limit, self.sizes.at_least
        allowed = self._rule.allowance.divided(length)[0] if limit is None else ZERO
        most = WORKING_BYTES // 2 if limit is None else limit // 4
        while not (at_least(allowed * steps, state_bytes) or at_least(most * steps, length * state_bytes)):
            if not at_least(length, 4 * steps * steps):
                break
            steps *= 2
        return index(steps)

    def _replayed(self, recurrence: Recurrence) -> list[Definition]:
        kept, inside = set(self.kept_inside(recurrence)), recurrence.opened_inside
        reached = postorder(recurrence.opened, lambda t: t.sources if t in inside and t not in kept else ())
        return [t for t in reached if t in inside and t not in kept and t not in recurrence.histories]

    def _is_long(self, tensor: Definition) -> bool:
        return isinstance(tensor, Define) and tensor.is_reduction and not is_tiny_reduction(tensor, self.sizes)
