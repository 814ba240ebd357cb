"""Tiles that use a CPU's dot products or AMX: their code on models of the instructions, and their machine code."""

import random
import re
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from compiler.test_targets import explain_for
from cpu_models import AMX, with_models
from language import test_attention_variants as variants
from oracle import assert_conforms, formula
from torch import bfloat16, int8, uint8

import opwright as ow
from opwright.backends import verdicts
from opwright.backends.cpu import detection, jit
from opwright.backends.selection import back_end_for
from opwright.cli import main
from opwright.cli.selftest.cases import CASES
from opwright.cli.selftest.jobs import Status
from opwright.matrix_instructions import ON_CPUS, Unit
from opwright.target import Caches, Target

pytestmark = pytest.mark.cpu_only
CPU, HOST = torch.device("cpu"), detection.host_target()
BY_NAME = {instruction.name: instruction for instruction in ON_CPUS}
FAMILIES = {4: ("aarch64", "generic"), 8: ("x86_64", "x86-64-v3"), 16: ("x86_64", "x86-64-v4")}
WIDTHS = {4: (), 8: ("avx2", "fma"), 16: ("avx2", "fma", "avx512f", "avx512bw", "avx512dq", "avx512vl")}


def having(*instructions):
    """A CPU of the family that has them."""
    features = frozenset(name for each in instructions for name in (*each.features, *WIDTHS[each.lanes]))
    triple, cpu = FAMILIES[instructions[0].lanes]
    target = Target(f"{triple}-unknown-linux-gnu", cpu, features, 2, caches=Caches(second=512 << 10))
    return replace(target, matrix_instructions=frozenset(instructions))


@pytest.fixture
def modelled(monkeypatch):
    """Gives the CPU some instructions by name, and returns the set of those that its kernels go on to use."""
    used, load = set(), jit.load_kernel

    def load_modelled(source, target):
        used.update(each.name for each in ON_CPUS if f"@{each.spelling}(" in source)
        return load(with_models(source), HOST)

    def give(*names):
        target = replace(having(*map(BY_NAME.get, names)), triple=HOST.triple)
        monkeypatch.setattr(back_end_for(CPU), "target", target)
        return used

    monkeypatch.setattr(jit, "load_kernel", load_modelled)
    monkeypatch.setattr(Target, "has_avx512", False)  # the vector maths then names no instruction of its own
    yield give
    assert not AMX.faults and not AMX.registers


def integers(dtype, *shape):
    return torch.randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max + 1, shape, dtype=dtype)


@pytest.mark.parametrize(
    "name", [n if "neon: i" in n else pytest.param(n, marks=pytest.mark.thorough) for n in BY_NAME]
)
def test_the_self_test_of_an_instruction_runs_it_and_no_faster_one(modelled, name):
    used = modelled(*(each.name for each in ON_CPUS if each.lanes == BY_NAME[name].lanes))
    (case,) = (case for case in CASES if case.name == name)
    assert case.run(CPU).status is Status.PASSED and used == {name}


@pytest.mark.parametrize("instruction", sorted(detection.launching_target().matrix_instructions, key=str), ids=str)
def test_those_that_this_cpu_launches_pass_on_it(instruction):
    (case,) = (case for case in CASES if case.name == instruction.name)
    assert case.run(CPU).status is Status.PASSED


def _random_operand(chance, dtype, batch, rows, columns):
    """Dense, transposed, strided, or with an odd start and pitch."""
    make = (lambda *s: torch.randint(-3, 4, s).to(dtype)) if dtype.is_floating_point else lambda *s: integers(dtype, *s)
    return chance.choice(
        [
            lambda: make(*batch, rows, columns),
            lambda: make(*batch, columns, rows).mT,
            lambda: make(*batch, rows, 2 * columns)[..., ::2],
            lambda: make(*batch, rows, columns + 1)[..., 1:],
            lambda: make(*batch, columns, rows + 4)[..., 1:-3].mT,
        ]
    )()


@pytest.mark.parametrize("seed", [*range(6), *(pytest.param(n, marks=pytest.mark.slow) for n in range(6, 300))])
def test_random_products_are_exact(modelled, seed):
    chance = random.Random(seed)
    instruction = ON_CPUS[seed * 5 % len(ON_CPUS)]
    used, dtypes = modelled(instruction.name), [getattr(torch, kind) for kind in (instruction.left, instruction.right)]
    if instruction.name.endswith(("vnni", "int16")):
        dtypes = chance.choices([int8, uint8], k=2)
    rows, columns = chance.choices([17, 32, 49, 64, 203][2 * instruction.name.endswith("int16") :], k=2)
    terms, batch = chance.choice([64, 67, 130, 256, 301, 1100, 1153]), chance.choice([(), (), (2,)])
    x, y = (
        _random_operand(chance, t, batch, *s) for t, s in zip(dtypes, [(rows, terms), (terms, columns)], strict=True)
    )
    wide = torch.float32 if x.is_floating_point() else chance.choice([torch.int32, torch.int64, torch.float32])
    found = ow.op(lambda x, y: x.to(wide) @ y.to(wide))(x, y)
    exact = x.double() @ y.double()
    torch.testing.assert_close(found.double(), exact, rtol=0, atol=0 if exact.abs().max() < 2**23 else 8)
    assert used == {instruction.name}


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["avx512: bfloat16", "amx: bfloat16"])
@pytest.mark.parametrize(
    ("text", "x", "y"),
    [
        ("(x @ y).tanh() @ y.T", (70, 66), (66, 50)),
        ("x.tril() @ y[::2]", (70, 33), (66, 50)),
        ("(x @ y[0]) * (x @ y[1]).sigmoid()", (40, 64), (2, 64, 48)),
    ],
)
def test_values_and_gradients_are_pytorchs(modelled, name, text, x, y):
    used = modelled(name)
    assert_conforms(formula(text), torch.randn(x).bfloat16(), torch.randn(y).bfloat16())
    assert used == {name}


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("body", "shapes"),
    [(torch.matmul, [(21, 5003), (5003, 33)]), (F.conv2d, [(2, 19, 9, 40), (32, 19, 3, 3)])],
    ids=["split", "convolution"],
)
def test_other_tiles_take_dot_products_too(modelled, body, shapes):
    used, (x, y) = modelled("avx512: vnni"), (integers(int8, *shape) for shape in shapes)
    assert ow.op(lambda x, y: body(x.float(), y.float()))(x, y).equal(body(x.double(), y.double()).float()) and used


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["avx512: bfloat16", "amx: bfloat16"])
@pytest.mark.parametrize(("variant", "is_used"), [("window", True), ("softmax_by_hand", False)])
def test_attention_uses_them_unless_its_gradient_looks_for_ties(modelled, name, variant, is_used):
    used, (body, _, _) = modelled(name), variants.CASES[variant]
    assert_conforms(body, *torch.randn(3, 1, 1, 270, 32).bfloat16())
    assert bool(used) == is_used


def test_bytes_of_both_signs_meet_in_neons_dot_products(modelled):
    used, x, y = modelled("neon: int8", "neon: uint8"), integers(uint8, 40, 50), integers(int8, 50, 40)
    for pair in (x, y), (y, x):
        assert ow.op(lambda x, y: x.int() @ y.int())(*pair).equal(pair[0].int() @ pair[1].int())
    assert used == {"neon: int8", "neon: uint8"}


def test_a_sum_of_bytes_that_passes_32_bits_is_left_whole(modelled):
    modelled("avx512: vnni")
    x, y = torch.full((130, 40_000), 255, dtype=uint8), torch.full((40_000, 130), 255, dtype=uint8)
    assert ow.op(lambda x, y: x.long() @ y.long())(x, y).unique().tolist() == [255 * 255 * 40_000]


def test_an_infinity_in_a_repeated_word_is_counted_once(modelled):
    used, x, y = modelled("amx: bfloat16"), torch.ones(20, 43, dtype=bfloat16), torch.ones(43, 20, dtype=bfloat16)
    x[2, 25] = y[27, 3] = x[4, -1] = torch.inf
    assert ow.op(torch.matmul)(x, y).equal(x @ y) and used


def test_a_float32_operand_keeps_its_bits(modelled):
    used, x, y = modelled("amx: bfloat16"), torch.rand(40, 48) * 1e6, torch.rand(48, 40).bfloat16()
    found = ow.op(lambda x, y: x @ y.float())(x, y)
    torch.testing.assert_close(found.double(), x.double() @ y.double(), rtol=2**-15, atol=0)
    assert used


def test_an_instruction_is_off_until_it_has_passed(monkeypatch, tmp_path, capsys):
    dot, tiles, proven = map(BY_NAME.get, ["avx512: bfloat16", "amx: bfloat16", "avx2: int16"])
    monkeypatch.setenv("OPWRIGHT_SELFTEST_DIR", str(tmp_path / "absent"))
    for module in ("backends.cpu.detection", "cli.devices"):
        monkeypatch.setattr(f"opwright.{module}.host_target", lambda: having(dot, tiles, proven))
    assert detection.launching_target().matrix_instructions == {proven}
    assert main(["devices"]) == 0
    assert "`opwright selftest` has passed them: amx: bfloat16, avx512: bfloat16" in capsys.readouterr().out
    verdicts.remember(detection.subject(), verdicts.Verdict(False, frozenset([dot.name, tiles.name])))
    assert not detection.launching_target().matrix_instructions
    verdicts.remember(detection.subject(), verdicts.Verdict(True, frozenset([dot.name, tiles.name])))
    for is_allowed in (False, True):
        monkeypatch.setattr(detection.torch_internals, "private", lambda key, answer=is_allowed: lambda: answer)
        assert detection.launching_target().matrix_instructions == {dot, *[tiles] * is_allowed}


@pytest.mark.parametrize("instruction", ON_CPUS, ids=str)
def test_the_innermost_loop_has_the_instruction_and_spills_nothing(instruction, monkeypatch):
    assert instruction in having(instruction).with_its_instructions().matrix_instructions
    explain_for(having(instruction), monkeypatch)
    x, y = (
        torch.empty(2048, 2048, dtype=getattr(torch, kind), device="meta")
        for kind in (instruction.left, instruction.right)
    )
    wide = x.dtype if x.is_floating_point() else torch.int32
    text = ow.op(lambda x, y: (x.to(wide) @ y.to(wide)).detach()).source(x, y, target="asm")
    mnemonic = re.search(r"t?dp\w+|\w+dot|pmadd", instruction.spelling)[0]
    blocks = re.split(r"^\.LBB\w+:|^\s+(?:b\.\w+|j\w+)\s.*", text, flags=re.M)
    innermost = max(blocks, key=lambda block: block.count(mnemonic))
    assert innermost.count(mnemonic) >= (4 if instruction.unit is Unit.TILES else 8)
    assert not re.search(r"\b(str|stp|stur)\s+q|[yz]mm\d+, .*\(%r[sb]p\)|\(%r[sb]p\), %[yz]mm|tilestored", innermost), (
        innermost
    )
