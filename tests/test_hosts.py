"""What operating systems differ in: imports, processes, paths, files that are open, and who may write them."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from needs import needs_windows

import opwright as ow
from opwright import host
from opwright.backends.cpu import jit
from opwright.backends.cpu.detection import host_target
from opwright.cli import main
from opwright.runtime import disk_cache

KEY = disk_cache.key_of("one")
AWKWARD = "Zoë's données 数据"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("OPWRIGHT_CACHE_DIR", str(tmp_path / AWKWARD))
    return tmp_path / AWKWARD


def python(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=3000)
    assert done.returncode == 0, done.stderr
    return done.stdout


_WORKERS = """
import importlib, pkgutil, torch, opwright as ow

@ow.op
def shifted_mean(x):
    return x.mean() + 0.25

def collate(x):
    return shifted_mean(ow.cube(x)).item()

if __name__ == "__main__":
    items = [torch.full((300_000,), float(n)) for n in range(4)]
    print(*torch.utils.data.DataLoader(items, None, num_workers=2, collate_fn=collate, multiprocessing_context="spawn"))
    print(collate(items[2]), ow.cache_info().compiles, ow.cache_info().disk_hits)
    for module in pkgutil.walk_packages(ow.__path__, "opwright."):
        if not module.name.startswith(("opwright.__main__", "opwright.ocl.")) and module.name != "opwright.ocl":
            importlib.import_module(module.name)
"""


def test_spawned_workers_fill_the_cache_together_and_every_package_imports(folder):
    folder.mkdir()
    (folder / "train.py").write_text(_WORKERS)
    from_workers, from_parent = map(str.split, python(folder / "train.py").splitlines())
    assert from_workers == ["0.25", "1.25", "8.25", "27.25"]
    assert from_parent[:2] == ["8.25", "0"] and int(from_parent[2]) > 0
    assert not list(folder.glob("unfinished*"))


def test_the_command_line_takes_any_path_and_prints_it_in_any_code_page(folder, capsys, monkeypatch):
    folder.mkdir()
    (file := folder / "mes opérations.py").write_text("def triple(x):\n    return 3 * x\n")
    assert main(["run", f"{file}:triple", "5"]) == 0 and "15" in capsys.readouterr().out
    assert main(["run", str(file), "5"]) == 2 and "say which op" in capsys.readouterr().err
    with open(folder / "output", "w", encoding="cp1252") as output, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", output)
        assert main(["cache"]) == 0
    assert r"données \u6570\u636e" in (folder / "output").read_text("cp1252")


def test_a_kernel_with_a_large_stack_frame_runs_on_a_new_thread():
    """Windows grows a stack only if its pages are touched in order, for which the code calls the system."""
    source = """
    define i32 @kernel(ptr %arguments) nounwind {
      %frame = alloca [262144 x i8], align 64
      store volatile i32 42, ptr %frame
      %result = load volatile i32, ptr %frame
      ret i32 %result
    }
    """
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(jit.load_kernel(source, host_target()), b"").result() == 42


def test_threads_share_a_kernel_with_scratch_memory():
    x, y, threads = torch.randn(200, 300), torch.randn(300, 200), torch.get_num_threads()
    product = ow.op(lambda x, y: x.sin() @ y.cos())
    assert "@malloc" in product.source(x, y)
    torch.set_num_threads(3)
    try:
        with ThreadPoolExecutor(2) as pool:
            results = list(pool.map(product, [x, -x], [y, y]))
    finally:
        torch.set_num_threads(threads)
    exact = (x.double().sin() @ y.double().cos()).float()
    torch.testing.assert_close(results, [exact, -exact], rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("error")
def test_an_entry_that_is_open_elsewhere_stops_no_save_eviction_or_clearing(folder, monkeypatch):
    disk_cache.save(KEY, b"code")
    with open(folder / f"{KEY}.kernel", "rb"):
        disk_cache.save(KEY, b"code")
        assert disk_cache.load(KEY) == b"code"
        monkeypatch.setenv("OPWRIGHT_CACHE_MIB", "1")
        disk_cache.save(large := disk_cache.key_of("large"), bytes((1 << 20) - 100))
        assert disk_cache.load(large) is not None
        assert main(["cache", "clear"]) == 0
        assert {path.stem for path in folder.iterdir()} <= {KEY}


@pytest.mark.filterwarnings("error")
def test_readers_and_writers_of_one_entry_see_it_whole_or_not_at_all(folder):
    def churn(number):
        disk_cache.save(KEY, bytes([number % 2]) * 50_000)
        return disk_cache.load(KEY)

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(churn, range(100))) - {None} == {b"\0" * 50_000, b"\1" * 50_000}
    assert [path.stem for path in folder.iterdir()] == [KEY]


@needs_windows
def test_on_windows_entries_are_private_and_one_that_others_could_write_is_ignored(folder, monkeypatch):
    import win32security as security

    def give_everyone(rights):
        text = f"D:P(A;;FA;;;{host._user()})(A;;{rights};;;WD)"
        rules = security.ConvertStringSecurityDescriptorToSecurityDescriptor(text, security.SDDL_REVISION_1)
        security.SetFileSecurity(str(entry), security.DACL_SECURITY_INFORMATION, rules)

    disk_cache.save(KEY, b"code")
    (entry,) = folder.iterdir()
    rules = security.GetFileSecurity(str(entry), security.DACL_SECURITY_INFORMATION).GetSecurityDescriptorDacl()
    allowed = {security.ConvertSidToStringSid(rules.GetAce(n)[-1]) for n in range(rules.GetAceCount())}
    assert allowed - {"S-1-5-18"} == {host._user()}
    give_everyone("FA")
    assert disk_cache.load(KEY) is None
    give_everyone("FR")
    assert disk_cache.load(KEY) == b"code"
    monkeypatch.setattr(host, "_user", lambda: "S-1-5-21-1-2-3-4")
    assert disk_cache.load(KEY) is None and disk_cache.entries() == []


@needs_windows
def test_on_windows_a_compilers_options_keep_the_backslashes_of_paths():
    assert host.split_arguments(r'-I C:\kernels -I "D:\my files"') == ["-I", r"C:\kernels", "-I", r"D:\my files"]
