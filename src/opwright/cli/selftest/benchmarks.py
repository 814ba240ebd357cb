"""The rows of `--bench`: forward plus backward, beside eager PyTorch and `torch.compile`."""

from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import bfloat16, float32

from opwright.backends.opencl import drivers
from opwright.cli.errors import one_line
from opwright.cli.selftest import formulas as f
from opwright.cli.selftest.jobs import Job, Outcome, Status
from opwright.cli.tensors import dtype_name
from opwright.cli.timing import Contender, median_seconds, with_backward
from opwright.library.recurrences import gated_delta_rule, selective_scan
from opwright.matrix_instructions import Operand
from opwright.ops import eager
from opwright.ops.op import Op
from opwright.ops.reports.columns import format_time
from opwright.target import Target

COLUMNS = ("Opwright", "eager", "speed-up", "torch.compile", "speed-up")
_ROUNDS = 5
_GPU_SCALE = 16


@dataclass(frozen=True, kw_only=True)
class Benchmark(Job):
    """`arguments` takes a scale, which is 1 on a CPU."""

    is_loop: bool = False  # `torch.compile` would unroll it, which takes minutes

    def run(self, device: torch.device) -> Outcome:
        try:
            return self._timed(device)
        except torch.OutOfMemoryError:
            return Outcome(Status.SKIPPED, detail="The device has too little memory.")

    def _timed(self, device: torch.device) -> Outcome:
        scale = _GPU_SCALE if _is_gpu(device) else 1
        tensors = [self.moved(tensor, device) for tensor in self.arguments(scale)]
        leaves = [tensor.requires_grad_() for tensor in tensors if tensor.is_floating_point()]
        wait = partial(torch.get_device_module(device).synchronize, device)
        contenders = [
            Contender("Opwright", partial(Op(self.body), *tensors)),
            Contender("eager", partial(self.body, *tensors), eager.forced),
        ]
        if not self.is_loop and device.type != "ocl":
            contenders.append(Contender("torch.compile", partial(torch.compile(self.body, dynamic=False), *tensors)))
        contenders = with_backward([replace(contender, wait=wait) for contender in contenders], leaves)
        notes = [", ".join(f"{list(tensor.shape)}" for tensor in tensors)]
        try:
            for compiled in contenders[2:]:
                compiled.seconds(1)
        except Exception as error:  # it needs a C++ compiler, or Triton
            notes.append(f"torch.compile failed: {one_line(error)[:300]}")
            del contenders[2:]
        ours, *rivals = median_seconds(contenders, _ROUNDS)
        cells = [format_time(ours), *(cell for time in rivals for cell in (format_time(time), f"{time / ours:.2f}x"))]
        return Outcome(Status.PASSED, cells, "\n".join(notes))


def _is_gpu(device: torch.device) -> bool:
    if device.type != "ocl":
        return device.type == "cuda"
    return drivers.visible()[device.index or 0].kind != "CPU"


def _streaming(dtype: torch.dtype) -> list[Benchmark]:
    name, wide, rows = dtype_name(dtype), 4096, 2048 // dtype.itemsize
    return [
        Benchmark(f"snake, {name}", f.snake, lambda n: f.for_snake(n * rows, wide), dtype),
        Benchmark(f"swiglu, {name}", f.swiglu, lambda n: f.normal(*[(n * rows, wide)] * 2), dtype),
        Benchmark(f"softmax, {name}", f.softmax, lambda n: f.normal((n * rows, wide)), dtype),
        Benchmark(f"rms_norm, {name}", f.rms_norm, lambda n: f.normal((n * rows, wide), (wide,)), dtype),
        Benchmark(f"layer_norm, {name}", f.layer_norm, lambda n: f.normal((n * rows, wide), (wide,), (wide,)), dtype),
    ]


def _tokens(scale: int) -> f.Tensors:
    return f.normal(*[(2 * scale, 2048, 64)] * 3)


def _is_fast_in_bfloat16(target: Target) -> bool:
    """Most CPUs multiply bfloat16 matrices so slowly in PyTorch that the row would take all the time."""
    return target.work_groups is not None or any(each.left is Operand.BFLOAT16 for each in target.matrix_instructions)


BENCHMARKS = [
    *_streaming(float32),
    *_streaming(bfloat16),
    Benchmark("snake, 1,024 elements", f.snake, lambda n: f.for_snake(8, 128)),
    Benchmark("cross entropy", F.cross_entropy, lambda n: (torch.randn(n * 256, 8192), torch.randint(8192, [n * 256]))),
    Benchmark("L1 distances", f.l1_distances, lambda n: f.normal((n * 128, 64), (1024, 64))),
    Benchmark("causal attention, float32", f.causal_attention, _tokens),
    Benchmark("causal attention, bfloat16", f.causal_attention, _tokens, bfloat16, needs=_is_fast_in_bfloat16),
    Benchmark(
        "product, bfloat16",
        f.product,
        lambda n: f.normal(*[(2048 if n == 1 else 4096,) * 2] * 2),
        bfloat16,
        needs=_is_fast_in_bfloat16,
    ),
    Benchmark(
        "selective scan", selective_scan.reference, lambda n: f.for_selective_scan(512, n, 512, 16), is_loop=True
    ),
    Benchmark(
        "gated delta rule",
        gated_delta_rule.reference,
        lambda n: f.for_gated_delta_rule(512, 2 * n, 64, 64),
        is_loop=True,
    ),
]
