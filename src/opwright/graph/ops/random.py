"""Random numbers as a function of a seed, which is two uint32 words. A seed of None is drawn anew at each call."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from opwright.graph import dtypes
from opwright.graph.building.recording import compute, value_of
from opwright.graph.core.context import get_current_graph
from opwright.graph.core.graphs import Tensor
from opwright.graph.core.groupings import ReplicaGrouping
from opwright.graph.core.specs import TensorSpec, spec_of
from opwright.graph.core.variables import Variable, variable
from opwright.graph.errors import mistake


def create_seeds(
    seed: int, offset: int = 0, batches_per_step: int = 1, gradient_accumulation_factor: int = 1, replicas: int = 1
) -> np.ndarray:
    """Unrelated seeds, with an axis for each count that is above 1. Give each run another `offset`."""
    shape = [count for count in (batches_per_step, gradient_accumulation_factor, replicas) if count > 1]
    return np.random.default_rng([seed, offset]).integers(2**32, size=(*shape, 2), dtype=np.uint32)


def seed_variable(seed: int, replica_grouping: ReplicaGrouping | None = None) -> tuple[Variable, Tensor]:
    """A variable that holds a seed, twice: for a session, and for ops. By default each replica's differs.

    The replicas of one group have the same seed. Add 1 to it at each run.
    """
    ir = get_current_graph().ir
    grouping = ir.replica_grouping(group_size=1) if replica_grouping is None else ir.checked_grouping(replica_grouping)
    created = variable(create_seeds(seed, replicas=grouping.num_groups), name="random_seed", replica_grouping=grouping)
    return created, created


def _seeded(name: str, seed: Tensor | None, function: Callable[..., Any], *args: Any) -> Any:
    if seed is not None:
        if not isinstance(seed, Tensor) or seed.spec != ((2,), dtypes.uint32):
            raise mistake(f"a seed is a uint32 tensor of shape (2,), as from create_seeds, or None. Got {seed!r}.")
        # The multiplier keeps neighbouring seeds apart, since the draws within an op take consecutive keys.
        seed = compute("key", lambda words: ((words[0].long() << 32) | words[1].long()) * 0x2545F4914F6CDD1D, seed)
    return compute(name, function, *args, seed=seed)


def split_random_seed(seed: Tensor, n: int = 2) -> tuple[Tensor, ...]:
    """`n` seeds that are unrelated to this one and to each other."""
    return _seeded("split_random_seed", seed, lambda: torch.randint(2**32, (n, 2)).to(torch.uint32).unbind())


def dropout(t: Tensor, seed_tensor: Tensor | None, p: float) -> Tensor:
    return _seeded("dropout", seed_tensor, torch.dropout, value_of(t), float(p), True)


def random_uniform(
    seed_tensor: Tensor | None, shape: Iterable[int], low: float = 0.0, high: float = 1.0, dtype: Any = dtypes.float32
) -> Tensor:
    return _drawn("random_uniform", seed_tensor, spec_of(shape, dtype), lambda x: x.uniform_(low, high))


def random_normal(
    seed_tensor: Tensor | None, shape: Iterable[int], mean: float = 0.0, std: float = 1.0, dtype: Any = dtypes.float32
) -> Tensor:
    return _drawn("random_normal", seed_tensor, spec_of(shape, dtype), lambda x: x.normal_(mean, std))


def _drawn(name: str, seed: Tensor | None, spec: TensorSpec, fill: Callable[[torch.Tensor], torch.Tensor]) -> Tensor:
    return _seeded(name, seed, lambda: fill(torch.empty(spec.shape, dtype=spec.dtype.as_pytorch())))
