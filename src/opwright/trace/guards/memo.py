"""What a function under `functools.cache` or `lru_cache` remembers. A hit runs no Python, so no watch sees it."""

import functools
import gc
from typing import Any

Memoised: Any = type(functools.cache(len))


def table_of(function: Any) -> dict[Any, Any]:
    """Each key, oldest first, with an object that stays the same for as long as the entry does."""
    own = vars(function)
    return next(each for each in reversed(gc.get_referents(function)) if type(each) is dict and each is not own)


def results_of(function: Any) -> list[Any]:
    table = table_of(function)
    if function.cache_info().maxsize is None:
        return list(table.values())
    # A bounded cache shows the collector each key and then its result.
    keys, parts, results = set(map(id, table)), iter(gc.get_referents(function)), []
    for part in parts:
        if id(part) in keys:
            keys.remove(id(part))
            results.append(next(parts))
    return results
