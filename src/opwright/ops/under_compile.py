"""An op inside `torch.compile`. Dynamo itself imports this module, and traces `call_in_graph`.

Dynamo sees the op as one opaque call, which AOTAutograd then traces down to `opwright::run`. It also sees every read
of the state that the body depends on, so it makes the tensors inputs of its graph and sees the changes that the graph
itself makes. The op's own check of the state is one of the frame's guards.
"""

import itertools
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from opwright.ops import eager
from opwright.ops.caller import Caller
from opwright.ops.calls.arguments import Arguments
from opwright.ops.calls.autograd import apply
from opwright.ops.calls.complex_tensors import through_real_views
from opwright.ops.calls.instance import Instance
from opwright.ops.calls.traces import ResolvedCall
from opwright.ops.calls.updates import updater
from opwright.ops.tensor_kinds import NoBackEnd
from opwright.torch_internals import as_constant, from_constant, guard_compiled_frame, hide_from_dynamo
from opwright.trace.state import MISSING, Read, ReadKind, State
from opwright.trace.trees import FLOAT, TENSOR, rebuild, unflatten


class _Site:
    """One call of an op in a graph."""

    def __init__(self, caller: Caller, layout: Any, statics: Sequence[Any]) -> None:
        self.caller = weakref.ref(caller)
        self.layout = layout
        self.statics = statics
        self.result: Any = None
        placeholders = iter(lambda: _PLACEHOLDER, None)
        args, kwargs = _joined(layout, placeholders, iter(lambda: 0.0, None), iter(statics))
        self.snapshot = caller.traces.snapshot(Arguments.of(caller.body, args, kwargs).structure)[0]
        self.is_probed = False
        self.is_reusable = True
        self.absent: list[tuple[int, str]] = []


class _Reads:
    """What a body reads. Dynamo starts again to specialise a float, and must then find it under the same name."""

    def __init__(self, state: State) -> None:
        self.state = state  # its id is in the name
        slots = {id(read.value): slot for slot, read in enumerate(state.tensor_reads)}
        tensors = set(state.tensor_reads)
        self.reads = [
            (read.kind.name, read.owner, slots.get(id(read.owner)), read.key, read in tensors, read.value)
            for read in state.reads
            if read in tensors or (_is_compared(read) and id(read.owner) not in slots)
        ]


class _Sites:
    """A graph can hold only a name for a site or its reads, which stay here for as long as the op lives.

    An object, not a list, because Dynamo would keep the first contents that it saw of a list.
    """


_REPLAYED = (ReadKind.ATTRIBUTE, ReadKind.ITEM, ReadKind.ENTRY, ReadKind.LENGTH)
_SITES = _Sites()
_NUMBERS = itertools.count()
_PLACEHOLDER = torch.empty(0)


def call_in_graph(op: Any, caller: Caller, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if _runs_eagerly():
        return caller.body.function(*args, **kwargs)
    tensors: list[torch.Tensor] = []
    floats: list[float] = []
    statics: list[Any] = []
    layout = _split((args, kwargs), tensors, floats, statics)
    name = _new_site(
        layout,
        *[
            as_constant(value)
            for value in (caller, caller.body.backward, guard_scalar(caller.kernels.changes), *statics)
        ],
    )
    _probe(name, tensors, floats)
    reads, absent = _guard_state(name)
    site = getattr(_SITES, name)
    if reads is None or any(hasattr(tensors[slot], attribute) for slot, attribute in absent):
        return _outside_graph(op, caller, args, kwargs)
    captured: list[Any] = []
    for kind, owner, slot, key, is_tensor, before in getattr(_SITES, reads).reads:
        value = _read(kind, owner if slot is None else captured[slot], key)
        if is_tensor:
            captured.append(value)
        # The comparison is what makes Dynamo guard the value. It fails if the graph itself has changed the state.
        elif value != before and before == before:
            return _outside_graph(op, caller, args, kwargs)
    outputs = _run(name, tensors, floats, captured)
    return _joined(site.result[0], iter(outputs), iter(()), iter(site.result[1]))


@torch.compiler.disable(reason="this op reads a NumPy array, or Python state that the compiled code itself changes")
def _outside_graph(op: Any, caller: Caller, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return caller.call(op, args, kwargs)


def _is_compared(read: Read) -> bool:
    """Whether Dynamo can repeat the read, and so see a change that the graph makes before it calls the op."""
    if read.kind not in _REPLAYED or isinstance(read.owner, types.MappingProxyType | torch.autocast):
        return False
    return read.value is None or type(read.value) in (bool, int, float, str, torch.dtype)


def _read(kind: str, owner: Any, key: Any) -> Any:
    if kind == "ATTRIBUTE":
        return getattr(owner, key, MISSING)
    if kind == "LENGTH":
        return len(owner)
    return owner.get(key) if kind == "ENTRY" else owner[key]


def _split(tree: Any, tensors: list[Any], floats: list[Any] | None, statics: list[Any]) -> Any:
    """Unlike `flatten`, this lists the other values apart from the layout, since Dynamo guards only what is passed."""
    if isinstance(tree, torch.Tensor):
        tensors.append(tree)
        return TENSOR
    if isinstance(tree, float) and floats is not None:
        floats.append(tree)
        return FLOAT
    if type(tree) is dict:
        return "dict", tuple(tree), tuple([_split(item, tensors, floats, statics) for item in tree.values()])
    if isinstance(tree, tuple | list):
        statics.append(type(tree))
        return "sequence", (), tuple([_split(item, tensors, floats, statics) for item in tree])
    statics.append(guard_scalar(tree) if type(tree) is int else tree)
    return "static"


def _joined(layout: Any, tensors: Any, floats: Any, statics: Any) -> Any:
    if isinstance(layout, str):
        return next(tensors if layout == TENSOR else floats if layout == FLOAT else statics)
    kind = dict if layout[0] == "dict" else next(statics)
    items = [_joined(item, tensors, floats, statics) for item in layout[2]]
    return dict(zip(layout[1], items, strict=True)) if kind is dict else rebuild(kind, items)


@torch.compiler.assume_constant_result
def _runs_eagerly() -> bool:
    return eager.is_requested()


@torch.compiler.assume_constant_result
def _new_site(layout: Any, *constants: Any) -> str:
    caller, _, _, *statics = map(from_constant, constants)  # what the op has registered is passed only to be guarded
    name = f"site{next(_NUMBERS)}"
    setattr(_SITES, name, _Site(caller, layout, statics))
    _drop_with(caller, name)
    return name


def _drop_with(caller: Caller, name: str) -> None:
    """No graph can run the op once it has died, since each is guarded by its identity."""
    weakref.finalize(caller, vars(_SITES).pop, name, None).atexit = False


@torch.compiler.allow_in_graph
def _probe(name: str, tensors: list[Any], floats: list[Any]) -> None:
    """Trace the body, since only that shows all the state that it reads."""
    site = getattr(_SITES, name)
    if site.is_probed:
        return
    site.is_probed = True
    args, kwargs = _joined(site.layout, iter(tensors), iter(floats), iter(site.statics))
    for _ in range(2):  # a body that fills a cache settles down after one run
        try:
            call = site.caller().resolve(args, kwargs)
        except (NoBackEnd, RuntimeError):  # `_run` decides, on the tensors that the graph really has
            return
        site.snapshot, site.is_reusable = call.snapshot, call.is_reusable
        site.absent = [(slot, attribute) for slot, attribute in call.trace.absent if slot < len(tensors)]
        if call.is_reusable:
            return


@torch.compiler.assume_constant_result
def _guard_state(name: str) -> tuple[str | None, tuple[tuple[int, str], ...]]:
    """The name of the site's reads, or None if it must run outside the graph, and what its arguments must lack."""
    site = getattr(_SITES, name)
    state = site.snapshot.state
    if not site.is_reusable or any(read.kind in (ReadKind.ARRAY, ReadKind.BUFFER) for read in state.reads):
        return None, ()
    guard_compiled_frame(lambda: state.current() is not None, f"the state that the op {site.caller().name} reads")
    reads = f"state{id(state)}"
    if not hasattr(_SITES, reads):
        setattr(_SITES, reads, _Reads(state))
        _drop_with(site.caller(), reads)
    return reads, tuple(site.absent)


@torch.compiler.allow_in_graph
def _run(name: str, tensors: list[Any], floats: list[Any], captured: list[Any]) -> list[Any]:
    site = getattr(_SITES, name)
    args, kwargs = _joined(site.layout, iter(tensors), iter(floats), iter(site.statics))
    caller = site.caller()
    try:
        call = caller.traces.resolve(Arguments.of(caller.body, args, kwargs), (site.snapshot, captured))
        outputs = _apply(call, caller.hand_written(call))
        result = unflatten(call.trace.result, iter(outputs), iter(()))
    except NoBackEnd as reason:
        result = caller.without_back_end(str(reason), args, kwargs)
    results: list[torch.Tensor] = []
    statics: list[Any] = []
    layout = _split(result, results, None, statics)
    if site.result is None:
        site.result = layout, statics
    return results


def _apply(call: ResolvedCall, hand_written: Any) -> Sequence[torch.Tensor]:
    inputs = call.seeded_inputs()
    if hand_written:
        return hand_written(tuple(map(float, call.floats)), *inputs)
    if call.trace.float_guards or not any(isinstance(number, torch.SymFloat) for number in call.floats):
        return _applied(call, lambda instance: instance, tuple(map(float, call.floats)), inputs)
    # PyTorch keeps a float symbolic only where it is an operand of tensor arithmetic.
    numbers = [torch.ones((), dtype=torch.float64, device=call.settings.device) * number for number in call.floats]
    return _applied(call, lambda instance: instance.with_floats_as_inputs(len(numbers)), (), inputs + numbers)


def _applied(
    call: ResolvedCall, adapted: Callable[[Instance], Instance], floats: Sequence[float], inputs: list[torch.Tensor]
) -> Sequence[torch.Tensor]:
    def run(floats: Sequence[float], *tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        if call.trace.updates:
            return updater(call.trace.updates, call.instance, tensors, adapted)(floats, *tensors)
        return apply(adapted(call.instance), floats, tensors)

    return (run if call.trace.forms is None else through_real_views(run, call.trace.forms))(floats, *inputs)


# After a graph break these run as plain Python, and Dynamo must not go on to compile the compiler.
hide_from_dynamo(_probe.__code__)
hide_from_dynamo(_run.__code__)
