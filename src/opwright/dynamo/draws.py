"""Random operators as pure functions of a seed, so that backward can compute one again and get the same numbers."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from opwright.ops.fused import Fused
from opwright.trace.lowerings.creation.random import drawing_from
from opwright.trace.symbolic import Symbolic


@dataclass(frozen=True)
class Seeded:
    """A graph's target in place of a random operator. It takes that operator's arguments, and a 0-d int64 `seed`."""

    operator: Any

    @property
    def __name__(self) -> str:  # FX names the call after it
        return f"seeded_{self.operator.__name__.partition('.')[0]}"

    def __call__(self, *args: Any, seed: torch.Tensor, **kwargs: Any) -> Any:
        if not isinstance(seed, Symbolic):  # outside a region it must draw what it draws inside one
            return _on_its_own(self)(args, seed, kwargs)
        with drawing_from(seed.cell.read()):
            return self.operator(*args, **kwargs)


def operator_of(target: Any) -> Any:
    return target.operator if isinstance(target, Seeded) else target


@cache
def _on_its_own(seeded: Seeded) -> Fused:
    return Fused(lambda args, seed, kwargs: seeded(*args, seed=seed, **kwargs), stores_anything=True)
