"""Schedules for GPUs.

A kernel's axes are rewritten in terms of digits: the number of the work-group, those of the work-item, and the
positions among the values that one work-item holds in registers. Whatever is left is a serial loop.
"""
