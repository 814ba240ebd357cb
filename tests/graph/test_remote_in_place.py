"""On the CPU a loaded tensor may be the entry itself, and no program can tell."""

import random

import numpy as np
import pytest

import opwright.graph as popxl
from opwright.graph import ops
from opwright.graph.running.remote_memory import Entries


def bump(x: popxl.TensorByRef):
    x += 1


def random_program(draw, depth=0):
    """Steps on two names and two entries. The entry None is a counter, which a step can advance."""
    kinds = ["load", "load", "store", "store", "bump", "bump", "show", "advance", *["loop", "branch"] * (depth < 1)]
    return [
        (kind, draw.randrange(2), draw.choice([0, 1, None, None]), kind in kinds[8:] and random_program(draw, 1))
        for kind in draw.choices(kinds, k=draw.randint(2, 4 if depth else 9))
    ]


# Too rare to be drawn: a tensor that outlives a second update of its entry, and one whose entry gets another's value.
RARE = [
    [(kind, int(name), int(entry), False) for kind, name, entry in map(str.split, text.split(","))]
    for text in (
        "load 0 0, bump 0 0, store 0 0, load 1 0, bump 1 0, store 1 0, show 0 0",
        "load 1 1, load 0 0, bump 0 0, store 1 0, show 0 0",
    )
]


def interpret(program, entries, counter, held, shown):
    for kind, name, entry, body in program:
        entry = counter[0] if entry is None else entry
        if kind == "load":
            held[name] = [entries[entry]]
        elif kind == "advance":
            counter[0] = 1 - counter[0]
        elif body:
            for _ in range(2 if kind == "loop" else counter[0]):
                interpret(body, entries, counter, dict(held), shown)
        elif name in held:
            held[name][0] += kind == "bump"
            entries[entry] = held[name][0] if kind == "store" else entries[entry]
            shown += held[name] * (kind == "show")


def build(program, buffer, sink, graphs, counter: popxl.TensorByRef, held: popxl.TensorByRef):
    held, ir = dict(held), popxl.gir()
    for kind, name, entry, body in program:
        entry = counter if entry is None else entry
        if kind == "load":
            held[name] = ops.remote_load(buffer, entry)
        elif kind == "advance":
            ops.call(graphs["advance"], counter)
        elif body:
            inner = ir.create_graph(build, body, buffer, sink, graphs, counter, held)
            if kind == "loop":
                ops.repeat(inner, 2, counter, held)
            else:
                ops.conditional(counter, inner, ir.create_empty_graph(), [counter, held])
        elif name in held and kind == "store":
            ops.remote_store(buffer, entry, held[name])
        elif name in held:
            ops.call(graphs["bump"], held[name]) if kind == "bump" else ops.host_store(sink, held[name])


def test_random_loads_updates_and_stores_follow_a_model_that_copies():
    def advance(counter: popxl.TensorByRef):
        ops.increment_mod_(counter, 1, 2)

    programs, cases = [*RARE, *(random_program(random.Random(seed)) for seed in range(600))], []
    with (ir := popxl.Ir()).main_graph:
        ir.num_host_transfers, zero = 64, popxl.constant(0)
        graphs = {"bump": ir.create_graph(bump, zero), "advance": ir.create_graph(advance, zero)}
        for program in programs:
            buffer, sink = popxl.remote_buffer((), popxl.int32, 2), popxl.d2h_stream((), popxl.int32)
            cases.append(([popxl.remote_variable(100 * (n + 1), buffer, n) for n in range(2)], sink))
            build(program, buffer, sink, graphs, popxl.variable(0), {})
    session, models = popxl.Session(ir), [([100, 200], [0]) for _ in programs]
    for _ in range(2):
        outputs = session.run()
        for program, (variables, sink), (entries, counter) in zip(programs, cases, models, strict=True):
            interpret(program, entries, counter, {}, shown := [])
            assert [session.get_tensor_data(variable) for variable in variables] == entries, program
            assert [value for value in outputs.get(sink, ()) if value] == shown, program


def test_a_tensor_that_leaves_the_branch_that_loaded_it_is_a_copy():
    with (ir := popxl.Ir()).main_graph:
        buffer = popxl.remote_buffer((), popxl.int32)
        entry, load = popxl.remote_variable(5, buffer), ir.create_graph(lambda: ops.remote_load(buffer, 0))
        bump(loaded := ops.conditional(popxl.constant(True), load, load)[0])
        ops.repeat(ir.create_graph(bump, loaded), 2, loaded)
        sink = popxl.host_store(loaded)
    session = popxl.Session(ir)
    assert (session.run()[sink], session.get_tensor_data(entry)) == (8, 5)


@pytest.mark.parametrize("kept", ["memory", "file", "file that is only read"])
def test_reading_or_updating_an_entry_copies_nothing(kept, tmp_path, monkeypatch):
    for name in ("load", "store"):
        monkeypatch.setattr(Entries, name, lambda *args: pytest.fail("an entry was copied"))
    np.float32([1, 2]).tofile(tmp_path / "w.npy")
    options = {"memmap_dir": kept != "memory" and tmp_path, "read_only_if_exists": "read" in kept}
    with (ir := popxl.Ir()).main_graph:
        factories = popxl.NamedVariableFactories(w=popxl.VariableFactory(lambda: np.float32([1, 2])))
        buffers = popxl.named_variable_buffers(factories)
        weight, before = factories.init_remote(buffers, **options).w, popxl.host_store(popxl.load_remote(buffers).w)
        bump((loaded := popxl.load_remote(buffers)).w)
        popxl.store_remote_graph(buffers).bind(loaded).call(0)
    session = popxl.Session(ir)
    assert [session.run()[before].tolist() for _ in range(3)] == [[1, 2], [2, 3], [3, 4]]
    assert session.get_tensor_data(weight).tolist() == [4, 5]
    assert np.fromfile(tmp_path / "w.npy", np.float32).tolist() == weight.data.tolist()
    assert weight.data.tolist() == ([4, 5] if kept == "file" else [1, 2])
