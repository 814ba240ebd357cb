"""The source that an op shows is also fit for NVIDIA's offline compiler."""

import shutil
import subprocess

import pytest
import torch

import opwright as ow

pytestmark = [
    pytest.mark.cpu_only,
    pytest.mark.thorough,
    pytest.mark.skipif(not shutil.which("nvcc"), reason="no nvcc"),
]


@ow.op
def of_many_kinds(x, rows, narrow):
    picked = (x[rows].softmax(-1) * narrow).sum(0)
    distances = (x[:, None] - x).abs().sum(-1)
    return picked.half(), (narrow.exp() / narrow).bfloat16(), distances, x.double().sin().erf(), x.T.contiguous()


@pytest.mark.parametrize("options", ["-cubin -arch=sm_75", "-c -arch=sm_90"])
def test_source_compiles_with_nvcc(options, tmp_path):
    tensors = torch.ones(50, 64), torch.ones(70, dtype=torch.int64), torch.ones(70, 64).half()
    source = of_many_kinds.source(*tensors, target="cuda")
    assert '__assertfail("' in source
    (tmp_path / "op.cu").write_text(source)
    command = ["nvcc", *options.split(), "-std=c++17", "--fmad=false", "op.cu"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
