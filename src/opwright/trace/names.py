"""What the user calls each tensor of a body. A trace notes where each was made, and `explain` reads names from that."""

import dis
import linecache
import os
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile
from types import CodeType, FrameType
from typing import NamedTuple

import torch

_TORCH = os.path.dirname(torch.__file__) + os.sep
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LIBRARY = os.path.join(_OURS, "library") + os.sep  # its bodies are named as a user's are
_RELAYS = (os.path.join(_TORCH, "overrides.py"), _OURS)  # they pass a result on unchanged
_PASSED_OVER = frozenset(("CALL", "COPY", "EXTENDED_ARG", "NOP"))  # Python 3.11 may stop before CALL, at PRECALL
_LONGEST_EXPRESSION = 48

Stack = tuple[tuple[CodeType, int], ...]  # each frame's code and instruction, innermost first


class Origin(NamedTuple):
    """The call that made a tensor."""

    operator: str
    position: int | None  # among the call's results, if it has several
    stack: Stack


@dataclass(frozen=True)
class Name:
    text: str
    is_variable: bool = False
    is_inside: bool = False  # the tensor is one that PyTorch makes on the way to what `text` says


def stack_from(frame: FrameType | None, outermost: CodeType) -> Stack:
    stack = []
    while frame is not None and frame.f_code is not outermost:
        stack.append((frame.f_code, frame.f_lasti))
        frame = frame.f_back
    return tuple(stack)


def place_of(stack: Stack) -> str:
    """The user's innermost line, as a message begins with it."""
    for code, offset in stack:
        if not code.co_filename.startswith((_TORCH, _OURS)):
            line = next(line for start, stop, line in code.co_lines() if start <= offset < stop)
            return place(code, line or code.co_firstlineno)
    return ""


def place(code: CodeType, line: int) -> str:
    source = linecache.getline(code.co_filename, line).strip()
    return f"{code.co_filename}:{line}, in {code.co_name}: " + (f"`{source}`: " if source else "")


def name_of(origin: Origin) -> Name | None:
    """The variable that the result is assigned to, or else its expression."""
    expression, is_inside = None, False
    for code, offset in origin.stack:
        path = code.co_filename
        if path.startswith(_RELAYS) and not path.startswith(_LIBRARY):
            continue
        call, after = _instructions_from(code, offset)
        is_returned = bool(after) and after[0].opname == "RETURN_VALUE"
        if path.startswith(_TORCH):
            is_inside |= not is_returned
            continue
        if not is_inside and (variable := _variable(after, origin.position)):
            return Name(variable, is_variable=True)
        expression = expression or Name(_expression(code, call, origin), is_inside=is_inside)
        if is_inside or not is_returned:
            break
    return expression


def _instructions_from(code: CodeType, offset: int) -> tuple[dis.Instruction, list[dis.Instruction]]:
    instructions = _instructions(code)
    place = sum(instruction.offset <= offset for instruction in instructions)
    call, after = instructions[place - 1], instructions[place:]
    skipped = _PASSED_OVER if call.opname == "PRECALL" else _PASSED_OVER - {"CALL"}
    return call, after[len(list(takewhile(lambda instruction: instruction.opname in skipped, after))) :]


@lru_cache(maxsize=64)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


def _variable(after: list[dis.Instruction], position: int | None) -> str | None:
    is_unpacked = bool(after) and after[0].opname == "UNPACK_SEQUENCE"
    stored: list[str] = []
    for instruction in after[is_unpacked:]:
        if not instruction.opname.startswith(("STORE_FAST", "STORE_DEREF")):
            break
        names = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
        stored += names[: instruction.opname.count("STORE")]  # Python 3.13 joins two instructions in one
    if position is None:
        return stored[0] if stored and not is_unpacked else None
    if not is_unpacked:
        return f"{stored[0]}[{position}]" if stored else None
    return stored[position] if position < len(stored) and stored[position] != "_" else None


def _expression(code: CodeType, call: dis.Instruction, origin: Origin) -> str:
    first, last, start, end = call.positions or (None,) * 4
    which = "" if origin.position is None else f"[{origin.position}]"
    if first and first == last and start is not None:
        text = linecache.getline(code.co_filename, first).encode()[start:end].decode(errors="replace")
        if 0 < len(text) <= _LONGEST_EXPRESSION:
            return f"`{text}`{which}"
    return f"{origin.operator.strip('_')}{which} at line {first or code.co_firstlineno}"
