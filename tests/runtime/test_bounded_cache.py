from concurrent.futures import ThreadPoolExecutor

from opwright.runtime.bounded_cache import BoundedCache


def test_a_full_cache_loses_only_its_oldest_entry():
    cache = BoundedCache(3)
    for key in "abcad":
        assert cache.remember(key, key.upper()) == key.upper()
    assert cache == {"c": "C", "a": "A", "d": "D"}


def test_threads_share_a_cache_without_a_lock():
    cache = BoundedCache(8)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda start: [cache.remember(start + n, n) for n in range(20_000)], range(0, 80_000, 20_000)))
    assert 0 < len(cache) <= 8
