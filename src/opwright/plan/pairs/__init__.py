"""Pairwise formulas, such as attention, a block of pairs at a time, without the blocks that a mask removes."""
