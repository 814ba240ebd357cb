"""Runs Python for Windows under Wine, with these arguments. The first run sets it up in build/windows.

It needs Debian's wine, wine64 and binutils, and micromamba.
"""

import os
import shutil
import subprocess
import sys

import foreign_wheels
from foreign_wheels import ROOT

HOME = ROOT / "build" / "windows"
PYTHON = HOME / "python"
VERSION = "3.12"
_MICROSOFTS = "ucrtbase,vcruntime140,vcruntime140_1,msvcp140"  # used in place of Wine's own
# Wine 8 lacks the calls with which a DataLoader's worker asks for its parent, and with which shutil copies a file.
_SITE_CUSTOMIZE = """import _winapi, multiprocessing, os
os.getppid = lambda: multiprocessing.parent_process().pid
del _winapi.CopyFile2
"""


def as_windows(path):
    return "Z:" + str(path).replace("/", "\\")


ENVIRONMENT = os.environ | {
    "WINEPREFIX": str(HOME / "prefix"),
    "WINEDEBUG": "-all",
    "WINEDLLOVERRIDES": f"{_MICROSOFTS}=n,b;mscoree,mshtml,winedbg.exe=",  # and no dialogues
    "WINEPATH": f"{as_windows(PYTHON)};{as_windows(PYTHON / 'Library' / 'bin')}",
    "PYTHONPATH": as_windows(ROOT / "src"),
    "KMP_AFFINITY": "disabled",  # Wine lacks the calls with which OpenMP pins its threads
    "LC_ALL": "C.UTF-8",  # for the names of files
}


def add_random_numbers():
    """Rust's programs, such as safetensors, import a library that Wine 8 lacks. This one forwards to its equal."""
    (HOME / "random.def").write_text("LIBRARY bcryptprimitives\nEXPORTS\nProcessPrng = advapi32.SystemFunction036\n")
    link = ["ld", "-m", "i386pep", "--shared", "--entry=0", HOME / "random.def"]
    subprocess.run([*link, "-o", PYTHON / "bcryptprimitives.dll"], check=True)


def set_up():
    shutil.rmtree(HOME, ignore_errors=True)
    HOME.mkdir(parents=True)
    create = ["micromamba", "create", "-qy", "-p", PYTHON, "--platform=win-64", "-c", "conda-forge"]
    subprocess.run([*create, f"python={VERSION}"], env=os.environ | {"CONDA_OVERRIDE_WIN": "10"}, check=True)
    (PYTHON / "DLLs" / "_wmi.pyd").unlink()  # its queries fail under Wine, and Python does without it
    add_random_numbers()
    (PYTHON / "Lib" / "sitecustomize.py").write_text(_SITE_CUSTOMIZE)
    foreign_wheels.install(PYTHON / "Lib" / "site-packages", VERSION, ["win_amd64"], {"sys_platform": "win32"})
    subprocess.run(["wine", "winecfg", "-v", "win10"], env=ENVIRONMENT, check=True)
    (HOME / "ready").touch()


def main():
    if missing := [tool for tool in ("wine", "micromamba", "ld") if not shutil.which(tool)]:
        sys.exit(f"Install {' and '.join(missing)} first.")
    if not (HOME / "ready").exists():
        set_up()
    # Under Wine, Python starts only if its standard streams are pipes.
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(["wine", PYTHON / "python.exe", *sys.argv[1:]], env=ENVIRONMENT, **pipes) as python:
        python.stdin.close()
        while output := python.stdout.read1():
            os.write(sys.stdout.fileno(), output)
    sys.exit(python.returncode)


if __name__ == "__main__":
    main()
