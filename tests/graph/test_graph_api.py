"""Users depend on the names and signatures in fixtures/public-api.txt. Add to them freely, and change none."""

import inspect
from pathlib import Path

from test_public_api import signature

import opwright.graph as popxl

FIXTURE = Path(__file__).parent / "fixtures" / "public-api.txt"
MODULES = popxl, popxl.layers, popxl.transforms, popxl.ops, popxl.ops.collectives, popxl.ops.var_updates
MODULES += popxl.remote, popxl.rts, popxl.array_munging
MADE_BY_THE_LIBRARY = popxl.Graph, popxl.Tensor, popxl.HostToDeviceStream, popxl.DeviceToHostStream


def described(name, value):
    return name + (signature(value) if inspect.isfunction(value) else "")


def surface():
    classes = set()
    for module in MODULES:
        for name in module.__all__:
            path, value = f"{module.__name__.removeprefix('opwright.')}.{name}", getattr(module, name)
            yield described(path, value)
            if inspect.isclass(value) and value not in classes and not issubclass(value, MADE_BY_THE_LIBRARY):
                classes.add(value)
                for key, member in inspect.getmembers(value, inspect.isfunction):
                    if (key == "__init__" or not key.startswith("_")) and member.__module__.startswith("opwright"):
                        yield described(f"{path}.{key}", member)


def test_the_public_names_and_signatures():
    assert list(surface()) == FIXTURE.read_text(encoding="utf-8").splitlines()
