import os
import stat
import subprocess
import sys

import pytest

from opwright.runtime import disk_cache

_PROGRAM = """
import sys, torch, opwright as ow
factor = int(sys.argv[1])
@ow.op
def scale(x):
    return (x * x * factor).sum(-1)
x = torch.ones(3, 50, requires_grad=True)
scale(x).sum().backward()
print(x.grad[0, 0].item(), ow.cache_info().compiles, ow.cache_info().disk_hits)
"""


def run(folder, factor):
    environment = os.environ | {"OPWRIGHT_CACHE_DIR": str(folder)}
    done = subprocess.run(
        [sys.executable, "-c", _PROGRAM, str(factor)], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_a_second_process_compiles_nothing_and_a_changed_body_is_not_confused(tmp_path):
    assert run(tmp_path, 3) == ["6.0", "2", "0"]
    assert run(tmp_path, 3) == ["6.0", "0", "2"]
    assert run(tmp_path, 5) == ["10.0", "2", "0"]
    for entry in tmp_path.iterdir():
        entry.write_bytes(entry.read_bytes()[:-40])
    assert run(tmp_path, 3) == ["6.0", "2", "0"]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("OPWRIGHT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_entries_are_private_and_one_that_others_could_write_is_ignored(folder):
    disk_cache.save("key", b"code")
    (entry,) = folder.iterdir()
    assert (stat.S_IMODE(folder.stat().st_mode), stat.S_IMODE(entry.stat().st_mode)) == (0o700, 0o600)
    assert disk_cache.load("key") == b"code"
    entry.chmod(0o666)
    assert disk_cache.load("key") is None


def test_an_entry_under_another_key_is_ignored(folder):
    disk_cache.save("key", b"code")
    (entry,) = folder.iterdir()
    entry.rename(entry.with_stem("other"))
    assert disk_cache.load("other") is None


def test_a_cache_that_cannot_be_written_only_misses(folder):
    folder.write_text("a file, not a folder")
    disk_cache.save("key", b"code")
    assert disk_cache.load("key") is None


def test_the_oldest_entries_go_past_the_size_limit(folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "_MOST_BYTES", 2500)
    for age, key in enumerate(["newer", "older"]):
        disk_cache.save(key, bytes(1000))
        os.utime(next(folder.glob(f"{key}*")), (100 - age, 100 - age))
    disk_cache.save("00 trims", bytes(1000))
    assert sorted(entry.stem for entry in folder.iterdir()) == ["00 trims", "newer"]
