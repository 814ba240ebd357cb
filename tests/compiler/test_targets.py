"""Code for other CPUs than this one, and kernels that stay inside their buffers."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from llvmlite import binding

import opwright as ow
from opwright.backends.cpu.detection import host_target
from opwright.target import Target

pytestmark = pytest.mark.cpu_only
TESTS = Path(__file__).parent.parent


def run(program, **environment):
    command = [sys.executable, "-c", program]
    done = subprocess.run(command, env=os.environ | environment, cwd=TESTS, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.mark.skipif(not host_target().has_avx512, reason="the other tests already run without AVX-512")
def test_random_programs_on_avx2():
    run(
        "from compiler.test_random_programs import compare\nfor seed in range(1000, 1025): compare(seed)",
        OPWRIGHT_CPU="avx2",
    )


NEOVERSE = Target("aarch64-unknown-linux-gnu", "neoverse-n1", frozenset({"neon"}), 2)


def explain_for(target, monkeypatch):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    try:
        binding.Target.from_triple(target.triple)
    except RuntimeError:
        pytest.skip("this build of LLVM has no such back end")
    monkeypatch.setattr("opwright.ops.explain.host_target", lambda: target)


@pytest.mark.parametrize(
    "target",
    [
        NEOVERSE,
        Target("x86_64-unknown-linux-gnu", "x86-64-v3", frozenset({"avx2", "fma", "f16c"}), 2),
    ],
    ids=lambda target: target.cpu,
)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_kernels_compile_to_vector_code_for(target, dtype, monkeypatch):
    explain_for(target, monkeypatch)
    f = ow.op(lambda x, w: (F.gelu(x @ w).softmax(-1), x.max(0).values, x.T.sin()))
    text = f.source(torch.randn(40, 50, dtype=dtype), torch.randn(50, 60, dtype=dtype), target="asm")
    assert ("ymm" in text and "zmm" not in text) if target.is_x86 else "fmla\tv" in text


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_tile_keeps_its_sums_in_neons_32_registers(dtype, monkeypatch):
    explain_for(NEOVERSE, monkeypatch)
    text = ow.op(lambda x, w: (x @ w).relu()).source(*torch.randn(2, 192, 192, dtype=dtype), target="asm")
    innermost = max(re.split(r"^\.LBB\w+:|^\s+b\.\w+\s.*", text, flags=re.M), key=lambda block: block.count("fmla"))
    assert len(set(re.findall(r"fmla\s+(v\d+)", innermost))) >= 20
    assert not re.search(r"\b(str|stp|stur)\s+q", innermost)


@pytest.mark.skipif(not host_target().is_x86, reason="it runs code for an older x86 CPU")
def test_float16_rounds_as_pytorch_does_without_f16c():
    program = """
import torch, opwright as ow
from dataclasses import replace
from opwright.backends.cpu import detection
from oracle import assert_conforms, formula

nehalem = replace(detection.host_target(), cpu="x86-64-v2", features=frozenset()).with_its_instructions()
detection.host_target = lambda: nehalem
halves = torch.arange(-(1 << 15), 1 << 15).short().view(torch.float16)
ties = (halves[1:].float() + halves[:-1].float()) / 2
floats = torch.cat([ties, torch.tensor([65520.0, -65520.0, torch.inf]), halves.float()]).view(torch.int32)
floats = torch.cat([floats - 1, floats, floats + 1, torch.randint(-(1 << 31), 1 << 31, (100_000,)).int()])
floats = floats.view(torch.float32)
expected = halves.float(), floats.half()
torch.set_flush_denormal(True)  # float16's subnormals are normal float32s, and must survive it
for got, exact in zip(ow.op(lambda h, f: (h.float(), f.half()))(halves, floats), expected):
    torch.testing.assert_close(got, exact, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(got.signbit() & ~got.isnan(), exact.signbit() & ~exact.isnan())
assert_conforms(formula("(x @ y).softmax(-1), torch.where(x > 0, x, y.T).amax(0)"), *torch.randn(2, 37, 37).half())
assert ow.backends.cpu.launch.Cpu().target == nehalem
"""
    run(program)


_GUARDED = """
import torch, opwright as ow
from compiler.random_programs import body_of, random_program
from opwright.backends.cpu.launch import Cpu
from fuzz import guards

def guarded(*layout):
    return guards.guarded(*layout, at_start=not at_end)

Cpu.allocator = lambda self, *layout: lambda: guarded(*layout)
for seed in range(SEEDS):
    source, make_arguments = random_program(seed, 30_000)
    f, arguments = ow.op(body_of(source)), make_arguments([torch.float32, torch.bfloat16, torch.float64][seed % 3])
    for at_end in (True, False):
        placed = [guarded(a.shape, a.stride(), a.dtype).copy_(a).requires_grad_() for a in arguments]
        results = [result for result in f(*placed) if result.requires_grad]
        torch.autograd.backward(results, [guarded(r.shape, r.stride(), r.dtype) for r in results])
"""


@pytest.mark.parametrize("seeds", [30, pytest.param(400, marks=pytest.mark.slow)])
@pytest.mark.thorough
def test_kernels_touch_nothing_outside_their_buffers(seeds):
    """Every buffer lies against a page that faults, first at its end and then at its start."""
    run(_GUARDED.replace("SEEDS", str(seeds)))
