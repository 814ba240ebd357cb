"""When CUDA tensors get kernels. The card and its driver are mocks."""

import json
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import opwright as ow
from opwright.backends import verdicts
from opwright.backends.cuda import nvrtc, readiness
from opwright.backends.selection import has_back_end, subject_of, why_not
from opwright.backends.verdicts import Subject, Verdict, proven, remember, verdict_on
from opwright.cli import main
from opwright.cli.selftest import session
from opwright.cli.selftest.jobs import Outcome, Status
from opwright.matrix_instructions import MMA_TF32

GPU = torch.device("cuda", 0)
PASS = Verdict(True, frozenset(["map: float32"]))


def restart():
    readiness._mismatch.cache_clear()
    readiness._lack_of_proof.cache_clear()


def has_passed(subject, case):
    return bool(proven([replace(MMA_TF32, name=case)], lambda: subject))


@pytest.fixture
def card(tmp_path, monkeypatch):
    card = SimpleNamespace(name="A card", capability=(9, 0), driver=13000, nvrtc=(13, 0))
    bindings = SimpleNamespace(driver=SimpleNamespace(cuDriverGetVersion=lambda: (0, card.driver)))
    monkeypatch.setitem(sys.modules, "cuda.bindings", bindings)
    monkeypatch.setattr(nvrtc, "version", lambda: card.nvrtc)
    monkeypatch.setattr(nvrtc, "architectures", lambda: [75, 80, 90])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "Another card" if index else card.name)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: card.capability)
    monkeypatch.setenv("OPWRIGHT_SELFTEST_DIR", str(tmp_path))
    monkeypatch.delenv("OPWRIGHT_CUDA", raising=False)
    restart()
    yield card
    restart()


@pytest.mark.parametrize("verdict", [None, Verdict(False, PASS.passed), PASS], ids=["untested", "failed", "passed"])
@pytest.mark.parametrize("setting", ["", "0", "1"])
def test_the_variable_overrules_the_verdict(card, monkeypatch, verdict, setting):
    if verdict:
        remember(subject_of(GPU), verdict)
    monkeypatch.setenv("OPWRIGHT_CUDA", setting)
    assert has_back_end(GPU) == has_back_end(torch.device("cuda")) == (setting == "1" if setting else verdict is PASS)


@pytest.mark.parametrize("change", [{"name": "A new card"}, {"driver": 13010}, {"nvrtc": (12, 9)}], ids=str)
def test_a_pass_holds_for_one_card_and_driver(card, change):
    remember(subject_of(GPU), PASS)
    assert "`opwright selftest --device cuda:1`" in why_not(torch.device("cuda", 1))
    vars(card).update(change)
    assert not has_back_end(GPU) and not has_passed(subject_of(GPU), "map: float32")


def test_a_pass_holds_for_one_compiler(card, monkeypatch):
    remember(subject_of(GPU), PASS)
    monkeypatch.setattr(verdicts.sources, "digest", lambda: "another")
    verdicts._version.cache_clear()
    try:
        assert not has_back_end(GPU)
    finally:
        verdicts._version.cache_clear()


def test_the_warning_names_the_command(card, monkeypatch):
    class OnGpu(torch.Tensor):
        __torch_function__ = torch._C._disabled_torch_function_impl
        device, is_cpu = GPU, False

    with pytest.warns(UserWarning, match=r"`opwright selftest --device cuda` .*OPWRIGHT_CUDA=1.* runs in PyTorch"):
        assert ow.op(lambda x: x + 1)(torch.ones(2).as_subclass(OnGpu)).tolist() == [2, 2]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"driver": 12080}, "NVRTC 13.0 makes code for CUDA 13, and the driver has only CUDA 12.8: update the driver"),
        ({"capability": (7, 0)}, "cannot compile for this card, which is sm_70"),
        ({"driver": 13000, "nvrtc": (13, 2)}, ""),
        ({"driver": 13000, "nvrtc": (12, 9)}, ""),
    ],
    ids=["older major", "old card", "older minor", "newer driver"],
)
def test_the_driver_and_the_card_must_suit_nvrtc(card, monkeypatch, change, reason):
    monkeypatch.setenv("OPWRIGHT_CUDA", "1")
    vars(card).update(change)
    assert has_back_end(GPU) == (not reason) and reason in why_not(GPU)


@pytest.mark.parametrize("status", [Status.PASSED, Status.CRASHED])
def test_the_command_turns_cuda_on_only_if_it_passes(card, monkeypatch, capsys, status):
    worker = SimpleNamespace(start=lambda: subject_of(GPU), run=lambda *job: Outcome(status), close=lambda: None)
    monkeypatch.setattr(session, "Supervisor", lambda device: worker)
    assert main(["selftest", "--device", "cuda"]) == status.is_failure
    assert f"CUDA is {'off' if status.is_failure else 'on'} for this card" in "".join(capsys.readouterr())
    assert has_back_end(GPU) == has_passed(subject_of(GPU), "tile: bfloat16") == (not status.is_failure)


STORED = Path(__file__).with_name("fixtures") / "selftest-1"
OF_STORED = Subject("A card (sm_90)", "CUDA 13.0, NVRTC 13.0", "0.1.0 0123456789ab")


def test_a_verdict_of_format_1_is_found_and_is_what_is_written(tmp_path, monkeypatch):
    monkeypatch.setenv("OPWRIGHT_SELFTEST_DIR", str(STORED))
    stored, verdict = OF_STORED.path, verdict_on(OF_STORED)
    assert verdict == Verdict(True, frozenset(["map: float32", "tile: bfloat16"]))
    assert has_passed(OF_STORED, "tile: bfloat16") and not has_passed(OF_STORED, "tile: float16")
    monkeypatch.setenv("OPWRIGHT_SELFTEST_DIR", str(tmp_path))
    remember(OF_STORED, verdict)
    assert [path.read_text() for path in tmp_path.iterdir()] == [stored.read_text()]


def test_a_damaged_or_later_file_is_no_pass_and_is_replaced(card):
    remember(subject := subject_of(GPU), PASS)
    sound = json.loads(subject.path.read_text())
    changes = {"format": 2}, {"works": "no"}, {"passed": "map: float32"}, {"device": "Another card"}
    for text in "", "{", "[]", "[" * 100_000, *(json.dumps(sound | change) for change in changes):
        subject.path.write_text(text)
        assert verdict_on(subject) == Verdict()
    remember(subject, PASS)
    assert verdict_on(subject) == PASS


def test_a_folder_that_cannot_be_written_names_the_setting(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("OPWRIGHT_SELFTEST_DIR", str(tmp_path / "file"))
    assert verdict_on(OF_STORED) == Verdict()
    with pytest.raises(ow.OpwrightError, match="OPWRIGHT_SELFTEST_DIR"):
        remember(OF_STORED, PASS)
