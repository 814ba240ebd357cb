"""Code for other CPUs than this one, and kernels that stay inside their buffers."""

import os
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


@pytest.mark.parametrize(
    "target",
    [
        Target("aarch64-unknown-linux-gnu", "neoverse-n1", frozenset({"neon"}), 2),
        Target("x86_64-unknown-linux-gnu", "x86-64-v3", frozenset({"avx2", "fma", "f16c"}), 2),
    ],
    ids=lambda target: target.cpu,
)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_kernels_compile_to_vector_code_for(target, dtype, monkeypatch):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    try:
        binding.Target.from_triple(target.triple)
    except RuntimeError:
        pytest.skip("this build of LLVM has no such back end")
    monkeypatch.setattr("opwright.ops.explain.host_target", lambda: target)
    f = ow.op(lambda x, w: (F.gelu(x @ w).softmax(-1), x.max(0).values, x.T.sin()))
    text = f.source(torch.randn(40, 50, dtype=dtype), torch.randn(50, 60, dtype=dtype), target="asm")
    assert ("ymm" in text and "zmm" not in text) if target.is_x86 else "fmla\tv" in text


_GUARDED = """
import ctypes, mmap, torch, opwright as ow
from compiler.random_programs import body_of, random_program
from opwright.backends.cpu.launch import Cpu

protect = ctypes.CDLL(None).mprotect
protect.argtypes = ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int

def guarded(shape, strides, dtype):
    count = 1 + sum((extent - 1) * stride for extent, stride in zip(shape, strides))
    size, page = count * dtype.itemsize, mmap.PAGESIZE
    room = -(-size // page) * page
    memory = mmap.mmap(-1, room + 2 * page)
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    assert protect(start, page, 0) == protect(start + page + room, page, 0) == 0
    offset = page + (room - size if at_end else 0)
    return torch.frombuffer(memory, dtype=dtype, count=count, offset=offset).as_strided(shape, strides)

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
def test_kernels_touch_nothing_outside_their_buffers(seeds):
    """Every buffer lies against a page that faults, first at its end and then at its start."""
    run(_GUARDED.replace("SEEDS", str(seeds)))
