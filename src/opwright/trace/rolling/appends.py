"""A tensor that grows at each step, by `out = cat([out, y])`, is one `cat` of all the pieces."""

from collections import Counter, deque
from collections.abc import Sequence

from opwright.trace.rolling.calls import FEWEST_STEPS, Call
from opwright.trace.rolling.joins import CAT, as_join, is_join
from opwright.trace.rolling.recorder import Recorder


def with_one_join(
    recorder: Recorder, tape: Sequence[Call], roots: Sequence[Call]
) -> tuple[list[Call], dict[Call, Call]] | None:
    """A new tape, and the call on it for each old one. None if nothing grows for long, or is read as it grows."""
    forms = {form for form in {call.form for call in tape} if is_join(form.function)}
    if len(forms) < FEWEST_STEPS:  # each length has a form of its own
        return None
    uses = Counter([*roots, *(operand for call in tape for operand in call.operands)])
    chains: dict[Call, tuple[int, deque[Call], list[Call]]] = {}  # by its last `cat`: dimension, pieces and `cat`s
    for call in tape:
        if call.form not in forms or (join := as_join(call.form.function, *call.arguments())) is None or join.is_stack:
            continue
        earlier = (n for n, x in enumerate(call.operands) if x in chains and uses[x] == 1 and chains[x][0] == join.dim)
        at = next((n for n in earlier if call.operands[n].kind.dtype is call.kind.dtype), None)
        if at is None:
            chains[call] = join.dim, deque(call.operands), []
        else:
            _, pieces, steps = chains[call] = chains.pop(call.operands[at])
            pieces.extendleft(reversed(call.operands[:at]))
            pieces.extend(call.operands[at + 1 :])
            steps.append(call.operands[at])
    chains = {call: chain for call, chain in chains.items() if len(chain[2]) >= FEWEST_STEPS}
    if not chains:
        return None
    dropped, new, calls = {step for _, _, steps in chains.values() for step in steps}, dict[Call, Call](), list[Call]()
    for call in (call for call in tape if call not in dropped):
        if call in chains:
            dim, pieces, _ = chains[call]
            new[call] = recorder.call(calls, CAT, [new.get(piece, piece) for piece in pieces], dim)
        else:
            new[call] = call.with_operands([new.get(operand, operand) for operand in call.operands])
            calls.append(new[call])
    return calls, {root: root for root in roots} | new
