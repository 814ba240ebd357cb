"""Operators that combine the elements along a dimension."""
