"""Whether each `--NAME VALUE` suits the op's parameter of that name."""

import ast
import contextlib
import inspect
import linecache
import re
import traceback
from collections.abc import Mapping
from typing import Any

from opwright.cli.errors import UsageError, one_line
from opwright.errors import OpwrightError

Parameters = Mapping[str, inspect.Parameter]

_NUMBERS = {"int", "float", "Tensor"}  # a number is all that the command line can give in place of a tensor


def check_settings(settings: Mapping[str, Any], parameters: Parameters) -> None:
    """Refuses what the op might otherwise accept with another meaning: any text is true, and 0,1 is a tuple."""
    for name, value in settings.items():
        types = _type_names(parameters.get(name))
        if types == {"bool"} and not isinstance(value, int | float | None):
            raise UsageError(f"--{name} takes true or false, but got {value!r}.")
        # A default of 0 does not rule out a list of dimensions, and one of 1.0 does not rule out None.
        if types and types <= _NUMBERS and isinstance(value, str | tuple):
            raise _not_a_number(name, value)


def explain_failure(error: OpwrightError, settings: Mapping[str, Any], parameters: Parameters) -> OpwrightError:
    """The op's error, led by the setting that is its likely cause, if there is one."""
    operands = _failed_operands(error)
    for name, value in settings.items():
        types = _type_names(parameter := parameters.get(name))
        if isinstance(value, int | float) or (parameter and value is parameter.default):
            continue
        if name in operands:
            return UsageError(f"--{name} must be a number, because the op does arithmetic on it, but got {value!r}.")
        if types and types <= _NUMBERS:
            return UsageError(f"{_not_a_number(name, value)} With that, {one_line(error)}")
        if not types and isinstance(value, str):
            return OpwrightError(f"--{name} got the text {value!r}, but perhaps must be a number: {one_line(error)}")
    return error


def _failed_operands(error: BaseException) -> set[str]:
    """The variables that are operands of the arithmetic which raised, as `alpha` is of `alpha * x`."""
    while error.__context__:
        error = error.__context__
    names: set[str] = set()
    for frame in traceback.extract_tb(error.__traceback__):
        line = linecache.getline(frame.filename, frame.lineno or 0).encode()
        with contextlib.suppress(SyntaxError):  # as for a part of an expression that spans lines
            node = ast.parse(line[frame.colno : frame.end_colno], mode="eval").body
            if isinstance(node, ast.BinOp | ast.UnaryOp | ast.Compare):
                names |= {child.id for child in ast.iter_child_nodes(node) if isinstance(child, ast.Name)}
    return names


def _not_a_number(name: str, value: Any) -> UsageError:
    return UsageError(f"--{name} takes a number, but got {value!r}.")


def _type_names(parameter: inspect.Parameter | None) -> set[str]:
    """Those in the annotation, which may be unevaluated text, or else that of the default. None is left out."""
    if parameter is None or (parameter.annotation is parameter.empty and parameter.default is parameter.empty):
        return set()
    annotation = type(parameter.default) if parameter.annotation is parameter.empty else parameter.annotation
    text = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    return set(re.findall(r"\w+\b(?!\.)", text)) - {"None", "NoneType", "Optional", "Union"}
