"""Task sessions, their checkpoint folders, and the folders that popxl_addons writes."""

import itertools
import json
from pathlib import Path

import numpy as np
import pytest

import opwright.graph as popxl
from opwright.graph import NamedTensors, ops


def counting(*names, **options):
    with (ir := popxl.Ir()).main_graph:
        inputs, outputs = popxl.InputStreams(x=((1,), popxl.float32)), popxl.OutputStreams(y=((1,), popxl.float32))
        state = NamedTensors.from_dict({name: popxl.variable([0.0], name=f"own_{name}") for name in names})
        x = ops.host_load(inputs.x)
        for variable in state.tensors:
            variable += x
        ops.host_store(outputs[0], x)
    return popxl.TaskSession(inputs, list(outputs), state, ir=ir, device_desc="cpu", **options)


def values(session):
    return {name: array.item() for name, array in session.get_named_tensors_data().to_dict().items()}


class Loader:
    position = "start"

    def save(self, filename):
        Path(filename).write_text(self.position)

    def resume(self, filename):
        self.position = Path(filename).read_text()


def test_a_checkpoint_restores_the_variables_the_steps_and_the_dataloader(tmp_path):
    session, resumed = counting("a.w", "b"), counting("a.w", "b")
    session.dataloader, resumed.dataloader = Loader(), Loader()
    assert session.run({session.inputs.x: np.float32(2)})[session.outputs.y].tolist() == [2]  # from a 0-d array
    session.dataloader.position = "middle"
    session.add_session_state_info({"lr": 0.5})
    session.save_checkpoint(tmp_path)
    resumed.load_checkpoint(str(tmp_path), "error")
    assert (values(resumed), resumed.session_state) == ({"a.w": 2, "b": 2}, {"steps": 1, "lr": 0.5})
    assert resumed.dataloader.position == "middle"


def test_missing_names_are_reported_as_asked(tmp_path, caplog):
    session, other = counting("a", "b"), counting("b", "c")
    session.run({session.inputs.x: [3]})
    session.save_checkpoint(tmp_path)
    with pytest.raises(popxl.GraphError, match=r"missing: \['c'\]; extra: \['a'\]"):
        other.load_checkpoint(tmp_path, "error")
    assert values(other) == {"b": 0, "c": 0}
    other.load_checkpoint(tmp_path)
    assert values(other) == {"b": 3, "c": 0} and "missing: ['c']" in caplog.text
    (third := counting("a")).load_from_session(session)
    assert values(third) == {"a": 3}
    with pytest.raises(popxl.GraphError, match="cannot be kept in wandb"):
        session.save_checkpoint("wandb://run")


def test_old_checkpoints_are_removed_but_not_what_else_is_there(tmp_path):
    session = counting("a", max_checkpoints=2)
    for name in "12334":
        session.save_checkpoint(tmp_path / name)
        (tmp_path / "1" / "notes.txt").write_text("mine")
    files = sorted(path.relative_to(tmp_path).as_posix() for path in tmp_path.glob("*/*"))
    assert files == ["1/notes.txt", "3/state.safetensors", "4/state.safetensors"] and not (tmp_path / "2").exists()


def test_the_first_format_of_a_folder_loads():
    session = counting("a.w", "b")
    session.load_checkpoint(Path(__file__).parent / "fixtures" / "task-1", "error")
    assert (values(session), session.session_state) == ({"a.w": 2, "b": 2}, {"steps": 1})


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_the_addons_folders_are_read_and_nothing_is_unpickled(tmp_path):
    session, model = counting("a.w", "b"), tmp_path / "model"
    model.mkdir()
    np.savez(model / "a.w.npz", **{"a.w": np.float32([5])})
    np.float32([6]).tofile(model / "own_b.npy")
    (tmp_path / "session_info.json").write_text(json.dumps({"steps": 9}))
    session.load_checkpoint(tmp_path, "error")
    assert (values(session), session.session_state) == ({"a.w": 5, "b": 6}, {"steps": 9})

    whole = (model / "a.w.npz").read_bytes()
    np.savez(model / "a.w.npz", w=np.array([Trap(tmp_path / "sprung")]))
    for content in (model / "a.w.npz").read_bytes(), whole[:-30], b"":
        (model / "a.w.npz").write_bytes(content)
        with pytest.raises(popxl.GraphError, match="Pickles are never read"):
            session.load_checkpoint(tmp_path)
    assert not (tmp_path / "sprung").exists()


def test_a_changed_byte_in_an_npz_file_never_gives_other_values(tmp_path):
    array, path = np.arange(5000, dtype=np.float32), tmp_path / "model" / "w.npz"
    with (ir := popxl.Ir()).main_graph:
        state = NamedTensors(w=popxl.variable(array))
    session, refused = popxl.TaskSession([], [], state, ir=ir), 0
    path.parent.mkdir()
    np.savez(path, w=array)
    whole = path.read_bytes()
    for position, bit in itertools.product([*range(190), *range(-80, 0)], (1, 4)):
        changed = bytearray(whole)
        changed[position] ^= bit
        path.write_bytes(changed)
        try:
            session.load_checkpoint(tmp_path)
        except popxl.GraphError:
            refused += 1
        assert (session.get_tensor_data(state.w) == array).all(), (position, bit)
    assert refused > 250


def test_a_folder_that_cannot_be_resumed_from_changes_nothing(tmp_path):
    session, saved = counting("a"), counting("a")
    saved.run({saved.inputs.x: [3]})
    saved.save_checkpoint(tmp_path)
    popxl.save_checkpoint(tmp_path / "plain" / "state.safetensors", saved, saved.state, notes=[1])
    session.dataloader = Loader()
    for name, problem in (
        ("", "has no dataloader.bin"),
        ("plain", "no session's state"),
        ("state.safetensors", "a file"),
    ):
        with pytest.raises(popxl.GraphError, match=problem):
            session.load_checkpoint(tmp_path / name)
    assert values(session) == {"a": 0}
