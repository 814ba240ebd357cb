"""Runs the manual: each page's Python blocks as one script, and then its `opwright` commands."""

import re
import runpy
import shlex
import shutil
import sys
import textwrap
from pathlib import Path

import pytest

import opwright as ow
from opwright.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RUN_ELSEWHERE = {"distributed.md"}  # tests/distributed runs it on several ranks
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"(?:\$ )?((?:\w+=\S* )*)(?:\.venv/bin/)?(?:python3? -m )?opwright (.*)")


def blocks(page, *languages):
    """The number of lines before each block, and its text."""
    text = page.read_text(encoding="utf-8")
    found = (match for match in FENCE.finditer(text) if match[1] in languages)
    return [(text.count("\n", 0, match.start(2)), textwrap.dedent(match[2])) for match in found]


def commands(page):
    """The environment, the arguments, and the output shown below each command."""
    for _, block in blocks(page, "console", "sh", "bash"):
        lines = block.replace("\\\n", " ").splitlines()
        for number, line in enumerate(lines):
            if match := COMMAND.fullmatch(line):
                shown = re.split(r"^\$ ", "\n".join(lines[number + 1 :]), flags=re.M)[0] if line[0] == "$" else ""
                yield dict(item.split("=", 1) for item in match[1].split()), shlex.split(match[2], True), shown


def pages_with(content):
    chosen = [page for page in PAGES if page.name not in RUN_ELSEWHERE and list(content(page))]
    return pytest.mark.parametrize("page", chosen, ids=lambda page: page.name)


@pytest.fixture(autouse=True)
def _scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    shutil.copytree(ROOT / "examples", tmp_path / "examples")


def needs_ocl(page):
    return [code for _, code in blocks(page, "python") if re.search(r"import .*opwright\.ocl|from opwright\.ocl", code)]


@pages_with(lambda page: [] if needs_ocl(page) else blocks(page, "python"))
def test_python_blocks_run_in_order(page, tmp_path):
    run_blocks(page, tmp_path)


@pages_with(needs_ocl)
def test_python_blocks_that_register_the_device_run_in_order(page, tmp_path, device):
    if device != "ocl":
        pytest.skip("runs under --device ocl")
    run_blocks(page, tmp_path)


def run_blocks(page, tmp_path):
    lines = []
    for start, code in blocks(page, "python"):
        lines += [""] * (start - len(lines)) + code.splitlines()  # so a traceback's line numbers are the page's
    script = tmp_path / f"{page.name}.py"
    script.write_text("\n".join(lines), encoding="utf-8")
    runpy.run_path(str(script), run_name="__main__")


def run_commands(page, capsys, monkeypatch, *, with_torch_compile):
    for _, code in blocks(page, "python"):
        if named := re.match(r"# (\w+\.py)\n", code):  # a block that begins with a file's name is that file
            Path(named[1]).write_text(code, encoding="utf-8")
    for environment, argv, shown in commands(page):
        if ("--compile" in argv) != with_torch_compile or "--help" in argv:
            continue
        with monkeypatch.context() as patch:
            for name, value in environment.items():
                patch.setenv(name, value)
            status, (out, err) = main(argv), capsys.readouterr()
        assert bool(status) == shown.startswith("opwright: error"), f"opwright {shlex.join(argv)}\n{err}"
        if shown.strip() and (status or argv[0] == "run"):  # the other commands' output depends on the machine
            assert (out + err).split() == shown.split()


@pages_with(commands)
def test_commands_run_and_print_what_is_shown(page, capsys, monkeypatch):
    run_commands(page, capsys, monkeypatch, with_torch_compile=False)


@pytest.mark.slow
@pages_with(commands)
def test_commands_that_use_torch_compile(page, capsys, monkeypatch):
    run_commands(page, capsys, monkeypatch, with_torch_compile=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCE.sub("", page.read_text(encoding="utf-8")))
    targets = re.findall(r"\]\((?!\w+:)([^)#\s]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_settings_page_has_each_setting():
    files = ROOT / "docs" / "settings.md", ROOT / "src" / "opwright" / "config.py"
    listed, read = (set(re.findall(r"OPWRIGHT_\w+", file.read_text(encoding="utf-8"))) for file in files)
    assert listed == read


def test_the_library_page_has_every_op():
    text = (ROOT / "docs" / "library.md").read_text(encoding="utf-8")
    ops = [name for name in ow.__all__ if hasattr(getattr(ow, name), "reference")]
    assert [name for name in ops if f"`{name}(" not in text] == []
