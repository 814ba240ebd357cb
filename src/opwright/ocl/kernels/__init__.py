"""Operators that are written by hand, because one kernel from the compiler's table will not do."""
