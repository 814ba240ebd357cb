"""Which names and attribute chains a function's code reads."""

import dis
import enum
import re
import types
from dataclasses import dataclass
from functools import lru_cache

_FORMAT_FIELD = re.compile(r"\{\w*((?:\.\w+|\[\w+\])+)")  # as in "{0.layer.scale}"
_FILLERS = ("EXTENDED_ARG", "PRECALL", "PUSH_NULL")
_LOADS_CELL = ("LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF")
_LOADS_GLOBAL = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")


class Namespace(enum.Enum):
    GLOBAL = enum.auto()
    LOCAL = enum.auto()  # a parameter or a closure cell


@dataclass(frozen=True)
class Chain:
    """`root.a.b`"""

    scope: Namespace
    root: str
    attributes: tuple[str, ...]
    is_called: bool  # at once, and with no arguments


@dataclass(frozen=True)
class Import:
    module: str  # with its leading dots
    names: tuple[str, ...]


@dataclass(frozen=True)
class Reads:
    chains: tuple[Chain, ...]
    imports: tuple[Import, ...]
    attributes: frozenset[str]  # every attribute name, whatever it is looked up on
    words: frozenset[str]  # the strings that could be an attribute's name
    codes: frozenset[types.CodeType]  # of the nested functions


def names_in_template(text: str) -> list[str]:
    """The attributes that `text.format` would read."""
    return [name for field in _FORMAT_FIELD.findall(text) for name in re.findall(r"\.(\w+)", field)]


@lru_cache(maxsize=4096)
def reads_of(code: types.CodeType) -> Reads:
    """Nested functions, lambdas and comprehensions included."""
    chains: list[tuple[Namespace, str, list[str]]] = []
    imports, attributes, called, is_open = [], set(), set(), False
    instructions = [each for each in dis.get_instructions(code) if each.opname not in _FILLERS]
    for position, instruction in enumerate(instructions):
        name, argument = instruction.opname, instruction.argval
        if name in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"):
            attributes.add(argument)
            if is_open and name in ("LOAD_ATTR", "LOAD_METHOD"):
                chains[-1][2].append(argument)
                continue
        if is_open and name == "CALL" and argument == 0:
            called.add(len(chains) - 1)
        is_open = True
        if name in _LOADS_GLOBAL:
            chains.append((Namespace.GLOBAL, argument, []))
        elif "LOAD_FAST" in name or name in _LOADS_CELL:  # some instructions load two at once
            chains += [
                (Namespace.LOCAL, root, []) for root in (argument if isinstance(argument, tuple) else [argument])
            ]
        else:
            is_open = False
            if name == "IMPORT_NAME":
                level, names = (each.argval for each in instructions[position - 2 : position])
                imports.append(Import("." * level + argument, names or ()))
            elif name == "MATCH_CLASS":  # `case Config(scale=s)`, or by position
                attributes.update(instructions[position - 1].argval, ["__match_args__"] if argument else [])
    constants = [item for each in code.co_consts for item in (each if isinstance(each, tuple) else [each])]
    texts = [constant for constant in constants if isinstance(constant, str)]
    attributes.update(*map(names_in_template, texts))
    codes = [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    nested = list(map(reads_of, codes))
    own = [Chain(scope, root, tuple(path), n in called) for n, (scope, root, path) in enumerate(chains)]
    return Reads(
        tuple(dict.fromkeys([*own, *(chain for reads in nested for chain in reads.chains)])),
        tuple(dict.fromkeys([*imports, *(each for reads in nested for each in reads.imports)])),
        frozenset(attributes).union(*(reads.attributes for reads in nested)),
        frozenset(filter(str.isidentifier, texts)).union(*(reads.words for reads in nested)),
        frozenset(codes).union(*(reads.codes for reads in nested)),
    )
