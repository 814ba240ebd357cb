"""The cases that prove a device. Their sizes leave remainders of vectors, tiles, blocks and chunks.

A case's name is stored in verdicts, where `backends.verdicts.proven` can ask for it.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import bfloat16, float16, float32, float64, randint, randn

from opwright.backends.selection import back_end_for
from opwright.cli.selftest import formulas as f
from opwright.cli.selftest.jobs import Job, Outcome, Status
from opwright.cli.tensors import dtype_name
from opwright.errors import CheckError
from opwright.library.recurrences import gated_delta_rule, selective_scan
from opwright.matrix_instructions import MMA_TF32, ON_CPUS, ON_CUDA, MatrixInstruction
from opwright.ops.check import compare
from opwright.ops.op import Op
from opwright.runtime.counters import COUNTERS
from opwright.target import Target


@dataclass(frozen=True, kw_only=True)
class Case(Job):
    """Forward and backward, against the body in float64 on the CPU."""

    memory_limit: int | None = None
    also_strided: bool = False
    # It proves something that the device works without. It runs first, and if it fails the others do without that.
    is_optional: bool = False

    def op(self) -> Op[..., object]:
        return Op(self.body, self.memory_limit)

    def run(self, device: torch.device) -> Outcome:
        tensors = [self.moved(tensor, device) for tensor in self.arguments()]
        before = COUNTERS.launches
        compare(self.op(), tensors, {}, self.also_strided)
        if COUNTERS.launches == before:
            raise CheckError("no kernel was launched, so nothing was proved.")
        return Outcome(Status.PASSED)


@dataclass(frozen=True, kw_only=True)
class _MatrixCase(Case):
    """It is named for its instruction, which is launched only once it has passed. No faster one may stand in for it."""

    instruction: MatrixInstruction

    def suits(self, target: Target) -> bool:
        return self.instruction in target.matrix_instructions

    def run(self, device: torch.device) -> Outcome:
        back_end, own = back_end_for(device), frozenset([self.instruction])
        before = back_end.target
        back_end.target = replace(back_end.target, matrix_instructions=own, allows_tf32=self.instruction is MMA_TF32)
        try:
            report = self.op().explain(*(self.moved(tensor, device) for tensor in self.arguments()))
            if self.instruction.name not in report:
                raise CheckError("no kernel has the instruction, so nothing was proved.")
            return super().run(device)
        finally:
            back_end.target = before


def _small_integers() -> f.Tensors:
    """Their products are exact in every instruction. None of these is large enough for a BLAS."""
    shapes = (2, 131, 83), (2, 83, 77), (2, 77, 45), (72, 1096), (56, 1096)
    return tuple(randint(-3, 4, shape).float() for shape in shapes)


def _of_instruction(instruction: MatrixInstruction) -> Case:
    left, right = (getattr(torch, kind) for kind in (instruction.left, instruction.right))
    case = partial(_MatrixCase, instruction.name, instruction=instruction, is_optional=True)
    if left is bfloat16:  # it alone takes both of attention's products
        return case(f.products_and_attention, lambda: _small_integers() + f.normal(*[(2, 267, 32)] * 3), left)
    if left.is_floating_point:  # TF32 would round a cotangent
        return case(f.products_without_gradients if left is float32 else f.clipped_products, _small_integers, left)
    shapes = [(131, 83), (70, 2120), (260, 45)], [(83, 77), (37, 2120), (260, 50)]
    return case(f.integer_products, lambda: _integers(left, *shapes[0]) + _integers(right, *shapes[1]))


def _normal(*shapes: tuple[int, ...]) -> Callable[[], f.Tensors]:
    return partial(f.normal, *shapes)


def _integers(dtype: torch.dtype, *shapes: tuple[int, ...]) -> f.Tensors:
    limits = torch.iinfo(dtype)
    return tuple(randint(limits.min + 1, limits.max, shape, dtype=dtype) for shape in shapes)


def _stored(dtype: torch.dtype) -> f.Tensors:
    return (randn(37, 131).abs() * 20).to(dtype), randn(37, 131) * 20


def _of_each_strategy(dtype: torch.dtype) -> list[Case]:
    return [
        Case(f"map: {dtype_name(dtype)}", f.snake, partial(f.for_snake, 257, 1032), dtype),
        Case(f"row: {dtype_name(dtype)}", f.layer_norm, _normal((301, 776), (776,), (776,)), dtype),
        Case(f"tile: {dtype_name(dtype)}", f.l1_distances, _normal((131, 41), (211, 41)), dtype),
        Case(f"product: {dtype_name(dtype)}", f.product, _normal((301, 263), (263, 259)), dtype),
        Case(f"scatter: {dtype_name(dtype)}", f.look_up, lambda: (randn(53, 24), randint(53, (601,))), dtype),
    ]


CASES = [
    *map(_of_instruction, (*ON_CUDA, *ON_CPUS)),
    *(case for dtype in (float32, float64, float16, bfloat16) for case in _of_each_strategy(dtype)),
    Case("map: elementary functions", f.elementary, _normal((10_007,))),
    Case("map: transposed", f.transposed_gate, _normal((301, 257), (257, 301))),
    Case("map: joined, and strided", f.joined, _normal((65, 23), (65, 41)), also_strided=True),
    Case("map: unaligned", f.swiglu, lambda: (randn(4097)[1:], randn(4099)[3:]), float16),
    Case("row: short", f.softmax, _normal((1009, 7))),
    Case("row: long", f.rms_norm, _normal((9, 20_011), (20_011,))),
    Case("row: down columns", f.down_columns, _normal((3001, 52))),
    Case("row: split", f.over_everything, _normal((200_003,), (200_003,))),
    Case("row: top-k", f.top_five, _normal((19, 1031))),
    Case("tile: batched, with an epilogue", f.gated_product, _normal((3, 41, 19), (3, 19, 50))),
    Case("tile: split", f.gated_product, _normal((21, 5003), (5003, 33))),
    Case("tile: nearest points", f.nearest, _normal((1009, 3), (701, 3))),
    Case("tile: convolution", f.convolution, _normal((3, 9, 14, 15), (20, 9, 3, 3))),
    Case("scatter: collisions", f.add_rows, lambda: (randn(11, 5), randint(11, (2003,)), randn(2003, 5))),
    Case("scatter: sorted", f.add_rows, lambda: (randn(701, 3), randint(701, (60_001,)), randn(60_001, 3))),
    Case("scatter: running sums", f.running_sums, _normal((3, 701, 47))),
    *(
        Case(f"dtype: {dtype_name(dtype)}", f.integer_arithmetic, partial(_integers, dtype, (37, 131), (37, 131)))
        for dtype in (torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64)
    ),
    *(
        Case(f"dtype: {dtype_name(dtype)}", f.conversions, partial(_stored, dtype))
        for dtype in (torch.uint16, torch.uint32, torch.uint64, torch.float8_e4m3fn, torch.float8_e5m2)
    ),
    Case("dtype: bool", f.logic, lambda: tuple(randn(2, 37, 131) > 0.5)),
    Case("dtype: complex64", f.rotations, lambda: tuple(randn(2, 37, 131, dtype=torch.complex64) / 2)),
    Case("loop: selective scan", selective_scan.reference, partial(f.for_selective_scan, 131, 2, 67, 16)),
    Case("loop: gated delta rule", gated_delta_rule.reference, partial(f.for_gated_delta_rule, 67, 6, 16, 24)),
    Case("loop: recurrent layer", f.recurrent_layer, _normal((37, 5, 43), (43, 43), (5, 43))),
    Case(
        "loop: chunks of a loss",
        f.linear_loss,
        lambda: (randn(1009, 24), randn(521, 24), randint(521, (1009,))),
        memory_limit=800_000,
    ),
    Case("loop: chunks of pairs", f.kernel_product, _normal((1009, 72), (521, 72)), memory_limit=800_000),
    Case("attention: no mask", f.attention, _normal((3, 301, 32), (3, 523, 32), (3, 523, 32))),
    Case("attention: causal", f.causal_attention, _normal(*[(3, 331, 32)] * 3)),
    Case("attention: causal, bfloat16", f.causal_attention, _normal(*[(3, 331, 64)] * 3), bfloat16),
    Case("attention: causal, float16", f.causal_attention, _normal(*[(3, 331, 40)] * 3), float16),
    Case(
        "attention: window and documents",
        f.windowed_attention,
        lambda: (*f.normal(*[(2, 523, 24)] * 3), torch.arange(523) // 200),
    ),
]
