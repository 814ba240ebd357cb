"""What can be shown of the CUDA back end without a GPU. `--kernels emulated-cuda` runs its kernels on the host."""

import re
import runpy
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from compiler.test_strategies import CASES
from language.test_pointwise import CORNERED, SMOOTH
from oracle import FLOATS, batches, formula

import opwright as ow
from opwright.backends.cuda import nvrtc
from opwright.backends.cuda.driver import MOST_PARAMETER_BYTES
from opwright.backends.cuda.launch import Cuda
from opwright.compiler import launcher
from opwright.ops.fused import Fused
from opwright.target import ANY_CUDA_GPU

cases = runpy.run_path(Path(__file__).parents[2] / "benchmarks" / "fused_cases.py")["cases"]

pytestmark = pytest.mark.cpu_only
needs_nvrtc = pytest.mark.skipif(not nvrtc.architectures(), reason=nvrtc.MISSING)
ARCHITECTURES = ("sm_75", "sm_90")


def sampled(items, one_in):
    return [pytest.param(item, marks=[pytest.mark.slow] * bool(n % one_in)) for n, item in enumerate(items)]


def reports(function, *arguments):
    source = ow.op(function).source(*arguments, target="cuda")
    for architecture in ARCHITECTURES:
        code, log = nvrtc.compile_with_log(source, architecture, "--ptxas-options=-v")
        assert code.startswith(b"\x7fELF")
        yield log


@needs_nvrtc
@pytest.mark.parametrize("case", sampled(CASES, 7), ids=str)
@pytest.mark.thorough
def test_every_strategy_compiles_to_a_cubin(case, monkeypatch):
    monkeypatch.setattr("opwright.ops.explain.ANY_CUDA_GPU", replace(ANY_CUDA_GPU, libraries=frozenset()))
    text, x, y = case
    assert all("Compiling entry function" in log for log in reports(formula(text), torch.ones(x), torch.ones(y)))


@needs_nvrtc
@pytest.mark.parametrize("case", sampled([(b, d) for d in FLOATS for b in batches(SMOOTH + CORNERED)], 13), ids=str)
def test_pointwise_operators_compile_to_a_cubin(case):
    texts, dtype = case
    x = torch.ones(5, 7, dtype=dtype)
    assert all("Compiling entry function" in log for log in reports(formula(f"[{', '.join(texts)}]"), x, x))


@needs_nvrtc
@pytest.mark.parametrize(
    "case", sampled([(n, d) for d in FLOATS[::2] for n in range(len([*cases(2, 2)]) + 1)], 5), ids=str
)
def test_the_benchmarks_kernels_spill_no_registers(case):
    number, dtype = case
    with torch.device("meta"):
        distances = formula("(x[:, None] - y).abs().sum(-1)"), [torch.ones(4096, 64), torch.ones(4096, 64)]
        function, arguments = [*cases(16384, 4096), distances][number]
    arguments = [a.to(dtype) if torch.is_tensor(a) and a.is_floating_point() else a for a in arguments]
    for log in reports(function, *arguments):
        assert set(re.findall(r"(\d+) bytes spill", log)) == {"0"}, log


def test_source_has_warp_shuffles_wide_loads_and_shared_tiles():
    x = torch.ones(512, 1024, dtype=torch.bfloat16)
    rows = ow.op(lambda x: x.softmax(-1)).source(x, target="cuda")
    assert "__shfl_xor_sync" in rows and "Pack<unsigned short, 8>" in rows
    assert "__shared__" in ow.op(lambda x: torch.cdist(x, x, 1)).source(x.float(), target="cuda")


@pytest.fixture
def gpu(monkeypatch):
    if not shutil.which("g++"):
        pytest.skip("the emulation is built with g++")
    from cuda_emulation import EmulatedGpu

    back_end = Cuda(emulated := EmulatedGpu())
    monkeypatch.setattr(launcher, "back_end_for", lambda device: back_end)
    return emulated


def test_arguments_of_every_width_arrive_where_the_kernel_reads_them(gpu):
    def body(x, small, flag, wide, p, q):
        return x * p + small * (q / 3) + flag, wide * q + (p > q)

    tensors = torch.randn(6), torch.tensor(-3, dtype=torch.int8), torch.tensor(True), torch.randn(5).double()
    torch.testing.assert_close(Fused(body)(*tensors, 0.1, 1e10), body(*tensors, 0.1, 1e10))
    assert len(gpu.launches) == 2


@pytest.mark.parametrize("limit", ["MOST_PARAMETER_BYTES", "MOST_GROUPS"])
def test_a_launch_past_a_limit_is_refused(gpu, monkeypatch, limit):
    monkeypatch.setattr(f"opwright.backends.cuda.launch.{limit}", 16)
    with pytest.raises(ow.OpwrightError, match="CUDA allows"):
        Fused(torch.neg)(torch.ones(1 << 16))
    assert not gpu.launches


@needs_nvrtc
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_limit_on_arguments_is_the_compilers_own(architecture):
    source = 'struct S {{ char c[{}]; }}; extern "C" __global__ void k(S s) {{}}'
    nvrtc.compile_with_log(source.format(MOST_PARAMETER_BYTES), architecture)
    with pytest.raises(ow.OpwrightError, match="parameter space"):
        nvrtc.compile_with_log(source.format(MOST_PARAMETER_BYTES + 1), architecture)


@pytest.mark.parametrize("widens", [{torch.float16}, {torch.float16, torch.bfloat16}], ids=ARCHITECTURES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("text", ["x @ y", "x.sin() @ y"])
def test_cublas_is_asked_only_for_what_the_card_can_do(gpu, monkeypatch, widens, dtype, text):
    def bmm(left, right, out_dtype=None, *, out):
        assert left.dtype is right.dtype and left.dtype in (widens if out_dtype else {out.dtype})
        asked.append(left.dtype)
        return out.copy_(left.double() @ right.double())

    asked, gpu.blas_widens = [], widens
    monkeypatch.setattr(torch, "bmm", bmm)
    x, y = torch.randn(2, 256, 256).to(dtype)
    exact = formula(text)(x.double(), y.double())
    torch.testing.assert_close(Fused(formula(text))(x, y), exact.to(dtype), rtol=torch.finfo(dtype).eps, atol=1e-3)
    is_narrow = dtype in widens and (text == "x @ y" or dtype is torch.bfloat16)
    assert set(asked) == {dtype if is_narrow else torch.float32}
