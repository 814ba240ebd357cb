"""The search for schedules, and the file that keeps its winners."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from compiler.test_strategies import CASES
from oracle import assert_conforms, formula

import opwright as ow
from opwright.cli import main
from opwright.compiler.tuning import requests as tuning
from opwright.compiler.tuning import search as tuner
from opwright.compiler.tuning import winners as tuning_file
from opwright.ops.fused import Fused

FIXTURE = Path(__file__).with_name("fixtures") / "tuning-1.json"


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("OPWRIGHT_TUNING_FILE", str(tmp_path / "tuning.json"))
    return tmp_path / "tuning.json"


@pytest.fixture
def first_trial_wins(monkeypatch):
    """The clock is replaced, so that the outcome is certain."""
    verdicts = iter([True, True])
    monkeypatch.setattr(tuner, "_is_faster", lambda *rivals: next(verdicts, False))
    monkeypatch.setattr(tuner, "_fastest", lambda runs, wait, rounds: [2.0, 1.0][: len(runs)])
    monkeypatch.setenv("OPWRIGHT_TUNE", "1")


def choices_in(path):
    return [choices for by_sizes in tuning_file.read(path).values() for choices in by_sizes.values()]


@pytest.mark.parametrize("seed", [1, *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 6))])
@pytest.mark.parametrize("case", CASES[4::3], ids=str)
@pytest.mark.thorough
def test_any_options_give_the_right_result(case, seed):
    text, x, y = case
    with tuning.random_schedules(seed):
        assert_conforms(formula(text), torch.randn(x).double(), torch.randn(y).double())


@pytest.mark.cpu_only
def test_a_winner_is_kept_and_used_for_like_sizes(path, first_trial_wins, monkeypatch):
    body, x = formula("x * 2 + 1", "x"), torch.randn(5000)
    default = ow.op(body).source(x)
    assert torch.equal(ow.op(body)(x), body(x))
    assert [len(choices) for choices in choices_in(path)] == [1]
    monkeypatch.setattr("opwright.compiler.tuned_launcher.tune", None)  # it is not tuned again
    tuning._stored.clear()
    assert torch.equal(ow.op(body)(x[:4500]), body(x[:4500]))
    assert ow.op(body).source(x[:4500]).split("backward")[0] != default.split("backward")[0]
    assert ow.op(body).source(torch.randn(50_000)) == default


def test_tuning_an_update_in_place_applies_it_once(device, path, first_trial_wins, monkeypatch):
    x = torch.ones(40, 50).to(device)
    monkeypatch.setenv("OPWRIGHT_TUNE_SECONDS", "1")
    Fused(lambda x: x + 1)(x, into=[0])
    monkeypatch.delenv("OPWRIGHT_TUNE")
    assert x.cpu().unique().tolist() == [2] and choices_in(path)


@pytest.mark.cpu_only
def test_a_candidate_with_another_result_never_wins(path, first_trial_wins, monkeypatch):
    from opwright.codegen.lowering import loops as lowering

    lower = lowering.lower

    def wrongly(kernel, schedule, target):
        wrong = [write.changed(value=write.value * 1.001) for write in kernel.writes]
        is_default = set(schedule.unroll.values()) == {4} and schedule.lanes * 4 == target.vector_bytes
        return lower(kernel if is_default else type(kernel)(tuple(wrong)), schedule, target)

    monkeypatch.setattr("opwright.compiler.kernels.lower", wrongly)
    with pytest.warns(UserWarning, match="result differs"):
        assert ow.op(lambda x: x - 5)(torch.ones(3000)).unique().tolist() == [-4]
    assert choices_in(path) == [{}]


@pytest.mark.cpu_only
def test_the_command_reports_each_pass(path, capsys):
    assert not main(["tune", "cube", "--shape", "64,100", "--seconds", "1"])
    printed = capsys.readouterr().out
    assert "forward" in printed and "backward" in printed and str(path) in printed and len(choices_in(path)) == 2


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("arguments", "passes"),
    [("quantise_fpx --shape 99 --exponent-bits 4 --mantissa-bits 3", 1), ("{}:look_up --shape 9:int64", 2)],
    ids=["no gradient", "only a captured gradient"],
)
def test_the_command_tunes_the_passes_that_an_op_has(path, tmp_path, capsys, monkeypatch, arguments, passes):
    (file := tmp_path / "table.py").write_text(
        "import torch\nW = torch.ones(9).requires_grad_()\nlook_up = lambda i: W[i]"
    )
    monkeypatch.setattr(tuner, "_trials", lambda decisions: [])
    assert not main(["tune", *arguments.format(file).split()])
    assert capsys.readouterr().out.count("1.00x") == passes


@pytest.mark.cpu_only
def test_a_search_with_no_time_keeps_the_winners_of_an_earlier_one(path, first_trial_wins):
    ow.op(lambda x: x * 3 - 1)(torch.ones(5000))
    earlier = choices_in(path)
    with tuning.searching(search := tuning.Search(0, again=True)):
        ow.op(lambda x: x * 3 - 1)(torch.ones(5000))
    assert choices_in(path) == earlier != [{}] and search.outcomes[0].tried == 0


def test_a_slow_call_is_timed_once_and_not_for_many_rounds(monkeypatch):
    runs = []
    monkeypatch.setattr(tuner, "time", SimpleNamespace(perf_counter=lambda: 2.0 * len(runs)))
    assert tuner._fastest([lambda: runs.append(1)] * 2, lambda: None, 9) == [2, 2] and len(runs) == 2


def test_format_1_opens_whole_and_survives_additions(path):
    shutil.copy(FIXTURE, path)
    stored = json.loads(FIXTURE.read_text())["kernels"]
    assert tuning_file.read(path) == stored
    tuning.keep({"new": {"<4": {"lanes": 8}}})
    assert tuning_file.read(path) == stored | {"new": {"<4": {"lanes": 8}}}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (FIXTURE.read_bytes()[:60], "cannot be read"),
        (b"", "cannot be read"),
        (b"\xff\xfe", "cannot be read"),
        (b"[" * 100_000, "cannot be read"),
        (b"[1]", "damaged"),
        (b'{"format": 1, "kernels": {"a": {"<4": {"lanes": "8"}}}}', "damaged"),
        (b'{"format": 2}', "newer Opwright"),
    ],
    ids=range(7),
)
def test_a_damaged_file_is_refused_and_left_alone(path, content, message):
    path.write_bytes(content)
    for use in (lambda: ow.op(torch.neg)(torch.ones(3)), lambda: tuning.keep({})):
        with pytest.raises(ow.OpwrightError, match=message):
            use()
    assert path.read_bytes() == content
