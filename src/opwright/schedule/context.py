"""What every scheduling pass is given beside its kernel and its schedule."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from opwright.ir.index import Index
from opwright.ir.kernel.nodes import Kernel
from opwright.ir.loops import Counter
from opwright.ir.sizes import Sizes
from opwright.schedule.record import Schedule
from opwright.target import Target

# From a decision's name, its default and its options to the one to take. Every option gives a correct kernel, so a
# measurement may overrule the default.
Choose = Callable[[str, int, Sequence[int]], int]


@dataclass(frozen=True)
class ScheduleContext:
    sizes: Sizes
    target: Target
    scratch_elements: Index  # the most that one stage may hold
    choose: Choose = lambda name, default, options: default
    trips: Mapping[Counter, set[Index]] = field(default_factory=dict)  # of the loops of a nest that the kernel is in


Scheduled = tuple[Kernel, Schedule]
Pass = Callable[[Kernel, Schedule, ScheduleContext], Scheduled]  # it returns what it does not apply to unchanged
