"""Finding the user's line, for warnings."""

import inspect
import os
import traceback

import torch

_INTERNAL = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep)


def users_level() -> int:
    """The caller's `stacklevel` for the innermost frame outside PyTorch and Opwright."""
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_stack(inspect.currentframe())]
    return next((level for level, file in enumerate(files) if not file.startswith(_INTERNAL)), 1)
