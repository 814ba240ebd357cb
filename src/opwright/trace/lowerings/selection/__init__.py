"""Sorting, and picking elements by rank or by chance."""
