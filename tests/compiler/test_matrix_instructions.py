"""Tiles that use `mma.sync`: their source on a model of the instruction, and their machine code for a real GPU."""

import itertools
import re
import shutil
from dataclasses import replace

import pytest
import torch
from graph.programs import evaluate
from language import test_attention_variants as variants
from oracle import assert_conforms, formula
from small_programs import small
from torch import bfloat16, float16, float32

import opwright as ow
from opwright.backends.cuda import nvrtc
from opwright.backends.cuda.launch import Cuda
from opwright.cli.selftest import cases
from opwright.cli.selftest.cases import CASES
from opwright.cli.selftest.jobs import Status
from opwright.compiler import launcher
from opwright.graph.running import routines
from opwright.ir.kernel.nodes import SharedTile, StageLoad
from opwright.matrix_instructions import ON_CUDA
from opwright.ops import explain
from opwright.schedule.pipeline import schedule_kernel
from opwright.target import ANY_CUDA_GPU

pytestmark = [pytest.mark.cpu_only, pytest.mark.skipif(not shutil.which("g++"), reason="the emulation needs g++")]


@pytest.fixture
def used(request, monkeypatch):
    """The types of the instructions in the kernels that are loaded. With two compute units, tiles are large."""
    from cuda_emulation import EmulatedGpu

    found = set()

    class Watched(EmulatedGpu):
        target = replace(ANY_CUDA_GPU, **{"cores": 2, **getattr(request, "param", {})})

        def function(self, source, name):
            found.update(re.findall(r"void mma_(\w+)", source))
            return super().function(source, name)

    back_end = Cuda(Watched())
    monkeypatch.setattr(launcher, "back_end_for", lambda device: back_end)
    monkeypatch.setattr(nvrtc, "architectures", list)  # the last test compiles for a GPU
    return found


@pytest.fixture
def matmul():
    before = torch.backends.cuda.matmul.fp32_precision
    yield torch.backends.cuda.matmul
    torch.backends.cuda.matmul.fp32_precision = before


@pytest.mark.parametrize(
    ("text", "x", "y", "dtype", "types"),
    [
        ("x @ y", (141, 45), (45, 77), bfloat16, {"bf16"}),
        pytest.param("x.mT @ y.mT", (45, 141), (77, 45), float16, {"f16"}, marks=pytest.mark.thorough),
        pytest.param("(x @ y).tanh()", (3, 17, 100), (100, 19), float16, {"f16", "tf32"}, marks=pytest.mark.thorough),
        pytest.param("x.sin() @ y", (70, 33), (33, 50), bfloat16, {"bf16"}, marks=pytest.mark.thorough),
        pytest.param("x.tril() @ y[::2]", (70, 33), (66, 50), bfloat16, {"bf16"}, marks=pytest.mark.thorough),
        pytest.param("x @ y / 64", (21, 5003), (5003, 33), bfloat16, {"bf16"}, marks=pytest.mark.thorough),
        pytest.param("x @ y", (141, 45), (45, 77), float32, set(), marks=pytest.mark.thorough),
    ],
)
def test_values_and_gradients_are_pytorchs(used, text, x, y, dtype, types):
    assert_conforms(formula(text), torch.randn(x).to(dtype), torch.randn(y).to(dtype))
    assert used == types


@pytest.mark.thorough
@pytest.mark.parametrize(("dtype", "bits"), [(bfloat16, 15), (float16, 20)])
def test_a_float32_operand_keeps_its_bits(used, dtype, bits):
    x, y = torch.rand(40, 24) * 1e6, torch.rand(24, 40).to(dtype)
    found = ow.op(lambda x, y: x @ y.float())(x, y)
    torch.testing.assert_close(found.double(), x.double() @ y.double(), rtol=2**-bits, atol=0)
    assert used


@pytest.mark.thorough
def test_float32_is_rounded_only_while_pytorch_allows(used, matmul):
    op, x, y = ow.op(torch.matmul), torch.rand(40, 24), torch.eye(24)
    x[3, 5] = torch.tensor(0x7FFFFFFF, dtype=torch.int32).view(float32)
    exact = op(x, y)
    matmul.fp32_precision = "tf32"
    rounded = op(x, y)
    torch.testing.assert_close(exact, x @ y, rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(rounded, exact, rtol=2**-11, atol=0, equal_nan=True)
    assert not rounded[0].equal(exact[0]) and used == {"tf32"}
    matmul.fp32_precision = "ieee"
    assert op(x, y)[0].equal(exact[0])


@pytest.mark.thorough
def test_a_graph_takes_the_detour_to_tf32_with_temporaries_of_its_own(used, matmul, monkeypatch):
    monkeypatch.setattr(routines, "back_end_for", launcher.back_end_for)
    matmul.fp32_precision = "tf32"
    x = torch.randint(4, (20, 20)).float().numpy()
    assert (evaluate(lambda x: x @ x @ x, x)[0] == x @ x @ x).all() and used == {"tf32"}


@pytest.mark.thorough
def test_an_infinity_in_the_last_term_is_not_repeated_as_padding(used):
    x, y = torch.ones(20, 21, dtype=bfloat16), torch.ones(21, 20, dtype=bfloat16)
    x[2, -1] = y[-1, 3] = torch.inf
    assert ow.op(torch.matmul)(x, y).equal(x @ y) and used


@pytest.mark.thorough
@pytest.mark.parametrize(("name", "types"), [("window", {"bf16"}), ("softmax_by_hand", set())])
def test_attention_uses_them_unless_its_gradient_looks_for_ties(used, name, types):
    body, _, _ = variants.CASES[name]
    assert_conforms(body, *torch.randn(3, 1, 1, 270, 32).bfloat16())
    assert used == types


def _sweeps(body, *tensors):
    """The source of each kernel that loops around matrix instructions."""
    kernels = ow.op(body).source(*tensors, target="cuda").split("__global__")[1:]
    return [kernel for kernel in kernels if "mma_" in kernel and "private0" in kernel]


@pytest.mark.thorough
@pytest.mark.parametrize("width", [24, 64, 80, 128])
def test_attention_keeps_its_weights_in_registers(width):
    forward, *backward = _sweeps(variants.causal, *torch.empty(3, 2, 128, 2048, width, dtype=bfloat16, device="meta"))
    assert re.findall(r"__shared__ \S+ (\w+)", forward) == ["unsigned"] and "scratch" not in forward
    between = forward[forward.index("mma_") : forward.rindex("mma_")]
    assert between.count("__syncthreads") == 2  # before and after the values are filled
    assert backward


@pytest.mark.thorough
@pytest.mark.parametrize("text", ["o.argmax(-1, keepdim=True)"])
def test_what_one_pass_finds_of_a_row_serves_the_next(used, text):
    body = formula(f"s = q @ k.mT; o = s.tril() @ v; (s + {text}).tril() @ v", "q, k, v")
    arguments = [torch.randint(-2, 3, (2, n, 16)).bfloat16() for n in (275, 333, 333)]
    assert ow.op(body)(*arguments).equal(body(*(x.double() for x in arguments)).bfloat16()) and used


_IN_FLOAT32 = ("alibi", "added_from_where", "added_from_triu")  # they add a float32 to the scores
_SLOW = [(name, 32, 48, float32 if name in _IN_FLOAT32 else bfloat16) for name in variants.CASES]
_SLOW += [("causal", 128, 8, float16), ("window", 72, 96, float32)]


@pytest.mark.parametrize(
    ("name", "width", "value_width", "dtype"),
    [
        pytest.param("prefix", 24, 16, bfloat16, marks=pytest.mark.thorough),
        pytest.param("documents", 16, 40, float16, marks=pytest.mark.thorough),
        pytest.param("soft_cap", 32, 16, float32, marks=pytest.mark.thorough),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in _SLOW),
    ],
)
def test_attention_in_registers_is_pytorchs(used, matmul, monkeypatch, name, width, value_width, dtype):
    for constant, size in {"WIDTH": width, "VALUE_WIDTH": value_width}.items():
        monkeypatch.setattr(variants, constant, size)
    body, reference, make = variants.CASES[name]
    arguments = [x.to(dtype) if torch.is_tensor(x) and x.is_floating_point() else x for x in make()]
    expected = variants.results_and_gradients(reference, arguments, torch.float64)
    matmul.fp32_precision = "tf32" if dtype is float32 else "ieee"
    error = 2**-7 if dtype is bfloat16 else 2**-8 if dtype is float32 else 2**-10
    for found, wanted in zip(variants.results_and_gradients(ow.op(body), arguments, dtype), expected, strict=True):
        most = wanted.nan_to_num(0, 0, 0).abs().max().item()
        torch.testing.assert_close(found.double(), wanted, rtol=0, atol=2 * error * most, equal_nan=True)
    assert bool(used) != name.startswith(("softmax_by_hand", "masked_maximum", "one_query"))


@pytest.mark.parametrize("dtype", [bfloat16, float32])
@pytest.mark.parametrize("text", ["x @ y", "x.mT @ y.mT"])
def test_a_tile_moves_wide_runs_and_no_two_work_items_meet_at_one_bank(text, dtype):
    """Shared memory has 32 banks of one word, so it serves eight work-items' runs of four words at once."""
    target = replace(ANY_CUDA_GPU, libraries=frozenset(), allows_tf32=True)
    case = small(formula(text), *torch.empty(2, 4096, 4096, dtype=dtype, device="meta"), target=target)
    kernel, schedule = schedule_kernel(case.kernels()[0], case.context())
    in_memory = {access.offset: access.length * access.buffer.dtype.size for access in schedule.wide if access.buffer}
    assert in_memory.keys() == set(kernel.offsets) and min(in_memory.values()) >= 8
    shared = {access.offset: access.length for access in schedule.wide if access.buffer is None}
    places = {node.place for node in kernel.nodes if isinstance(node, SharedTile)}
    places |= {node.indices[0] for node in kernel.nodes if isinstance(node, StageLoad)}
    assert shared == dict.fromkeys(places, 4)
    *_, g, t = schedule.items
    for place, first in itertools.product(places, range(0, 32, 8)):
        others = dict.fromkeys(place.axes, 1)
        runs = {place.evaluate(others | {g: n // 4, t: n % 4}) % 32 // 4 for n in range(first, first + 8)}
        assert len(runs) == 8


@pytest.mark.thorough
@pytest.mark.parametrize("body", [variants.softmax_by_hand, lambda q, k, v: (q @ k.mT).amax(-1)])
@pytest.mark.parametrize("used", [{"cores": 132}], indirect=True)
def test_ties_are_found_where_only_one_of_forward_and_backward_is_in_blocks(used, matmul, body):
    arguments = [torch.randn(300, n) for n in (16, 16, 250)]
    expected = variants.results_and_gradients(body, arguments, torch.float64)
    matmul.fp32_precision = "tf32"
    for found, wanted in zip(variants.results_and_gradients(ow.op(body), arguments, float32), expected, strict=True):
        torch.testing.assert_close(found.double(), wanted, rtol=0, atol=wanted.abs().max().item() / 100)


@pytest.mark.parametrize("used", [{"matrix_instructions": frozenset(ON_CUDA[1:2])}], indirect=True)
def test_an_instruction_that_has_not_passed_is_not_launched(used):
    x = torch.randint(4, (20, 20)).bfloat16()
    assert ow.op(torch.matmul)(x, x).equal(x @ x) and not used


@pytest.mark.thorough
@pytest.mark.parametrize(("instruction", "kind"), [*zip(ON_CUDA, ["tf32", "f16", "bf16"], strict=True)])
def test_the_self_test_of_an_instruction_runs_it(used, instruction, kind, monkeypatch):
    for module in cases, explain:
        monkeypatch.setattr(module, "back_end_for", launcher.back_end_for)
    (case,) = (case for case in CASES if case.name == instruction.name)
    assert case.run(torch.device("cpu")).status is Status.PASSED and used == {kind}


def _spills(body, shapes, dtype):
    """The bytes that each kernel spills, most first."""
    source = ow.op(body).source(*(torch.empty(shape, dtype=dtype, device="meta") for shape in shapes), target="cuda")
    assert "mma.sync" in source
    _, log = nvrtc.compile_with_log(source, "sm_90", "--ptxas-options=-v")
    return sorted(map(int, re.findall(r"(\d+) bytes spill stores", log)), reverse=True)


needs_nvrtc = pytest.mark.skipif(not nvrtc.architectures(), reason=nvrtc.MISSING)


@pytest.mark.thorough
@needs_nvrtc
@pytest.mark.parametrize("dtype", [bfloat16, float16])
@pytest.mark.parametrize(
    ("body", "shapes"),
    [(variants.causal, [(8, 32, 2048, 64)] * 3), (torch.matmul, [(4096, 24, 512), (4096, 512, 256)])],
)
def test_the_machine_code_spills_no_registers(body, shapes, dtype):
    assert set(_spills(body, shapes, dtype)) == {0}


@pytest.mark.thorough
@needs_nvrtc
@pytest.mark.parametrize("dtype", [bfloat16, float16])
def test_of_two_backward_sweeps_one_spills_a_few_registers_at_most(dtype):
    """It holds the gradients of both the keys and the values."""
    most, *others = _spills(variants.causal, [(2, 8, 4096, 64)] * 3, dtype)
    assert most <= 64 and set(others) == {0}
