"""The decisions of a strategy that a measurement may overrule. Every option gives a correct kernel."""

from collections.abc import Callable, Sequence

# From a decision's name, its default and its options to the one to take.
Choose = Callable[[str, int, Sequence[int]], int]
