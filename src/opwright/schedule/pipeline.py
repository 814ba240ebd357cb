"""The passes that schedule a normalised kernel, in order."""

from opwright.ir.kernel.nodes import Kernel
from opwright.schedule.context import Pass, ScheduleContext, Scheduled
from opwright.schedule.cpu import blocking, split_reductions, staging, unrolling
from opwright.schedule.cpu import strategies as cpu_strategies
from opwright.schedule.cpu.dot_products import use_dot_products
from opwright.schedule.cpu.online_softmax import stage_rows
from opwright.schedule.cpu.scatter_strips import widen_strips
from opwright.schedule.cpu.tile_registers import block_for_tile_registers
from opwright.schedule.gpu import addressing, owners
from opwright.schedule.gpu import strategies as gpu_strategies
from opwright.schedule.passes.accumulation import block_sums, widen_positions
from opwright.schedule.passes.segments import end_loops_at_counts
from opwright.schedule.record import Schedule
from opwright.target import Target

SIMD_PASSES: tuple[Pass, ...] = (
    widen_positions,
    cpu_strategies.choose_strategy,
    unrolling.apply_choices,
    widen_strips,
    split_reductions.split_range,
    use_dot_products,
    block_for_tile_registers,
    blocking.block_for_caches,
    end_loops_at_counts,
    staging.pack_tables,
    stage_rows,
    staging.stage_across_loops,
    unrolling.tile_nested_reductions,
    unrolling.limit_code_size,
    unrolling.drop_idle_loops,
    block_sums,
)
WORK_GROUP_PASSES: tuple[Pass, ...] = (
    widen_positions,
    owners.add_owners,
    gpu_strategies.end_segments,
    gpu_strategies.choose_strategy,
    addressing.choose_addressing,
    block_sums,
)


def passes_for(target: Target) -> tuple[Pass, ...]:
    return WORK_GROUP_PASSES if target.work_groups else SIMD_PASSES


def schedule_kernel(kernel: Kernel, context: ScheduleContext) -> Scheduled:
    """The kernel is rewritten to have the loops and stages that its schedule speaks of."""
    schedule = Schedule.serial(kernel)
    for run_pass in passes_for(context.target):
        kernel, schedule = run_pass(kernel, schedule, context)
    return kernel, schedule
