"""Finding the op that the command line names, and fitting arguments to it."""

import importlib.machinery
import importlib.util
import inspect
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

import opwright
from opwright.cli.errors import UsageError, reported
from opwright.cli.settings import check_settings, explain_failure
from opwright.errors import OpwrightError
from opwright.ops.op import Op, op


@dataclass(frozen=True)
class NamedOp:
    name: str
    op: Op[..., Any]
    file: str | None  # the user's

    @contextmanager
    def reporting_errors(self, settings: Mapping[str, Any]) -> Iterator[None]:
        try:
            with reported(self.name, self.file):
                yield
        except UsageError:
            raise
        except OpwrightError as error:
            signature = self._signature()
            raise explain_failure(error, settings, signature.parameters if signature else {}) from None

    def _signature(self) -> inspect.Signature | None:
        try:
            return inspect.signature(self.op.reference)
        except ValueError:  # a builtin such as torch.relu
            return None

    def arguments(
        self, tensors: Sequence[torch.Tensor], settings: Mapping[str, Any], advice: str
    ) -> tuple[list[Any], dict[str, Any]]:
        """The tensors fill, in order, the parameters that `settings` does not name."""
        if (signature := self._signature()) is None:
            return list(tensors), dict(settings)
        parameters = signature.parameters
        check_settings(settings, parameters)
        args, kwargs, waiting = [], dict(settings), list(tensors)
        for name, parameter in parameters.items():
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
    if text.endswith(".py") and not Path(file).is_file():  # its colon may be a drive's
        raise UsageError(f"say which op of the file, as in {text}:name.")
    if not colon:
        library = _ops_of(opwright)
        if text not in library:
            raise UsageError(f"the library has no op {text!r}. Use file.py:name, or one of {', '.join(library)}.")
        return NamedOp(text, library[text], None)
    module = _imported(path := _existing(file))
    found = getattr(module, name, None)
    if found is None:
        own = ", ".join(_ops_of(module))
        raise UsageError(f"{file} defines no {name!r}." + (f" Its ops are {own}." if own else ""))
    if not callable(found) or isinstance(found, type):
        raise UsageError(f"{text} is not an op or a function, but of type {type(found).__name__}.")
    return NamedOp(name, op(found), str(path))


def _ops_of(module: ModuleType) -> dict[str, Op[..., Any]]:
    return {name: value for name, value in sorted(vars(module).items()) if isinstance(value, Op)}


def _existing(file: str) -> Path:
    try:
        path = Path(os.path.expanduser(file)).absolute()  # which, as a shell does, leaves an unknown ~user as it is
        if path.is_file():
            return path
    except OSError as error:
        raise UsageError(f"cannot read {file}: {error.strerror}.") from None
    raise UsageError(f"{path} is a folder, not a file." if path.is_dir() else f"there is no file {path}.")


def _imported(path: Path) -> ModuleType:
    """As a script would, the file sees its neighbours. Its name is our own, so that it hides no other module."""
    loader = importlib.machinery.SourceFileLoader("_opwright_user_file", str(path))
    spec = importlib.util.spec_from_file_location(loader.name, path, loader=loader)
    assert spec is not None
    module = sys.modules[loader.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))
    with reported(str(path), str(path)):
        loader.exec_module(module)
    return module
