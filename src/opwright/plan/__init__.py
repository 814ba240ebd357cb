"""From a program to kernels and the buffers between them. `planner.py` lists the passes."""
