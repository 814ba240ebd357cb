"""The size buckets that the planner and the scheduler share. Crossing one may compile another kernel."""

TINY = 4  # an inner extent up to this is unrolled away
PARALLEL_WORK = 1 << 15  # elements, below which a kernel is not worth sharing between threads
SUM_BLOCK = 128  # terms that one accumulator may add before the sum is taken in two levels
SHARED_TILE_SUM_BLOCK = 1024  # the same in a work-group's tile, whose registers are scarce
SPLIT_ROWS = 64  # of a split reduction down columns, which are added one after another in memory
REUSE = 8  # a reduction that reads each operand this many times over is tiled
COSTLY = 12  # operations that outweigh a store and a load
LONGEST_KERNEL = 800  # operations
TASKS_PER_CORE = 4
RESIDENT_ITEMS = 2048  # that a GPU's compute unit runs at once
TILE_SIDE = 16  # rows of a register of AMX's, and words in each
CACHE_LINE = 64  # bytes
