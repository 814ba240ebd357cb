"""Who makes a schedule's decisions: the strategy, the tuning file, a search, or chance."""

import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from opwright.compiler import tuning_file
from opwright.compiler.tuning_file import Choices, Winners
from opwright.ir.sizes import Sizes
from opwright.schedule.kernel import Kernel
from opwright.schedule.target import Target


@dataclass
class Decisions:
    """Those of one kernel. It notes each that is asked for, and passes over a choice that is no longer an option."""

    kernel: str
    sizes: str
    choices: Choices
    chance: random.Random | None = None
    asked: dict[str, tuple[int, Sequence[int]]] = field(default_factory=dict)  # what was taken, and the options

    def __call__(self, name: str, default: int, options: Sequence[int]) -> int:
        wanted = self.chance.choice(options or [default]) if self.chance else self.choices.get(name, default)
        self.asked[name] = wanted if wanted in options else default, options
        return self.asked[name][0]


@dataclass(frozen=True, eq=False)
class Policy:
    winners: Mapping[str, Mapping[str, Choices]] = field(default_factory=dict)
    seed: int | None = None

    def decisions(self, kernel: Kernel, sizes: Sizes, target: Target) -> Decisions:
        digest = hash(tuple(write.digest for write in kernel.writes)) % 2**64
        name = f"{target.cpu}, {target.cores} x {target.language}{' groups' * bool(target.groups)}, {digest:016x}"
        extents = [axis.extent for axis in kernel.axes]
        powers = [(max(1, sizes.hint(extent)).bit_length() + 1) // 2 for extent in extents]
        if name in self.winners:  # only then does the class of sizes matter
            for extent, power in zip(extents, powers, strict=True):
                sizes.at_least(extent, 4 ** (power - 1))
                sizes.at_least(extent, 4**power)
        described = " ".join(f"<{4**power}" for power in powers)
        chance = None if self.seed is None else random.Random(f"{self.seed} {name}")
        return Decisions(name, described, dict(self.winners.get(name, {}).get(described, {})), chance)


_stored: dict[Path, Policy] = {}
_imposed: list[Policy] = []


def current_policy() -> Policy:
    if _imposed:
        return _imposed[-1]
    if (path := tuning_file.location()) not in _stored:
        _stored[path] = Policy(tuning_file.read(path))
    return _stored[path]


def keep(winners: Winners) -> None:
    path = tuning_file.location()
    _stored[path] = Policy(tuning_file.add(path, winners))


@contextmanager
def random_schedules(seed: int) -> Iterator[None]:
    """For testing that every option gives a correct kernel. It affects the ops that are first called inside it."""
    _imposed.append(Policy(seed=seed))
    try:
        yield
    finally:
        _imposed.pop()
