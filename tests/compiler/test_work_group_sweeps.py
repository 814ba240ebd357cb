"""Sweeps whose tasks are work-groups, on the emulation of CUDA."""

import re
import shutil
from dataclasses import replace

import pytest
import torch
from language import test_attention_variants as variants
from plan.test_sweeps import agrees, dense, largest_of_steps, python_scan, state_space, state_space_shapes

import opwright as ow
from opwright.backends.cuda import nvrtc
from opwright.backends.cuda.launch import Cuda
from opwright.compiler import launcher
from opwright.target import ANY_CUDA_GPU, WorkGroups

pytestmark = [pytest.mark.cpu_only, pytest.mark.skipif(not shutil.which("g++"), reason="the emulation needs g++")]

DEVICES = {
    "large": ANY_CUDA_GPU,
    "two units": replace(ANY_CUDA_GPU, cores=2, work_groups=WorkGroups(256, 32 << 10)),
    "small groups": replace(ANY_CUDA_GPU, cores=3, work_groups=WorkGroups(128, 16 << 10)),
}


@pytest.fixture
def gpu(request, monkeypatch):
    from cuda_emulation import EmulatedGpu

    emulated = EmulatedGpu()
    emulated.target = DEVICES[request.param]
    back_end = Cuda(emulated)
    monkeypatch.setattr(launcher, "back_end_for", lambda device: back_end)
    monkeypatch.setattr(nvrtc, "architectures", list)  # the last test compiles for a GPU
    return emulated


def in_turn(names, thorough):
    """Each on one of the devices."""
    return [
        pytest.param(name, [*DEVICES][n % 3], marks=pytest.mark.thorough if name in thorough else pytest.mark.slow)
        for n, name in enumerate(names)
    ]


@pytest.mark.parametrize(("name", "gpu"), in_turn(variants.CASES, ("unmasked", "causal", "window")), indirect=["gpu"])
def test_attention_is_pytorchs(name, gpu):
    variants.test_results_and_gradients_are_pytorchs(name)
    assert gpu.launches


RECURRENCES = {
    "state space": (state_space, state_space_shapes(37, 3, 45, 16)),
    "dense": (dense, [(21, 5, 24), (24, 24)]),
    "largest of steps": (largest_of_steps, state_space_shapes(70, 2, 33, 5)),
}


@pytest.mark.parametrize(("name", "gpu"), in_turn(RECURRENCES, RECURRENCES), indirect=["gpu"])
def test_a_recurrence_takes_fewer_launches_than_steps(name, gpu):
    body, shapes = RECURRENCES[name]
    agrees(body, lambda *args: body(*args, scan=python_scan), *shapes)
    assert 0 < len(gpu.launches) < shapes[0][0]


@pytest.mark.thorough
@pytest.mark.skipif(not nvrtc.architectures(), reason=nvrtc.MISSING)
@pytest.mark.parametrize(
    ("body", "shapes"), [(variants.causal, [(2, 8, 2048, 64)] * 3), (state_space, state_space_shapes(2048, 8, 1024))]
)
def test_a_sweep_compiles_for_a_gpu_and_spills_no_registers(body, shapes):
    source = ow.op(body).source(*(torch.empty(shape, device="meta") for shape in shapes), target="cuda")
    _, log = nvrtc.compile_with_log(source, "sm_90", "--ptxas-options=-v")
    assert "while (" in source and set(re.findall(r"(\d+) bytes spill", log)) == {"0"}, log
