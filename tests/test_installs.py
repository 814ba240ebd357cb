"""The package as users get it: installed outside the checkout, with only its declared dependencies and no compiler."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from importlib import metadata
from pathlib import Path

import pytest
from needs import needs_posix
from packaging.requirements import Requirement

pytestmark = [pytest.mark.slow, needs_posix]

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
GIT = shutil.which("git")
TYPED = """
import torch
import opwright as ow

@ow.op
def scale(x: torch.Tensor, factor: float = 2.0) -> torch.Tensor:
    return x * factor

reveal_type(scale(torch.ones(1)))
scale(torch.ones(1), factor="two")
reveal_type(ow.CLKernel(""))
"""


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    shutil.copytree(ROOT / "src", folder / "src", ignore=shutil.ignore_patterns("__pycache__", "*.egg-info"))
    for name in "pyproject.toml", "README.md", "LICENSE":
        shutil.copy(ROOT / name, folder)
    identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for command in ("init",), ("add", "."), (*identity, "commit", "--no-gpg-sign", "-m", "Release"):
        run(GIT, *command, cwd=folder)
    return folder


def dependencies(name, extras=()):
    if name == "opwright":
        declared = [*PROJECT["dependencies"], *(r for extra in extras for r in PROJECT["optional-dependencies"][extra])]
    else:
        declared = metadata.requires(name) or ()
    for wanted in map(Requirement, declared):
        if wanted.marker is None or any(wanted.marker.evaluate({"extra": extra}) for extra in ("", *extras)):
            yield from [wanted.name] * (wanted.name != "opwright")
            yield from dependencies(wanted.name, wanted.extras)


class Environment:
    """Its dependencies are links to those that are installed here, which saves fetching gigabytes."""

    def __init__(self, folder, extras=(), tools=()):
        venv.create(folder / "venv", symlinks=True)
        self.folder, self.bin = folder, folder / "venv" / "bin"
        packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder / "venv"}))
        for distribution in map(metadata.distribution, {"pip", "setuptools", *dependencies("opwright", extras)}):
            for file in distribution.files:
                if file.parts[0] not in ("..", "__pycache__") and not (packages / file.parts[0]).exists():
                    (packages / file.parts[0]).symlink_to(distribution.locate_file(file.parts[0]))
        for tool in tools:
            (self.bin / tool).symlink_to(shutil.which(tool))
        self.variables = {"PATH": str(self.bin), "HOME": str(folder), "OMP_WAIT_POLICY": "PASSIVE"}

    def __call__(self, program, *args):
        return run(self.bin / program, *args, cwd=self.folder, env=self.variables)

    def install(self, requirement):
        self("python", "-m", "pip", "install", "--no-index", "--no-build-isolation", requirement)

    def assert_usable(self):
        assert self("python", "-c", "import opwright; print(opwright.__file__)").startswith(str(self.folder))
        self("python", shutil.copy(ROOT / "examples" / "quickstart.py", self.folder))
        assert self("opwright", "run", "cube", "-5").split() == ["input", "-5", "output", "-125", "gradient", "75"]
        assert "cpu" in self("opwright", "devices")
        assert f" in {self.folder}" in (cache := self("opwright", "cache")) and not cache.startswith("0 ")


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "--no-index", repository, cwd=folder)
    (built,) = folder.glob("opwright-*-py3-none-any.whl")
    return built


def test_a_wheel_works_and_gives_editors_an_ops_signature(wheel, tmp_path):
    environment = Environment(tmp_path)
    environment.install(wheel)
    environment.assert_usable()
    compiled = "import torch; print(torch.compile(lambda x: x.sin() + 2, backend='opwright')(torch.zeros(())).item())"
    assert environment("python", "-c", compiled) == "2.0\n"
    with pytest.raises(AssertionError, match=r'pip install "opwright\[opencl\]"'):
        environment("opwright", "run", "cube", "1", "--device", "ocl")

    (tmp_path / "typed.py").write_text(TYPED)
    command = [sys.executable, "-m", "mypy", "--python-executable", environment.bin / "python", "typed.py"]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, env={"PATH": os.defpath}).stdout
    assert 'Revealed type is "torch._tensor.Tensor"' in report and "cl_kernel.CLKernel" in report, report
    assert 'Argument "factor"' in report and "Found 1 error" in report, report


def test_a_git_url_works(repository, tmp_path):
    environment = Environment(tmp_path, tools=["git"])
    environment.install(f"git+{repository.as_uri()}")
    environment.assert_usable()


def test_the_pocl_extra_needs_no_driver_and_only_a_linker(wheel, tmp_path):
    environment = Environment(tmp_path, extras=["pocl"], tools=["ld"])
    environment.variables["OCL_ICD_VENDORS"] = str(tmp_path)  # hides the system's drivers
    environment.install(f"{wheel}[pocl]")
    assert "-125" in environment("opwright", "run", "cube", "-5", "--device", "ocl")
