"""Results of the compiler on disk, each with the guards on sizes under which it holds.

An entry is a pickle in which the IR's nodes are rows of one table, so that no depth of nesting is too great. The disk
cache gives back only what this user wrote.
"""

import io
import json
import pickle
import sys
import zlib
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np
import torch

from opwright.ir import serialise
from opwright.ir.dtypes import DTYPES, DType
from opwright.ir.node import Node, postorder
from opwright.ir.sizes import Sizes, guards_hold
from opwright.runtime import disk_cache, sources
from opwright.runtime.disk_cache import Content

T = TypeVar("T")

_VARIANTS = 16  # of one computation, for different sizes


@lru_cache(maxsize=256)
def fingerprint(node: Node) -> str:
    """Unlike `Node.digest`, it is too long for two nodes to share."""
    return disk_cache.key_of(json.dumps(serialise.encode(postorder([node]))))


def remembered(description: Sequence[str], compute: Callable[[Sizes], T], sizes: Sizes) -> T:
    """`compute(sizes)`, from this process or another. `description` is all that it depends on, but for our source."""
    if (compiler := sources.digest()) is None:
        return compute(sizes)
    key = disk_cache.key_of(compiler, sys.version, np.__version__, str(torch.__version__), *description)
    for variant in range(_VARIANTS):
        if (entry := disk_cache.load(disk_cache.key_of(key, str(variant)), Content.PLAN)) is None:
            break
        guards, result = _loads(entry)
        if guards_hold(guards, sizes.values):
            sizes.guards.update(guards)
            return result
    else:
        variant = hash(tuple(sizes.values.values())) % _VARIANTS
    result = compute(sizes)
    if sources.is_unchanged():
        disk_cache.save(disk_cache.key_of(key, str(variant)), _dumps((sizes.guards, result)), Content.PLAN)
    return result


def _dumps(value: Any) -> bytes:
    roots: dict[Node, int] = {}

    class Pickler(pickle.Pickler):
        def persistent_id(self, item: Any) -> int | str | None:
            if isinstance(item, Node):
                return roots.setdefault(item, len(roots))
            return item.name if isinstance(item, DType) else None

    Pickler(pickled := io.BytesIO()).dump(value)
    numbers = {node: number for number, node in enumerate(postorder(roots))}
    table = serialise.encode(list(numbers))
    return zlib.compress(pickle.dumps((table, [numbers[root] for root in roots], pickled.getvalue())), 1)


def _loads(entry: bytes) -> Any:
    table, roots, pickled = pickle.loads(zlib.decompress(entry))
    nodes = serialise.decode(table)

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, key: int | str) -> Any:
            return DTYPES[key] if isinstance(key, str) else nodes[roots[key]]

    return Unpickler(io.BytesIO(pickled)).load()
