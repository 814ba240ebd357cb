"""From a scheduled kernel to the loop IR. `loops.py` is the way in."""
