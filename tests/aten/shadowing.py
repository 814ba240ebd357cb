"""A dispatch mode that repeats each lowered overload through the compiler, and notes where it differs from PyTorch."""

from collections import Counter
from functools import cache

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from opwright.errors import TraceError
from opwright.ops.fused import Fused
from opwright.trace.aten import is_lowered

CPU = torch.device("cpu")
# Their values are unspecified or random, so only their shapes and dtypes are compared.
_UNSPECIFIED = ("empty", "new_empty")


@cache
def compiled(overload):
    fused = Fused(lambda args, kwargs: overload(*args, **kwargs))
    return lambda *args, **kwargs: fused(args, kwargs, device=CPU)


def differences(got, expected, exact=None, compares_values=True) -> list[str]:
    """`exact` is the result in float64. PyTorch's own distance from it widens the margin."""
    got, expected, exact = (tree_leaves([tree]) for tree in (got, expected, expected if exact is None else exact))
    if len(got) != len(expected):
        return [f"{len(got)} results, not {len(expected)}"]
    found = []
    for position, (a, b, c) in enumerate(zip(got, expected, exact, strict=True)):
        if a is None or b is None:  # PyTorch sometimes computes what an output mask did not ask for
            found += [f"result {position} should be None"] * (a is not None)
        elif (a.dtype, a.shape) != (b.dtype, b.shape):
            found.append(f"result {position} is {a.dtype} {list(a.shape)}, not {b.dtype} {list(b.shape)}")
        elif compares_values and not (is_close(a, b) or is_close(a, c)):
            found.append(f"result {position} is off by {(a.double() - b.double()).abs().max():.3g}")
    return found


def is_close(got, expected) -> bool:
    if not got.is_floating_point() or not got.numel():
        return torch.equal(got, expected.to(got.dtype))
    tolerance = {8: 1e-9, 4: 1e-4, 2: 3e-2}[got.element_size()]
    typical = expected.double().nan_to_num(0, 0, 0).abs().median().item()
    return torch.allclose(got.double(), expected.double(), tolerance, tolerance * max(typical, 0.2), equal_nan=True)


class Shadowing(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.checked, self.missing, self.refused, self.faults = Counter(), Counter(), Counter(), []
        self.accepted = []  # the calls that only PyTorch refuses

    def __torch_dispatch__(self, overload, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = overload.__name__
        try:
            result = overload(*args, **kwargs)
        except Exception as error:
            if is_lowered(overload) and not _raises(overload, args, kwargs):
                self.accepted.append(f"{name}{_brief(args)} {_brief(kwargs)}: {error}")
            raise
        if not is_lowered(overload):
            self.missing[name] += 1
        elif not overload.is_view and all(t.layout is torch.strided for t in _tensors(args, result)):
            self._repeat(overload, args, kwargs, result)
        return result

    def _repeat(self, overload, args, kwargs, expected):
        name = overload.__name__
        is_random = torch.Tag.nondeterministic_seeded in overload.tags and "attention" not in name
        try:
            with torch.random.fork_rng():
                got = compiled(overload)(*args, **kwargs)
        except TraceError as error:
            self.refused[f"{name}: {error}"] += 1
            return
        except Exception as error:
            self.faults.append(f"{name}{_brief(args)} {_brief(kwargs)}: {type(error).__name__}: {error}")
            return
        self.checked[name] += 1
        found = differences(got, expected, None, not is_random and not name.startswith(_UNSPECIFIED))
        if found and not is_random:
            found = differences(got, expected, _in_float64(overload, args, kwargs))
        self.faults += [f"{name}{_brief(args)} {_brief(kwargs)}: {fault}" for fault in found]


def _raises(overload, args, kwargs):
    try:
        compiled(overload)(*args, **kwargs)
    except (RuntimeError, ValueError, IndexError, TypeError, TraceError):
        return True
    return False


def _tensors(*trees):
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, torch.Tensor)]


def _in_float64(overload, args, kwargs):
    args, kwargs = tree_map_only(torch.Tensor, lambda t: t.double() if t.is_floating_point() else t, (args, kwargs))
    try:
        return overload(*args, **kwargs)
    except RuntimeError:
        return None


def _brief(tree):
    return tree_map_only(torch.Tensor, lambda t: f"{str(t.dtype)[6:]}{list(t.shape)}", tree)
