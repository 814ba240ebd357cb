"""The state that the planner's passes share."""

from dataclasses import dataclass, field
from functools import cached_property

from opwright.ir.definitions import Definition, Program
from opwright.ir.index import Index, Size
from opwright.ir.kernel.nodes import Kernel
from opwright.ir.kernel.steps import OpaqueStep
from opwright.ir.node import Node
from opwright.ir.sizes import Sizes
from opwright.plan.buffers import Buffers
from opwright.plan.fusion import FusionGroup
from opwright.plan.layout import CallLayout
from opwright.plan.statements import OpaqueStatement, Statement
from opwright.target import Target


@dataclass
class Draft:
    """The first passes rewrite the program. Each of the others fills in the next of the fields that have defaults."""

    program: Program
    layout: CallLayout
    sizes: Sizes
    target: Target
    postponed: frozenset[int]  # the outputs that cannot be written over their inputs while those are still read

    stored: list[Definition] = field(default_factory=list)
    never_read: set[Definition] = field(default_factory=set)  # their consumers compute them, stored or not
    statements: list[Statement | OpaqueStatement] = field(default_factory=list)
    results: list[Definition] = field(default_factory=list)  # what holds each output
    last_copies: list[Statement] = field(default_factory=list)  # of the postponed outputs
    fixed_sizes: dict[Node, Index] = field(default_factory=dict)  # those that unrolling has settled
    groups: list[FusionGroup] = field(default_factory=list)
    split_counts: dict[FusionGroup, Size] = field(default_factory=dict)
    steps: list[Kernel | OpaqueStep] = field(default_factory=list)

    @cached_property
    def buffers(self) -> Buffers:
        """First used once no pass will rewrite the program."""
        return Buffers(self.program, self.layout)

    def split_count(self, group: FusionGroup) -> Size:
        """It stands for the number of the group's splits, which its schedule decides."""
        return self.split_counts.setdefault(group, Size(f"parts{len(self.split_counts)}"))
