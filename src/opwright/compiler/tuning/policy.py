"""Who makes a schedule's decisions: the strategy, the tuning file, a search, or chance."""

import json
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from opwright.compiler.tuning.winners import Choices
from opwright.ir.kernel.nodes import Kernel
from opwright.ir.sizes import Sizes
from opwright.runtime import disk_cache
from opwright.target import Target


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

    @cached_property
    def fingerprint(self) -> str:
        return disk_cache.key_of(json.dumps([self.winners, self.seed], sort_keys=True))

    def decisions(self, kernel: Kernel, sizes: Sizes, target: Target) -> Decisions:
        digest = hash(tuple(write.digest for write in kernel.writes)) % 2**64
        name = f"{target.cpu}, {target.cores} x {target.language}{' groups' * bool(target.work_groups)}, {digest:016x}"
        extents = [axis.extent for axis in kernel.axes]
        powers = [(max(1, sizes.hint(extent)).bit_length() + 1) // 2 for extent in extents]
        if name in self.winners:  # only then does the class of sizes matter
            for extent, power in zip(extents, powers, strict=True):
                sizes.at_least(extent, 4 ** (power - 1))
                sizes.at_least(extent, 4**power)
        described = " ".join(f"<{4**power}" for power in powers)
        chance = None if self.seed is None else random.Random(f"{self.seed} {name}")
        return Decisions(name, described, dict(self.winners.get(name, {}).get(described, {})), chance)
