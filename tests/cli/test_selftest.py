import re
import shutil

import pytest
import torch
from small_programs import AVX2

from opwright.backends import verdicts
from opwright.backends.cuda.launch import Cuda
from opwright.backends.selection import subject_of
from opwright.backends.verdicts import Verdict, verdict_on
from opwright.cli import main
from opwright.cli.selftest import session
from opwright.cli.selftest.benchmarks import BENCHMARKS
from opwright.cli.selftest.cases import CASES
from opwright.compiler import launcher
from opwright.compiler.kernels import CompiledNest
from opwright.ir.dtypes import DTYPES
from opwright.ir.loops import Trips
from opwright.ops.reports.passes import Report
from opwright.schedule.record import Strategy
from opwright.target import ANY_CUDA_GPU, ANY_OPENCL_GPU


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("OPWRIGHT_SELFTEST_DIR", str(tmp_path / "verdicts"))
    return tmp_path / "verdicts"


@pytest.fixture
def selftest(monkeypatch, capsys):
    """Gives the exit status, each row's result by name, and all that was printed."""

    def run(table, *options):
        if table:
            monkeypatch.setattr(session, "CASES", f"cli.faulty_cases:{table}")
        status, (out, err) = main(["selftest", *map(str, options)]), capsys.readouterr()
        return status, dict(re.findall(r"^ *\d+/\d+  (.+?)  +(\S+(?: \S+)*)", out, re.MULTILINE)), out + err

    return run


def verdict(device="cpu"):
    return verdict_on(subject_of(torch.device(device)))


def test_a_crash_costs_one_case_and_takes_back_an_earlier_pass(selftest, folder, monkeypatch):
    monkeypatch.setenv("OPWRIGHT_EAGER", "1")  # which would prove nothing
    verdicts.remember(subject_of(torch.device("cpu")), Verdict(True, frozenset(["crash"])))
    status, rows, text = selftest("ONE_CRASH")
    assert (status, rows) == (1, {"crash": "CRASHED", "plain": "ok", "unsuited": "skipped"})
    assert verdict() == Verdict(False, frozenset(["plain"]))
    report = (folder / "report-cpu.txt").read_text(encoding="utf-8")
    for wanted in "status 70", "last words", torch.__version__, "1 ok, 1 skipped, 1 crashed":
        assert wanted in report and wanted in text
    assert text.endswith(f"Attach {folder / 'report-cpu.txt'} to a bug report.\n")


@pytest.mark.thorough
def test_wrong_values_hangs_and_errors_are_each_reported(selftest, tmp_path):
    status, rows, _ = selftest("OTHER_FAULTS", "--timeout", 10, "--report", tmp_path / "mine.txt")
    assert (status, rows) == (1, {"wrong": "FAILED", "hang": "HUNG", "error": "FAILED", "plain": "ok"})
    report = (tmp_path / "mine.txt").read_text(encoding="utf-8")
    assert "float64 reference gives 1.0" in report and "in hangs" in report and "an error of the case's own" in report


@pytest.mark.thorough
def test_the_other_cases_do_without_an_optional_one_that_has_failed(selftest):
    status, rows, _ = selftest("INSTRUCTIONS")
    assert status == 1
    assert list(rows.items()) == [("faulty instruction", "FAILED"), ("sound instruction", "ok"), ("plain", "ok")]
    assert verdict() == Verdict(True, frozenset(["sound instruction", "plain"]))


@pytest.mark.thorough
def test_a_part_of_the_cases_leaves_no_verdict(selftest, folder):
    assert selftest("ONE_CRASH", "--only", "PLAIN")[:2] == (0, {"plain": "ok"})
    assert not list(folder.glob("*.json"))


@pytest.mark.slow
def test_benchmarks_stop_at_the_deadline_and_the_pass_stands(selftest, monkeypatch):
    monkeypatch.setattr(session, "BENCHMARKS", "cli.faulty_cases:TIMED")
    monkeypatch.setattr(session, "BENCH_SECONDS", 25)
    status, rows, text = selftest("SOUND", "--bench")
    assert (status, rows["endless"], rows["late"]) == (0, "out of time", "out of time")
    assert re.search(r"sine +[\d.]+ [um]s +[\d.]+ [um]s +[\d.]+x", text) and verdict().works


def test_mistakes_in_the_command_start_no_process(selftest):
    for option, message in (
        ("--only=nothing", "Try one of mma, amx, avx512, avx2, neon, map, row"),
        ("--device=gpu", "no back end"),
        ("x", "unexp"),
    ):
        status, _, text = selftest(None, option)
        assert status == 2 and message in text


@pytest.mark.thorough
def test_a_device_that_is_not_there_is_a_mistake(selftest, folder):
    status, _, text = selftest(None, "--device", "cuda:99")
    assert status == 2 and "no back end for the device 'cuda:99' here (" in text and not folder.exists()


def test_names_differ_and_every_dtype_has_a_case():
    assert len({job.name for job in (*CASES, *BENCHMARKS)}) == len(CASES) + len(BENCHMARKS)
    given = {case.moved(tensor, torch.device("meta")).dtype for case in CASES for tensor in case.arguments()}
    assert given == {torch.complex64, *(getattr(torch, name) for name in DTYPES)}


@pytest.mark.thorough
@pytest.mark.parametrize("target", [AVX2, ANY_OPENCL_GPU, ANY_CUDA_GPU], ids=lambda target: target.cpu)
def test_the_cases_compile_to_every_strategy_and_loop_in_both_directions(target):
    strategies = {"forward": set(), "backward": set()}
    for case in CASES:
        op, tensors = case.op(), [case.moved(tensor, torch.device("meta")) for tensor in case.arguments()]
        for title, compiled in Report(op._body, op._resolve(tensors, {}), target).passes.items():
            strategies[title] |= {kernel.schedule.strategy for kernel in compiled.executable.kernels}
            sweeps = any(isinstance(step, CompiledNest | Trips) for step in compiled.executable.steps)
            if case.memory_limit:
                assert title == "backward" or any(loop.rows % loop.step for loop in compiled.loops.values()), case.name
            elif case.name.startswith("loop") or (case.name.startswith("attention: causal") and target is AVX2):
                assert sweeps, case.name
    assert strategies == {"forward": set(Strategy), "backward": set(Strategy)}


@pytest.mark.slow
def test_the_whole_self_test_passes(selftest, device):
    status, rows, text = selftest(None, "--device", device)
    assert status == 0, text
    assert list(rows) == [case.name for case in sorted(CASES, key=lambda case: not case.is_optional)]
    assert verdict(device) == Verdict(True, frozenset(name for name, result in rows.items() if result == "ok"))


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="the emulation is built with g++")
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_each_case_passes_on_the_emulation_of_cuda(case, monkeypatch):
    from cuda_emulation import EmulatedGpu

    back_end = Cuda(EmulatedGpu())
    monkeypatch.setattr(launcher, "back_end_for", lambda device: back_end)
    if case.suits(back_end.target):
        case.run(torch.device("cpu"))
