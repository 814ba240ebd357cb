"""Which names and attribute chains a function's code reads."""

import dis
import types
from dataclasses import dataclass
from functools import lru_cache


@dataclass(frozen=True)
class Chain:
    """`root.a.b`, where the root is a "global", a "local" (a parameter or closure cell) or a "module" import."""

    scope: str
    root: str
    attributes: tuple[str, ...]


@dataclass(frozen=True)
class Reads:
    chains: tuple[Chain, ...]
    attributes: frozenset[str]  # every attribute name, whatever it is looked up on


@lru_cache(maxsize=4096)
def reads_of(code: types.CodeType) -> Reads:
    """Nested functions, lambdas and comprehensions included."""
    chains: list[tuple[str, str, list[str]]] = []
    attributes = set()
    is_open = False
    for instruction in dis.get_instructions(code):
        name, argument = instruction.opname, instruction.argval
        if name in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"):
            attributes.add(argument)
            if is_open and name in ("LOAD_ATTR", "LOAD_METHOD"):
                chains[-1][2].append(argument)
                continue
        if name == "EXTENDED_ARG":
            continue
        is_open = True
        if name in ("LOAD_GLOBAL", "LOAD_NAME"):
            chains.append(("global", argument, []))
        elif "LOAD_FAST" in name or name == "LOAD_DEREF":  # some instructions load two at once
            chains += [("local", root, []) for root in (argument if isinstance(argument, tuple) else [argument])]
        else:
            is_open = False
            if name == "IMPORT_NAME":
                chains.append(("module", argument, []))
    nested = [reads_of(constant) for constant in code.co_consts if isinstance(constant, types.CodeType)]
    own = [Chain(scope, root, tuple(path)) for scope, root, path in chains]
    return Reads(
        tuple(dict.fromkeys([*own, *(chain for reads in nested for chain in reads.chains)])),
        frozenset(attributes).union(*(reads.attributes for reads in nested)),
    )
