"""Show how a change alters the generated code: `python tools/compare_code.py BASE [OTHER]`.

Without OTHER, the commit BASE is compared with the working tree. The corpus is always the working tree's. Dumps are
kept in build/code/, for a diff tool and for the next run. The exit status is 1 if any code differs.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from dump_code import ROOT, TARGETS

DUMPS = ROOT / "build" / "code"


def git(*arguments):
    return subprocess.run(["git", *arguments], cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout


def dump(revision, target):
    """The folder with the code of a commit, or of the working tree if `revision` is None."""
    name = git("rev-parse", "--short", revision).decode().strip() if revision else "working-tree"
    folder = DUMPS / name / target
    if revision and folder.exists():
        return folder
    with tempfile.TemporaryDirectory() as scratch:
        if revision:
            subprocess.run(["tar", "-x", "-C", scratch], input=git("archive", revision, "src"), check=True)
        environment = os.environ | {"PYTHONPATH": str(Path(scratch if revision else ROOT, "src"))}
        unfinished = Path(scratch, "dump")
        subprocess.run(
            [sys.executable, ROOT / "tools" / "dump_code.py", target, unfinished], env=environment, check=True
        )
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(unfinished, folder)
    return folder


def without_names(path):
    """Values, labels and kernels are numbered in order of appearance."""
    numbers = {}
    names = r"%[\w.]+|kernel_[0-9a-f]+|^\w+(?=:$)"
    text = path.read_text() if path.exists() else ""
    return re.sub(names, lambda name: f"%{numbers.setdefault(name[0].lstrip('%'), len(numbers))}", text, flags=re.M)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("base")
    parser.add_argument("other", nargs="?")
    parser.add_argument("--targets", nargs="+", choices=TARGETS, default=TARGETS)
    options = parser.parse_args()
    is_same = True
    for target in options.targets:
        old, new = dump(options.base, target), dump(options.other, target)
        names = sorted({path.name for folder in (old, new) for path in folder.iterdir()})
        changed = [name for name in names if without_names(old / name) != without_names(new / name)]
        print(f"{target}: {len(names) - len(changed)} of {len(names)} ops have the same code", flush=True)
        for name in changed:
            print(f"  diff {(old / name).relative_to(ROOT)} {(new / name).relative_to(ROOT)}")
        is_same &= not changed
    return 0 if is_same else 1


if __name__ == "__main__":
    sys.exit(main())
