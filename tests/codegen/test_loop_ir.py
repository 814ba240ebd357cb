"""Lowering, and the loop IR's printer and verifier."""

from dataclasses import replace

import pytest
import torch
from small_programs import AVX2, small

import opwright as ow
from opwright.codegen.c.kernel import emit_c
from opwright.codegen.loop_ir import nodes as ir
from opwright.codegen.loop_ir.builder import Builder, literal
from opwright.codegen.loop_ir.printer import format_function
from opwright.codegen.loop_ir.verifier import verify_function
from opwright.codegen.lowering.loops import lower
from opwright.ir.dtypes import FLOAT32, INT64
from opwright.ir.index import ONE
from opwright.ir.primitives import add, fma, sqrt
from opwright.schedule.pipeline import schedule_kernel
from opwright.schedule.record import Schedule
from opwright.target import ANY_OPENCL_GPU


def lowered(body, *args, target=AVX2, is_serial=False):
    case = small(body, *args, target=target)
    kernel = case.kernels()[0]
    kernel, schedule = (kernel, Schedule.serial(kernel)) if is_serial else schedule_kernel(kernel, case.context())
    return lower(kernel, schedule, target)


def operations(block, depth=0):
    for operation in block:
        yield operation, depth
        if isinstance(operation, ir.For | ir.If):
            yield from operations(operation.body, depth + 1)


def depths_of(primitive, function):
    return [depth for operation, depth in operations(function.body) if getattr(operation, "primitive", 0) is primitive]


def test_a_serial_sum_is_one_loop_over_an_accumulator():
    assert format_function(lowered(torch.sum, (50,), is_serial=True)).splitlines() == [
        "tasks begin to end, of 1:",
        "  r0: int64 = argument n0_0",
        "  local0 = 0.0",
        "  for r1 in range(0, r0, 1):",
        "    r2: float32 = buffer0[r1]",
        "    r3: float32 = local0",
        "    r4: float32 = add(r3, r2)",
        "    local0 = r4",
        "  r5: float32 = local0",
        "  buffer1[0] = r5",
    ]


def test_a_value_is_computed_in_the_outermost_loop_that_can():
    assert depths_of(sqrt, lowered(lambda x, y: x * y.sqrt(), (30, 40), (30, 1), is_serial=True)) == [1]


def test_a_vector_loop_masks_only_its_tail():
    writes = [op for op, _ in operations(lowered(torch.neg, (5000,)).body) if isinstance(op, ir.MemoryWrite)]
    assert [(write.value.lanes, write.address.mask is None) for write in writes] == [(8, True)] * 4 + [(8, False)]


def test_a_multiply_is_fused_only_into_a_sum():
    assert depths_of(fma, lowered(lambda x, y: (x * y).sum(), (50,), (50,), is_serial=True)) == [1]
    assert not depths_of(fma, lowered(lambda x, y: x * y + x, (50,), (50,), is_serial=True))


@pytest.mark.parametrize(("tensors", "in_buffer", "packed"), [(5, False, 0), (8, True, 0), (20, True, 7)])
def test_arguments_past_a_limit_go_in_buffers(tensors, in_buffer, packed):
    target = replace(ANY_OPENCL_GPU, argument_bytes=128)
    kernel = emit_c(lowered(lambda *xs: sum(xs), *[(64,)] * tensors, target=target), target)
    parameters = kernel.text.partition(f"void {kernel.name}(")[2].partition(")")[0].split(",")
    assert (kernel.has_numbers_in_buffer, len(kernel.packed)) == (in_buffer, packed) and len(parameters) <= 16


def escaped_from_a_loop(build):
    with build.loop(literal(0), literal(4), literal(1)) as (inner, counter):
        inside = inner.compute(add, counter, 1)
    build.compute(add, inside, 1)


@pytest.mark.parametrize(
    ("write", "breach"),
    [
        (escaped_from_a_loop, "out of its scope"),
        (lambda build: build.compute(add, literal(1), literal(1.0, FLOAT32)), "mixes the types"),
        (lambda build: build.shuffle([literal(1, lanes=2)], [2]), "lane that is not there"),
        (lambda build: build.store(ir.Address(ir.Memory(FLOAT32), literal(0)), literal(1)), "another type"),
        (lambda build: build.assign(build.variable(literal(1)), literal(1.0, FLOAT32)), "changes its type"),
    ],
)
def test_the_verifier_names_a_breach(write, breach):
    function = ir.Function(*(ir.Register(INT64) for _ in range(3)), ONE)
    write(Builder(function, function.body))
    with pytest.raises(ow.OpwrightError, match=breach):
        verify_function(function)
