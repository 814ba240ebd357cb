"""The grammar of the command line."""

import argparse
import ast
import contextlib
import itertools
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from opwright.backends.verdicts import release
from opwright.cli import bench, cache, devices, explain, run, tune
from opwright.cli.errors import UsageError
from opwright.cli.selftest import session
from opwright.cli.tensors import THOUSANDS, parse_dtype, parse_shape

_OP_HELP = (
    "OP is a library op, such as leaky_relu, or file.py:name. "
    "--NAME VALUE sets any other argument of the op, as in --alpha 0.1."
)
_OWN_OPTIONS = ("-h", "--help", "-V", "--version")
# As in -alpha, alpha=, or the dash that a word processor makes of two hyphens.
_MISSPELT_OPTION = re.compile(
    r"[-\N{EN DASH}\N{EM DASH}]+(?!(?i:inf|infinity|nan),?$)([a-zA-Z][a-zA-Z_][\w-]*|[a-zA-Z])(?:=.*)?|(\w+)=[^:]*"
)
_WORDS = {"true": True, "false": False, "none": None}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `{self.prog} --help`.")


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """Besides the declared options, the result has `command`, and `op`, `numbers` and `settings` if it takes an op.

    argparse sees none of the last three: it cannot know an op's arguments, and takes -1e3 and -inf for options.
    """
    if argv and argv[0].startswith("-") and argv[0] not in _OWN_OPTIONS:
        raise UsageError(f"a command comes first, and then its options, but got {argv[0]!r}. See `opwright --help`.")
    options, rest = _parser().parse_known_args(argv)
    for token, following in itertools.pairwise(argv):  # or argparse would close the gap, and the next word be its value
        if token in rest and re.fullmatch(r"--[^=]+", token) and re.match(r"--.", following):
            raise _without_value(token)
    words, options.settings = _words_and_settings(rest)
    if options.command in (devices.command, cache.command, session.command):
        extra = rest
    elif not words:
        raise UsageError(f"name an op. {_OP_HELP}")
    else:
        options.op, *extra = words
    if options.command is run.command:
        options.numbers = [_number(word) for word in extra]
    elif extra:
        hint = " Give each tensor a --shape of its own, as in --shape 64,128." if "shape" in options else ""
        raise UsageError(f"unexpected argument {extra[0]!r}.{hint}")
    return options


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="opwright", description="Run, inspect and time fused PyTorch operators.", allow_abbrev=False)
    parser.add_argument("-V", "--version", action="version", version=f"opwright {release()}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)

    def add(name: str, command: Callable[[argparse.Namespace], str], usage: str = "") -> argparse.ArgumentParser:
        own = commands.add_parser(name, help=command.__doc__, description=command.__doc__, allow_abbrev=False)
        own.set_defaults(command=command)
        if usage:
            own.usage, own.epilog = f"%(prog)s {usage} [--NAME VALUE ...] [options]", _OP_HELP
            own.add_argument("--device", type=devices.parse_device, default="cpu", help="where to run (default: cpu)")
            own.add_argument("--dtype", type=parse_dtype, default="float32", help="of the tensors (default: float32)")
        return own

    add("run", run.command, "OP NUMBER [NUMBER ...]")
    add("devices", devices.command)
    add("cache", cache.command).add_argument("action", nargs="?", choices=("show", "clear"), default="show")
    explaining = add("explain", explain.command, "OP --shape SHAPE [--shape SHAPE ...]")
    timing = add("bench", bench.command, "OP --shape SHAPE [--shape SHAPE ...]")
    tuning = add("tune", tune.command, "OP --shape SHAPE [--shape SHAPE ...]")
    for own in explaining, timing, tuning:
        own.add_argument(
            "--shape",
            type=parse_shape,
            action="append",
            default=[],
            help="one for each tensor, in order: 64,128 or 64x128; () for a scalar; 64:int64 for a dtype of its own",
        )
    explaining.add_argument(
        "--source", choices=("cpu", "asm", "opencl", "cuda"), help="print the generated code instead; cpu is LLVM IR"
    )
    tuning.add_argument("--seconds", type=_count, default=60, help="the time budget (default: 60)")
    timing.add_argument("--compile", action="store_true", help="time torch.compile too; it needs a C++ compiler")
    timing.add_argument("--rounds", type=_count, default=15, help="turns that each contender takes (default: 15)")
    testing = add("selftest", session.command)
    testing.add_argument("--device", type=devices.device_name, default="cpu", help="what to test (default: cpu)")
    testing.add_argument("--bench", action="store_true", help="also time some ops beside eager and torch.compile")
    testing.add_argument("--only", metavar="TEXT", help="run the cases with this in their names, and keep no verdict")
    testing.add_argument("--report", type=Path, metavar="FILE", help="where to write the report")
    testing.add_argument(
        "--timeout", type=_count, default=120, metavar="SECONDS", help="after which a case has hung (default: 120)"
    )
    return parser


def _words_and_settings(tokens: Sequence[str]) -> tuple[list[str], dict[str, Any]]:
    words, settings, remaining = [], {}, (token for token in tokens if token != "--")
    for token in remaining:
        if token.startswith("--"):
            name, equals, attached = token[2:].partition("=")
            text = attached if equals else next(remaining, None)
            if text is None or text.startswith("--"):
                raise _without_value(f"--{name}")
            if THOUSANDS.search(text):
                raise UsageError(f"--{name} {text} is ambiguous: a comma separates values, not thousands.")
            settings[name.replace("-", "_")] = _value(text)
        elif misspelt := _MISSPELT_OPTION.fullmatch(token):
            raise UsageError(
                f"unexpected argument {token!r}. An option is written --{misspelt[1] or misspelt[2]} VALUE."
            )
        else:
            words.append(token)
    return words, settings


def _without_value(option: str) -> UsageError:
    return UsageError(f"{option} is not an option of this command. If it is the op's, give it a value.")


def _value(text: str) -> Any:
    """A Python literal, or inf or nan, or else the text itself."""
    for read in ast.literal_eval, float:
        with contextlib.suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return read(text.replace("\N{MINUS SIGN}", "-"))
    return _WORDS.get(text.lower(), text)


def _number(text: str) -> int | float:
    """A comma may follow, and the minus may be typographic, as in a list that was pasted."""
    plain = text.removesuffix(",").replace("\N{MINUS SIGN}", "-")
    with contextlib.suppress(ValueError):
        return int(plain) or float(plain)  # -0 keeps its sign
    try:
        return float(plain)
    except ValueError:
        raise UsageError(f"{text!r} is not a number. Separate numbers with spaces, as in 0.3 -2.7 1e-3.") from None


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)
