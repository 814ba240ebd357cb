"""From a kernel to its schedule. `pipeline.py` lists the passes."""
