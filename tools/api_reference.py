"""Print docs/api.md from the public names, their signatures and the first paragraphs of their docstrings."""

import inspect
from enum import Enum

import opwright as ow
import opwright.ocl
from opwright import graph
from opwright.ops.op import Op

HEAD = """\
# API reference

Each public name, with its signature. `help()` gives the rest of its docstring. Names that are not here or on another
page of the manual are private. `make api` writes this page from the code.
"""
# Each module, and where the manual describes it.
MODULES = {
    ow: "See [the tutorial](tutorial.md), [the library](library.md) and [hand-written kernels](kernels.md).",
    opwright.ocl: "See [registering operators](registering.md). [The device](device.md#torchocl) lists `torch.ocl`.",
    ow.sparse: "See [block-sparse matrices](sparse.md).",
    ow.collectives: "See [collectives and sharding](distributed.md).",
    ow.sharded: "See [collectives and sharding](distributed.md).",
    graph: "See [graphs](graph.md) and [large models](graph-large-models.md).",
    graph.ops: "[Graphs](graph.md) has these by kind. Those with no description are PopXL's, under the same names.",
    graph.ops.collectives: "See [graphs](graph.md).",
    graph.ops.var_updates: "See [graphs](graph.md).",
    graph.layers: "See [graphs](graph.md).",
    graph.transforms: "See [graphs](graph.md) and [large models](graph-large-models.md).",
    graph.rts: "See [large models](graph-large-models.md).",
    graph.array_munging: "See [large models](graph-large-models.md).",
}


class Shown(str):
    """A default value, as a signature shows it."""

    __repr__ = str.__str__


def shown(default):
    if default is ...:
        return Shown("...")
    return Shown(default.__name__) if inspect.isroutine(default) or inspect.isclass(default) else default


def signature(item):
    if not callable(item) or (inspect.isclass(item) and issubclass(item, Exception | Enum)):
        return ""
    plain = [
        p.replace(annotation=p.empty, default=p.default if p.default is p.empty else shown(p.default))
        for p in inspect.signature(item).parameters.values()
        if p.name != "self"
    ]
    return str(inspect.Signature(plain))


def summary(item):
    if isinstance(item, graph.dtype):
        return "A dtype."
    if inspect.isclass(item) and issubclass(item, Enum):
        return f"One of {', '.join(f'`{member.name}`' for member in item)}."
    return " ".join((item.__doc__ or "").strip().split("\n\n")[0].split())


def entry(name, item, others=()):
    text = summary(item) or (f"`{name[:-1]}`, in place." if name.endswith("_") and name[:-1] in others else "")
    return f"- `{name}{signature(item)}`" + (f": {text}" if text else "")


def sections():
    yield HEAD
    for module, pointer in MODULES.items():
        yield f"## {module.__name__}\n\n{pointer}\n"
        yield "".join(f"{entry(name, getattr(module, name), module.__all__)}\n" for name in module.__all__)
        if module is ow:
            yield f"### An op\n\n{summary(Op)}\n"
            yield "".join(f"{entry(name, item)}\n" for name, item in vars(Op).items() if not name.startswith("_"))


if __name__ == "__main__":
    print("\n".join(sections()), end="")
