"""Passing shards from neighbour to neighbour, so that each rank sees every shard once and holds two at a time."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from opwright.collectives.agreement import gather_text, require_same
from opwright.collectives.buffers import accumulator_dtype
from opwright.collectives.replicas import Replicas
from opwright.collectives.transport import exchange, in_flight

_CALL = "ring_reduce"


@dataclass(frozen=True)
class Ring:
    """The ranks, and `shapes[owner][i]`, the shape of the i-th tensor that rank `owner` sends round."""

    replicas: Replicas
    shapes: list[list[list[int]]]

    def is_vacant(self, owner: int) -> bool:
        """Whether `owner` has no elements to send though some rank has. A minimum over none would be an error."""

        # A tensor of one shape on every rank, such as a parameter, says nothing about who holds elements.
        varying = [shapes for shapes in zip(*self.shapes, strict=True) if any(shape != shapes[0] for shape in shapes)]

        def empty(rank: int) -> bool:
            return all(0 in shapes[rank] for shapes in varying)

        return empty(owner) and not all(map(empty, range(len(self.shapes))))

    def with_copies_of(self, indices: Sequence[int]) -> "Ring":
        """The ring on which further tensors travel too, shaped like those at `indices`."""
        return replace(self, shapes=[[*shapes, *(shapes[i] for i in indices)] for shapes in self.shapes])


def form_ring(call: str, shards: Sequence[Tensor], replicas: Replicas) -> Ring:
    """Tells every rank the shapes of every other's shards, and raises on all of them unless all give one `call`."""
    text = f"{call}\n{json.dumps([shard.shape for shard in shards])}"
    replies = [reply.partition("\n") for reply in gather_text(text, shards[0].device, replicas)]
    require_same([theirs for theirs, _, _ in replies])
    return Ring(replicas, [json.loads(shapes) for _, _, shapes in replies])


def circulate(
    ring: Ring,
    shards: Sequence[Tensor],
    visit: Callable[[int, Sequence[Tensor]], Sequence[Tensor]],
    returning: Sequence[int] = (),
) -> list[Tensor]:
    """Calls `visit(owner, their_shards)` for every rank, this one first, while the next rank's shards arrive.

    `visit` returns a term for each index in `returning`, shaped like that shard. Running sums of those terms follow
    the shards one step behind and end at their owner. The result is the sums for this rank's shards.
    """
    replicas = ring.replicas
    before, after = replicas.peer(-1), replicas.peer(1)

    def room_for_shards(owner: int) -> list[Tensor]:
        return [shard.new_empty(shape) for shard, shape in zip(shards, ring.shapes[owner], strict=True)]

    def room_for_sums(owner: int) -> list[Tensor]:
        return [shards[i].new_empty(ring.shapes[owner][i], dtype=accumulator_dtype(shards[i].dtype)) for i in returning]

    def step(distance: int, held: Sequence[Tensor], sums: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        owner, last = replicas.peer(distance), distance == replicas.size - 1
        next_held = [] if last else room_for_shards(replicas.peer(distance + 1))
        earlier = room_for_sums(owner) if sums else []
        sends = [(before, x) for x in (sums if last else [*held, *sums])]
        with in_flight(_CALL, replicas, sends, [(after, x) for x in next_held + earlier]):
            terms = room_for_sums(owner) if ring.is_vacant(owner) else visit(owner, held)
        if earlier:
            return next_held, [total.add_(term) for total, term in zip(earlier, terms, strict=True)]
        return next_held, [term.to(accumulator_dtype(term.dtype)) for term in terms]

    held, own_terms = step(0, shards, [])
    sums: list[Tensor] = []
    for distance in range(1, replicas.size):
        held, sums = step(distance, held, sums)
    totals = room_for_sums(replicas.rank)
    exchange(_CALL, replicas, [(before, x) for x in sums], [(after, x) for x in totals])
    return [total.add_(term) for total, term in zip(totals, own_terms, strict=True)]
