"""Choosing between time and memory: store, rematerialise, or work in chunks.

An intermediate within the allowance, twice the op's inputs and outputs, is stored if that saves work. For the larger
ones the candidates are: to nest them all in their consumers, to store those up to each of their sizes, which ends at
what eager PyTorch stores, and to store them a chunk of rows at a time. Each has an estimate of time and of peak memory.
The leanest wins if it is ahead of eager PyTorch. Otherwise memory has a price, which rises steeply past
`WORKING_BYTES`, and the cheapest candidate within the user's limit wins.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce

from opwright.ir.convolutions import Convolution
from opwright.ir.definitions import (
    STORE_ANYTHING,
    Define,
    Definition,
    Input,
    MemoryRule,
    Opaque,
    Program,
    Scan,
    definitions_under,
)
from opwright.ir.index import ZERO, Index, index, total
from opwright.ir.loops import LoopResult
from opwright.ir.node import postorder
from opwright.ir.sizes import Sizes
from opwright.plan.chunks import in_chunks
from opwright.plan.cost import (
    BYTE,
    BYTE_PRICE,
    TOLERABLE_BYTES,
    WORKING_BYTES,
    arithmetic,
    bytes_of,
    eager_time,
    maximum_of,
    peak,
)
from opwright.plan.draft import Draft
from opwright.plan.grouped_products import with_grouped_products
from opwright.plan.inlining import Inliner
from opwright.plan.statements import is_tiny_reduction
from opwright.plan.storage import in_outputs, stored_definitions, stored_sources
from opwright.target import Target

_EXCESS_PRICE = 200  # past the working memory, where a pairwise sum of a few hundred terms is better done again
_AMPLE = 1 << 26  # elements. Past it, even what is small beside the op's weights is not stored without thought.
_TOLERABLE = TOLERABLE_BYTES // WORKING_BYTES  # times the working memory, which grows with the op's tensors
_UNAFFORDABLE = 256  # times the working memory. A slow op is better than none.
_MOST_THRESHOLDS = 4
_DEEPEST = 2  # nested sums within each other, past which they are not even written out for an estimate
_TOO_DEEP = 1 << 16  # the time of each of their elements

# What an op saves cannot depend on its device, which is not always known then.
ANY_TARGET = Target("", "any", frozenset(), 1)


@dataclass(frozen=True)
class Candidate:
    rule: MemoryRule
    time: Index  # of all that touches a large intermediate
    peak_bytes: Index  # of the large intermediates, or under a limit of them all


def settle_memory(draft: Draft) -> None:
    program, sizes = draft.program, draft.sizes
    if not program.memory.is_settled:
        choice = MemoryChoice(program, sizes)
        program = program.with_memory(choice.cheapest([*choice.whole, *filter(None, [choice.chunked(program)])]).rule)
    if program.memory.in_chunks:
        program = in_chunks(program, chunk_bytes(program.memory), sizes, ANY_TARGET).program
    draft.program = program


def chunk_bytes(rule: MemoryRule) -> int:
    return WORKING_BYTES // 2 if rule.limit is None else min(WORKING_BYTES, rule.limit) // 2


class MemoryChoice:
    """For training, `program` is forward and backward together, and its first `forward` outputs are forward's."""

    def __init__(self, program: Program, sizes: Sizes, forward: int | None = None) -> None:
        self._program, self._sizes, self._rule = program, sizes, program.memory
        self._forward = set(definitions_under(program.outputs[:forward]))
        ample = maximum_of([index(_AMPLE), *(tensor.numel for tensor in program.outputs[:forward] if forward)], sizes)
        self._allowance = self._rule.allowance if sizes.at_least(ample, self._rule.allowance) else ample
        if self._rule.limit is not None and not sizes.at_least(self._rule.limit // 64, self._allowance):
            self._allowance = index(self._rule.limit // 64)
        self._large = {tensor for tensor in program.definitions if not sizes.at_least(self._allowance, tensor.numel)}

    @cached_property
    def whole(self) -> list[Candidate]:
        """Those that store whole tensors, leanest first."""
        sizes, thresholds = self._sizes, []
        if self._large:
            stored = [t for t in self._stored(self._program, STORE_ANYTHING) if t in self._large]
            least = maximum_of([self._allowance, *(t.numel for t in self._forced if self._rule.limit is None)], sizes)
            largest_first = sorted({t.numel for t in stored}, key=lambda numel: (-sizes.hint(numel), numel.digest))
            thresholds = [numel for numel in largest_first if not sizes.at_least(least, numel)][:_MOST_THRESHOLDS]
            thresholds = [least, *reversed(thresholds)] if stored else []
        if self._rule.limit is not None:
            thresholds = [ZERO, *(thresholds or [self._allowance])]
        if not thresholds:
            return [Candidate(self._rule, ZERO, ZERO)]
        rules = map(self._rule.settled, thresholds)
        return [Candidate(rule, self._time(rule), self._peak(self._program, rule)) for rule in rules]

    @property
    def may_need_chunks(self) -> bool:
        if not self._large or self._lean_beats_eager:
            return False
        return not self._sizes.at_least(self._working_bytes, self.whole[-1].peak_bytes)

    @property
    def chunk_rule(self) -> MemoryRule:
        return self._rule.settled(self._allowance, in_chunks=True)

    def chunked(self, *programs: Program, extra_bytes: Index = ZERO) -> Candidate | None:
        """Running the `programs` one after another, each in chunks, while `extra_bytes` are kept."""
        everything, rule = self.whole[-1], self.chunk_rule
        if not self.may_need_chunks:
            return None
        found = [in_chunks(p.with_memory(rule), chunk_bytes(rule), self._sizes, ANY_TARGET) for p in programs]
        if not any(chunked.body_bytes is not ZERO for chunked in found):
            return None
        # With two programs, the second computes again what the first did.
        time = everything.time + (self._time(everything.rule, is_forward=True) if len(programs) > 1 else ZERO)
        peaks = (self._peak(chunked.program, chunked.program.memory) + chunked.body_bytes for chunked in found)
        traffic = total(chunked.repeated_bytes for chunked in found)
        return Candidate(rule, time + traffic * BYTE, maximum_of(peaks, self._sizes) + extra_bytes)

    def cheapest(self, candidates: Sequence[Candidate]) -> Candidate:
        """If none is within the limit, the smallest: compiling it says how much is needed."""
        at_least = self._sizes.at_least
        if len(candidates) == 1 or (candidates[0] is self.whole[0] and self._lean_beats_eager):
            return candidates[0]
        most = self._working_bytes * (_UNAFFORDABLE if self._rule.limit is None else 1)
        within = [candidate for candidate in candidates if at_least(most, candidate.peak_bytes)]
        if self._rule.limit is None and at_least(self._working_bytes * _TOLERABLE, self.whole[-1].peak_bytes):
            within = [c for c in within if c is self.whole[-1] or at_least(self._eager_time * 9, c.time * 8)] or within
        if not within:
            return reduce(lambda a, b: a if at_least(b.peak_bytes, a.peak_bytes) else b, candidates)
        return reduce(lambda a, b: a if at_least(self._price(b), self._price(a)) else b, within)

    @cached_property
    def _lean_beats_eager(self) -> bool:
        """Then nothing is gained that would be worth any memory. So it is with most sums over pairs."""
        if self._rule.limit is not None or self._forced:
            return False
        return self._sizes.at_least(self._eager_time, self.whole[0].time)

    @cached_property
    def _eager_time(self) -> Index:
        return total(eager_time(t) for t in self._program.definitions if not self._large.isdisjoint([t, *t.sources]))

    @cached_property
    def _forced(self) -> list[Definition]:
        """The large ones that cannot be nested, such as a convolution's. Others of their size are no great burden."""
        return [tensor for tensor in self._stored(self._program, self._rule.settled(ZERO)) if tensor in self._large]

    @cached_property
    def _working_bytes(self) -> Index:
        if self._rule.limit is not None:
            return index(self._rule.limit)
        return maximum_of(
            [
                index(WORKING_BYTES),
                self._allowance * 4,
                *(bytes_of(t) * 8 for t in self._forced if not isinstance(t, Scan)),
            ],
            self._sizes,
        )

    def _price(self, candidate: Candidate) -> Index:
        excess = maximum_of([candidate.peak_bytes - self._working_bytes], self._sizes)
        return candidate.time + candidate.peak_bytes * BYTE_PRICE + excess * _EXCESS_PRICE

    def _stored(self, program: Program, rule: MemoryRule) -> list[Definition]:
        """Its outputs aside."""
        stored = stored_definitions(program.with_memory(rule), set(), self._sizes, ANY_TARGET)
        results = in_outputs(program)
        return [tensor for tensor in stored if tensor not in results]

    def _peak(self, program: Program, rule: MemoryRule) -> Index:
        if rule.limit is not None:  # the sorted copies count towards it
            program = with_grouped_products(program.with_memory(rule), self._sizes)
        sizes, stored = self._sizes, self._stored(program, rule)
        counted = [t for t in stored if rule.limit is not None or not sizes.at_least(self._allowance, t.numel)]
        kept = set(stored_definitions(program.with_memory(rule), set(), sizes, ANY_TARGET))
        steps = [[tensor, *stored_sources(tensor, kept)] for tensor in program.definitions if tensor in kept]
        readers = Counter(source for step in steps for source in step[1:])
        is_pointwise = (step for step in steps if isinstance(step[0], Define) and not step[0].is_reduction)
        fused = {s for tensor, *sources in is_pointwise for s in sources if readers[s] == 1 and s.shape == tensor.shape}
        counted = [
            tensor for tensor in counted if tensor not in fused or isinstance(tensor, Opaque) or tensor in self._forward
        ]
        return peak(steps, {tensor: bytes_of(tensor) for tensor in counted}, sizes)

    def _time(self, rule: MemoryRule, is_forward: bool = False) -> Index:
        program, sizes = self._program, self._sizes
        kept = set(stored_definitions(program.with_memory(rule), set(), sizes, ANY_TARGET))
        inliner, times = Inliner(program.definitions, kept, sizes, ANY_TARGET), []
        shared: dict[bool, set[object]] = {True: set(), False: set()}
        for tensor in program.definitions:
            if (
                tensor not in kept
                or isinstance(tensor, Input | LoopResult)
                or (is_forward and tensor not in self._forward)
            ):
                continue
            inlined = postorder(tensor.sources, lambda source: () if source in kept else source.sources)
            if rule.limit is None and self._large.isdisjoint([tensor, *inlined]):
                continue
            if isinstance(tensor, Convolution):
                times.append(tensor.multiplications)
            elif _depth(inlined, kept, sizes) > _DEEPEST:
                times.append(total(source.numel for source in inlined) * _TOO_DEEP)
            else:
                times.append(arithmetic(inliner.statement(tensor), sizes, shared[tensor in self._forward]))
        return total(times)


def _depth(inlined: Sequence[Definition], kept: set[Definition], sizes: Sizes) -> int:
    """Of the reductions that are nested in each other."""
    depths: dict[Definition, int] = {}
    for tensor in inlined:
        is_nested = isinstance(tensor, Define) and tensor.is_reduction and not is_tiny_reduction(tensor, sizes)
        depths[tensor] = 0 if tensor in kept else max(map(depths.__getitem__, tensor.sources), default=0) + is_nested
    return max(depths.values(), default=0)
