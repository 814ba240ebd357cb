"""The private names of Dynamo's that looking into a function needs. Importing this imports Dynamo."""

from collections.abc import Callable
from typing import Any

from torch._dynamo import variables
from torch._dynamo.comptime import comptime

at_compile_time = comptime


def function_parts(context: Any, source: str, target: str, name_of: Callable[..., str | None]) -> None:
    """Set the local variable `target` to a name for the code of the function `source`, and its contents.

    Those are its variables and both kinds of defaults. They are None unless the traced code itself made the function,
    in which case Dynamo has no other way to read them. Without a name, `target` is left as it is.
    `name_of` takes the code, its globals, and for each of its variables the value if that is a module.
    """
    frame = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    function, constant = frame.symbolic_locals[source].realize(), variables.ConstantVariable.create
    contents: Any = constant(None)
    if type(function) is variables.NestedUserFunctionVariable:
        cells = getattr(function.closure, "items", ())
        defaults = [constant(None) if each is None else each for each in (function.defaults, function.kwdefaults)]
        values = [frame.output.side_effects.load_cell(cell).realize() for cell in cells]
        contents = variables.TupleVariable([variables.TupleVariable(values), *defaults])
        modules = [each.value if isinstance(each, variables.PythonModuleVariable) else None for each in values]
    elif type(function) is variables.UserFunctionVariable and not vars(function.fn):
        modules = [cell.cell_contents for cell in function.fn.__closure__ or ()]
    else:
        return
    if (name := name_of(function.get_code(), function.get_globals(), modules)) is not None:
        frame.symbolic_locals[target] = variables.TupleVariable([constant(name), contents])
