"""The error for a mistake in building or running a graph, located at the user's line."""

import inspect
import os

import torch

from opwright.errors import OpwrightError

_INTERNAL = (os.path.dirname(os.path.dirname(__file__)) + os.sep, os.path.dirname(torch.__file__) + os.sep, "<frozen")


class GraphError(OpwrightError, ValueError):
    """A graph was built, bound, fed or loaded wrongly. The message says where, and what to do."""


def mistake(message: str) -> GraphError:
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_filename.startswith(_INTERNAL):
        frame = frame.f_back
    return GraphError(f"{frame.f_code.co_filename}:{frame.f_lineno}: {message}" if frame else message)
