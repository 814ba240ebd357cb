"""Saving and loading named variables."""

import os
import signal
import threading
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from needs import needs_fork

import opwright.graph as popxl

FIXTURE = Path(__file__).parent / "fixtures" / "checkpoint-1.safetensors"
VALUES = {
    "block.0.gain": np.float32([[1.5, -2], [np.inf, 0]]),
    "block.mask": np.array([True, False]),
    "größe": np.float16([0.25]),
    "step": np.array(7, np.int32),
    "nothing": np.zeros((0, 3)),
}


def session_with(values, device="cpu"):
    with (ir := popxl.Ir()).main_graph:
        variables = popxl.NamedTensors.from_dict({name: popxl.variable(v, v.dtype) for name, v in values.items()})
    return popxl.Session(ir, device), variables


def blank(device="cpu", **changes):
    values = {name: np.zeros_like(value) for name, value in VALUES.items()} | changes
    return session_with({name: value for name, value in values.items() if value is not None}, device)


def held(session, variables):
    return {name: session.get_tensor_data(variable) for name, variable in variables.to_dict().items()}


def test_a_checkpoint_comes_back_and_other_tools_can_read_it(tmp_path, device):
    path, target = tmp_path / "new folder" / "run", blank(device)
    popxl.save_checkpoint(path, *session_with(VALUES, device), notes={"epoch": np.int32(3)})
    assert popxl.load_checkpoint(path, *target) == {"epoch": 3}
    np.testing.assert_equal(held(*target), VALUES)
    np.testing.assert_equal(safetensors.numpy.load_file(path), VALUES)
    assert os.listdir(path.parent) == ["run"]


def test_version_1_still_loads():
    target = blank()
    assert popxl.load_checkpoint(FIXTURE, *target) == {"epoch": 3}
    np.testing.assert_equal(held(*target), VALUES)


def test_every_mismatch_is_reported_and_nothing_changes():
    target = blank(step=None, new=np.zeros(1), größe=np.zeros(2, np.float16))
    with pytest.raises(popxl.GraphError, match=r"missing: new; extra: step; misshapen: größe is float16\[1\] and"):
        popxl.load_checkpoint(FIXTURE, *target)
    assert not any(value.any() for value in held(*target).values())


def test_any_cut_or_changed_byte_is_refused_and_nothing_changes(tmp_path):
    whole, path, target = FIXTURE.read_bytes(), tmp_path / "damaged", blank()
    for n in range(len(whole)):
        for content in whole[:n], whole[:n] + bytes([whole[n] ^ 1]) + whole[n + 1 :]:
            path.write_bytes(content)
            with pytest.raises(popxl.GraphError):
                popxl.load_checkpoint(path, *target)
    assert not any(value.any() for value in held(*target).values())


@pytest.mark.parametrize(
    ("metadata", "message"),
    [(None, "not written by save_checkpoint"), ({"format": "opwright.graph", "version": "2"}, "has version 2")],
)
def test_other_formats_are_refused(tmp_path, metadata, message):
    safetensors.numpy.save_file(VALUES, tmp_path / "other", metadata)
    with pytest.raises(popxl.GraphError, match=message):
        popxl.load_checkpoint(tmp_path / "other", *blank())


def test_a_missing_file_is_pythons_error(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        popxl.load_checkpoint(tmp_path / "absent", *blank())


@needs_fork
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_kill_during_a_save_leaves_the_old_file_whole(tmp_path):
    import resource

    path, other = tmp_path / "run", blank()
    popxl.save_checkpoint(path, *session_with(VALUES))
    if (child := os.fork()) == 0:
        try:  # the system kills it when it has written 100 bytes
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
            popxl.save_checkpoint(path, *other)
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGXFSZ
    popxl.load_checkpoint(path, *other)
    np.testing.assert_equal(held(*other), VALUES)


def test_a_save_outlasts_a_reader_of_the_old_file(tmp_path):
    path, other = tmp_path / "Zoë's run", blank()
    popxl.save_checkpoint(path, *other)
    closing = threading.Timer(0.1, path.open("rb").close)
    closing.start()
    popxl.save_checkpoint(path, *session_with(VALUES))
    closing.join()
    popxl.load_checkpoint(path, *other)
    np.testing.assert_equal(held(*other), VALUES)


def test_a_failed_save_leaves_nothing_behind(tmp_path):
    (tmp_path / "folder").mkdir()
    with pytest.raises((IsADirectoryError, PermissionError)):
        popxl.save_checkpoint(tmp_path / "folder", *blank())
    assert os.listdir(tmp_path) == ["folder"]


def test_one_variable_is_not_loaded_from_two_arrays_that_differ(tmp_path):
    with (ir := popxl.Ir()).main_graph:
        a, b = popxl.variable(1.0), popxl.variable(2.0)
    session, tied = popxl.Session(ir), {"a": a, "b": a}
    popxl.save_checkpoint(tmp_path / "untied", session, {"a": a, "b": b})
    with pytest.raises(popxl.GraphError, match=r"\['a', 'b'\] are one variable"):
        popxl.load_checkpoint(tmp_path / "untied", session, tied)
    assert session.get_tensor_data(a) == 1
    popxl.save_checkpoint(tmp_path / "tied", session, tied)
    popxl.load_checkpoint(tmp_path / "tied", session, {"a": a, "b": b})
    assert session.get_tensor_data(b) == 1
