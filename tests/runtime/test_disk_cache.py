import errno
import os
import signal
import stat
import subprocess
import sys
import time
from dataclasses import replace

import pytest
import torch
from needs import needs_fork, needs_posix

import opwright as ow
from opwright.backends.cpu import jit
from opwright.backends.cpu.detection import host_target
from opwright.cli import main
from opwright.runtime import disk_cache

KEY, OTHER = disk_cache.key_of("one"), disk_cache.key_of("other")
_PROGRAM = """
import os, sys, torch, opwright as ow
def scale(x):
    return (x * x * factor).sum(-1)
def step():
    x = torch.ones(3, 50, requires_grad=True)
    ow.op(scale)(x).sum().backward()
    os.write(1, f"{x.grad[0, 0].item()} {ow.cache_info().compiles} {ow.cache_info().disk_hits}\\n".encode())
def in_processes(count):
    gate, opener = os.pipe()
    children = []
    for _ in range(count):
        children.append(os.fork())
        if not children[-1]:
            os.close(opener)
            os.read(gate, 1)
            step()
            os._exit(0)
    os.close(opener)
    return {os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children}
factor = 3
"""


def run(folder, script):
    """Each line is a gradient, the kernels compiled and the kernels loaded, in a process that has compiled nothing."""
    environment = os.environ | {"OPWRIGHT_CACHE_DIR": str(folder)}
    done = subprocess.run([sys.executable, "-c", _PROGRAM + script], env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.splitlines()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("OPWRIGHT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@needs_fork
def test_a_second_process_compiles_only_what_changed_or_was_damaged(folder):
    script = """
in_processes(1), in_processes(1)
factor = 5
in_processes(1)
for entry in os.scandir(os.environ["OPWRIGHT_CACHE_DIR"]):
    os.truncate(entry, entry.stat().st_size - 40)
in_processes(1), in_processes(1)
"""
    assert run(folder, script) == ["6.0 2 0", "6.0 0 2", "10.0 2 0", "10.0 2 0", "10.0 0 2"]
    assert run(folder, "factor = 5; step()") == ["10.0 0 2"]


@needs_fork
def test_eight_processes_compile_one_op_at_once(folder):
    *together, after = run(folder, "assert in_processes(8) == {0}; step()")
    assert [line.split()[0] for line in together] == ["6.0"] * 8
    assert after == "6.0 0 2" and sorted(path.suffix for path in folder.iterdir()) == [".kernel"] * 2 + [".plan"] * 2


@needs_fork
def test_a_kill_in_mid_write_leaves_no_entry_and_its_remains_go_later(folder):
    script = f"""
def die(unfinished, path):
    os.truncate(unfinished, 100)
    os.kill(os.getpid(), {signal.SIGKILL})
finish, os.replace = os.replace, die
assert in_processes(1) == {{-{signal.SIGKILL}}}
os.replace = finish
step()
"""
    assert run(folder, script) == ["6.0 2 0"]
    (remains,) = folder.glob("unfinished*")
    os.utime(remains, (0, time.time() - 7200))
    disk_cache.save(KEY, b"code")
    assert not remains.exists() and len(disk_cache.entries()) == 5


def test_every_truncation_and_every_altered_byte_is_a_miss(folder):
    disk_cache.save(KEY, b"some code")
    (entry,) = folder.iterdir()
    whole = entry.read_bytes()
    for n, byte in enumerate(whole):
        for damaged in whole[:n], whole[:n] + bytes([byte ^ 1]) + whole[n + 1 :]:
            entry.write_bytes(damaged)
            assert disk_cache.load(KEY) is None
    disk_cache.save(KEY, b"some code")
    assert disk_cache.load(KEY) == b"some code"


def test_different_cpus_keep_different_entries(folder):
    source, host = ow.op(lambda x: x * 7919 + 17).source(torch.arange(50)), host_target()
    before = ow.cache_info().compiles
    for target in host, replace(host, cpu="generic"), replace(host, features=frozenset(sorted(host.features)[:-1])):
        jit.load_kernel(source, target)
    assert ow.cache_info().compiles - before == len(disk_cache.entries()) == 3


@needs_posix
def test_entries_are_private_and_one_that_others_could_write_is_ignored(folder, monkeypatch):
    disk_cache.save(KEY, b"code")
    (entry,) = folder.iterdir()
    assert (stat.S_IMODE(folder.stat().st_mode), stat.S_IMODE(entry.stat().st_mode)) == (0o700, 0o600)
    assert disk_cache.load(KEY) == b"code"
    entry.chmod(0o666)
    assert disk_cache.load(KEY) is None
    entry.chmod(0o600)
    monkeypatch.setattr(os, "geteuid", lambda: entry.stat().st_uid + 1)
    assert disk_cache.load(KEY) is None and disk_cache.entries() == []


def test_an_entry_under_another_key_is_ignored(folder):
    disk_cache.save(KEY, b"code")
    (entry,) = folder.iterdir()
    entry.rename(entry.with_stem(OTHER))
    assert disk_cache.load(OTHER) is None


@pytest.mark.parametrize("make", ["mkdir", pytest.param("mkfifo", marks=needs_posix)])
def test_an_entry_that_is_no_file_is_a_miss(folder, make):
    folder.mkdir()
    getattr(os, make)(folder / f"{KEY}.kernel")
    assert disk_cache.load(KEY) is None


def test_a_file_in_the_folders_place_warns_once(folder, recwarn):
    folder.write_text("a file, not a folder")
    disk_cache.save(KEY, b"code")
    disk_cache.save(OTHER, b"code")
    assert disk_cache.load(KEY) is None
    assert ["OPWRIGHT_CACHE_DIR" in str(warning.message) for warning in recwarn] == [True]


def test_a_read_only_folder_is_still_read(folder, monkeypatch):
    def refuse(*args):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    disk_cache.save(KEY, b"code")
    monkeypatch.setattr(disk_cache.host, "create_private", refuse)  # permissions do not stop root
    with pytest.warns(UserWarning, match="Read-only"):
        assert ow.op(lambda x: x * 7907 + 3)(torch.ones(2)).tolist() == [7910, 7910]
    assert disk_cache.load(KEY) == b"code"


@needs_posix
def test_a_write_that_runs_out_of_space_leaves_nothing(folder):
    script = """
import resource, warnings
resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
with warnings.catch_warnings(record=True) as warned:
    step()
assert ["cannot be kept" in str(warning.message) for warning in warned] == [True]
"""
    assert run(folder, script) == ["6.0 2 0"]
    assert list(folder.iterdir()) == []


def test_the_size_limit_always_holds_and_entries_in_use_stay(folder, monkeypatch):
    monkeypatch.setenv("OPWRIGHT_CACHE_MIB", "1")
    keys = [disk_cache.key_of(str(n)) for n in range(200)]
    for n, key in enumerate(keys):
        disk_cache.save(key, bytes(n * 7919 % 90_000))
        os.utime(folder / f"{key}.kernel", (n, n))
        assert disk_cache.load(keys[0]) == b""
        assert sum(entry.stat().st_size for entry in folder.iterdir()) <= 1 << 20
    kept = [n for n, key in enumerate(keys) if disk_cache.load(key) is not None]
    assert kept == [0, *range(kept[1], 200)] and len(kept) > 15


def test_a_limit_of_zero_writes_nothing_and_a_bad_one_is_refused(folder, monkeypatch):
    monkeypatch.setenv("OPWRIGHT_CACHE_MIB", "0")
    disk_cache.save(KEY, b"code")
    assert not folder.exists()
    monkeypatch.setenv("OPWRIGHT_CACHE_MIB", "1GB")
    with pytest.raises(ow.OpwrightError, match="not a whole number"):
        disk_cache.save(KEY, b"code")


def test_the_command_shows_the_cache_and_clears_only_kernels(folder, capsys):
    assert main(["cache"]) == 0 and f"0 kernels (0.0 MiB) in {folder}" in capsys.readouterr().out
    disk_cache.save(KEY, bytes(1 << 20))
    disk_cache.save(OTHER, b"code")
    (folder / "my.kernel").write_text("the user's own file")
    assert main(["cache"]) == 0 and "2 kernels (1.0 MiB)" in capsys.readouterr().out
    assert main(["cache", "clear"]) == 0 and "Removed 2 kernels" in capsys.readouterr().out
    assert [entry.name for entry in folder.iterdir()] == ["my.kernel"]
    assert main(["cache", "wipe"]) == 2
