"""Finding the op that the command line names, and fitting arguments to it."""

import importlib.machinery
import importlib.util
import inspect
import sys
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

import opwright
from opwright.cli.errors import UsageError, reported
from opwright.ops.op import Op, op


@dataclass(frozen=True)
class NamedOp:
    name: str
    op: Op[..., Any]
    file: str | None  # the user's

    def reporting_errors(self) -> AbstractContextManager[None]:
        return reported(self.name, self.file)

    def arguments(
        self, tensors: Sequence[torch.Tensor], settings: Mapping[str, Any], advice: str
    ) -> tuple[list[Any], dict[str, Any]]:
        """The tensors fill, in order, the parameters that `settings` does not name."""
        try:
            signature = inspect.signature(self.op.reference)
        except ValueError:  # a builtin such as torch.relu
            return list(tensors), dict(settings)
        parameters = signature.parameters
        args, kwargs, waiting = [], dict(settings), list(tensors)
        for name, parameter in parameters.items():
            if isinstance(settings.get(name), str | tuple) and _takes_number(parameter):
                raise UsageError(f"--{name} takes a number, but got {settings[name]!r}.")
            if waiting and parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
                args.append(kwargs.pop(name) if name in kwargs else waiting.pop(0))
        args += waiting
        try:
            signature.bind_partial(*args, **kwargs)  # a misspelt name is the mistake, not the one that is then missing
            signature.bind(*args, **kwargs)
        except TypeError as error:
            raise UsageError(
                f"{self.name}({', '.join(parameters)}): {error}. {advice}, and --NAME VALUE sets any other argument."
            ) from None
        return args, kwargs


def load(text: str) -> NamedOp:
    """`text` is the name of a library op, or `file.py:name`, where a plain function will do too."""
    file, colon, name = text.rpartition(":")
    if not colon:
        if text.endswith(".py"):
            raise UsageError(f"say which op of the file, as in {text}:name.")
        library = _ops_of(opwright)
        if text not in library:
            raise UsageError(f"the library has no op {text!r}. Use file.py:name, or one of {', '.join(library)}.")
        return NamedOp(text, library[text], None)
    path = Path(file).expanduser().absolute()
    module = _imported(path)
    found = getattr(module, name, None)
    if found is None:
        own = ", ".join(_ops_of(module))
        raise UsageError(f"{file} defines no {name!r}." + (f" Its ops are {own}." if own else ""))
    if not callable(found) or isinstance(found, type):
        raise UsageError(f"{text} is not an op or a function, but of type {type(found).__name__}.")
    return NamedOp(name, op(found), str(path))


def _takes_number(parameter: inspect.Parameter) -> bool:
    return type(parameter.default) in (int, float) or parameter.annotation in (int, float, "int", "float")


def _ops_of(module: ModuleType) -> dict[str, Op[..., Any]]:
    return {name: value for name, value in sorted(vars(module).items()) if isinstance(value, Op)}


def _imported(path: Path) -> ModuleType:
    """As a script would, the file sees its neighbours. Its name is our own, so that it hides no other module."""
    if not path.is_file():
        raise UsageError(f"there is no file {path}.")
    loader = importlib.machinery.SourceFileLoader("_opwright_user_file", str(path))
    spec = importlib.util.spec_from_file_location(loader.name, path, loader=loader)
    assert spec is not None
    module = sys.modules[loader.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))
    with reported(str(path), str(path)):
        loader.exec_module(module)
    return module
