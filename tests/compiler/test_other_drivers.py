"""GPU schedules under Oclgrind, which finds stray accesses and races, and on Mesa's rusticl, which has no float64."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from oracle import assert_conforms, formula

import opwright as ow

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]

# Small, since Oclgrind interprets. It has one compute unit, so these sizes still reach each shape of schedule.
SMALL = [
    ("x * y.sin()", (90, 100), (100,)),
    ("x.T.sigmoid() * y", (36, 68), (68, 36)),
    ("x + y.T", (35, 33), (33, 35)),
    ("torch.cat([x, -y], 1).exp()", (5, 24), (5, 7)),
    ("F.layer_norm(x, x.shape[-1:], y, y)", (37, 100), (100,)),
    ("F.rms_norm(x, x.shape[-1:], y)", (520, 128), (128,)),
    ("x.log_softmax(0) + y", (33, 26), (26,)),
    ("(x * y).sum(), x.argmax()", (66_001,), (66_001,)),
    ("x.max(1).values * y", (3, 1099), (3,)),
    ("F.max_pool2d(x, 3, 2, 1) + F.avg_pool2d(y, 2)", (1, 2, 8, 8), (1, 2, 8, 8)),
    ("(x @ y).tanh()", (40, 19), (19, 70)),
    ("x.T @ y / 32", (1030, 9), (1030, 10)),
    ("(x[:, None] - y).abs().sum(-1)", (18, 17), (21, 17)),
    ("(x[:, None] - y).square().sum(-1).min(1).values", (130, 3), (40, 3)),
    ("F.scaled_dot_product_attention(x, y, y, is_causal=True)", (1, 40, 8), (1, 40, 8)),
    ("F.conv2d(x, y, padding=1)", (1, 9, 6, 7), (10, 9, 3, 3)),
    ("x.gather(1, (y * 1000).long() % 7).square()", (3, 7), (3, 130)),
    ("(x > 0).cumsum(1) * y.cummax(0).values + x.cumprod(1)", (2, 600), (600,)),
]
inside = pytest.mark.skipif("not config.getoption('kernels')", reason="run by the tests below, on their drivers")


@inside
@pytest.mark.parametrize(("text", "x", "y"), SMALL, ids=[text for text, _, _ in SMALL])
def test_a_small_case(text, x, y):
    assert_conforms(formula(text), torch.randn(x), torch.randn(y))


@inside
def test_a_small_sparse_product():
    dense = torch.randn(32, 48) * (torch.rand(2, 3) < 0.7).repeat_interleave(16, 0).repeat_interleave(16, 1)
    x = torch.randn(48, 20)
    torch.testing.assert_close(ow.sparse.StaticSparseMatrix(dense.to_sparse_bsr((16, 16))) @ x, dense @ x)


def run_small_cases(*wrapper, **environment):
    command = [*wrapper, sys.executable, "-m", "pytest", "-q", "-mslow", "-ksmall", "--kernels=opencl", __file__]
    environment = os.environ | {"OPWRIGHT_SCHEDULES": "gpu", **environment}
    done = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
    assert f"{len(SMALL) + 1} passed" in done.stdout, done.stdout[-6000:] + done.stderr[-2000:]


@pytest.mark.cpu_only
@pytest.mark.skipif(not shutil.which("oclgrind"), reason="needs Oclgrind")
def test_oclgrind_finds_no_stray_access_and_no_race(tmp_path):
    log = tmp_path / "log"
    run_small_cases("oclgrind", "--data-races", "--uniform-writes", "--log", log, OPWRIGHT_DEVICE="oclgrind")
    assert not log.read_text()[:3000]  # it exits with 0 whatever it finds


@pytest.mark.cpu_only
@pytest.mark.skipif(not shutil.which("oclgrind"), reason="needs Oclgrind")
def test_oclgrind_would_see_a_missing_barrier(tmp_path):
    program = (
        "import torch, staging, opwright.codegen.loop_ir.builder as b; staging.stage_through('opencl')\n"
        "b.Builder.barrier = lambda self: None\n"
        "import opwright; opwright.op(torch.sum)(torch.ones(500))"
    )
    command = ["oclgrind", "--data-races", "--log", tmp_path / "log", sys.executable, "-c", program]
    environment = os.environ | {
        "OPWRIGHT_SCHEDULES": "gpu",
        "OPWRIGHT_DEVICE": "oclgrind",
        "OPWRIGHT_CACHE_DIR": str(tmp_path),
    }
    subprocess.run(command, env=environment, cwd=ROOT / "tests", check=True)
    assert "data race" in (tmp_path / "log").read_text()


@pytest.mark.cpu_only
@pytest.mark.skipif(not Path("/etc/OpenCL/vendors/rusticl.icd").exists(), reason="needs Mesa's rusticl")
def test_rusticl_gives_the_same_results():
    run_small_cases(RUSTICL_ENABLE="llvmpipe", OPWRIGHT_DEVICE="rusticl")
