"""Installing the dependencies of the tests for another operating system or processor."""

import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
_TEST_TOOLS = ["colorama", "einops", "hypothesis", "pytest"]


def install(folder, python, platforms, markers):
    """pip reads environment markers for this machine, so those that matter are read here, with `markers`."""

    def pip(*arguments):
        options = ["--quiet", "--no-compile", "--only-binary=:all:", f"--python-version={python}", f"--target={folder}"]
        options += [f"--constraint={ROOT / 'constraints.txt'}", *(f"--platform={name}" for name in platforms)]
        subprocess.run([sys.executable, "-m", "pip", "install", *options, *arguments], check=True)

    pip("--no-deps", "torch")  # the rest of its dependencies are for GPUs
    (torch,) = metadata.distributions(name="torch", path=[str(folder)])
    wanted = [text for text in torch.requires if not Requirement(text).marker]
    for own in map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]):
        if own.name != "torch" and (not own.marker or own.marker.evaluate(markers)):
            wanted.append(f"{own.name}{own.specifier}")
    pip(*wanted, *_TEST_TOOLS)
    register(folder)


def register(folder):
    """The code is run from the checkout, but its version and its entry points are read from an installed record."""
    own = metadata.distribution("opwright")
    (record := folder / f"opwright-{own.version}.dist-info").mkdir()
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: opwright\nVersion: {own.version}\n")
    (record / "entry_points.txt").write_text(own.read_text("entry_points.txt"))
