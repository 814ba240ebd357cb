"""From a program to scheduled kernels: the planner, the strategies and the targets."""
