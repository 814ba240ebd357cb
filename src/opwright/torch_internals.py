"""Every private PyTorch name that the compiler uses, so that a new release can break only this file."""

import ctypes
import enum
import operator
import sys
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache, partial, reduce
from pathlib import Path
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NoReturn

import torch

from opwright import host
from opwright.errors import OpwrightError

NAMES = {
    "empty_strided": "_C._dynamo.guards._empty_strided_cpu",
    "tensor_guards": "_C._dynamo.guards.TensorGuards",
    "allow_amx": "cpu._init_amx",
    "wrapper_subclass": "Tensor._make_wrapper_subclass",
    "function_base": "_C._FunctionBase",
    "function_mode_enabled": "_C._is_torch_function_mode_enabled",
    "dispatch_modes": "_C._len_torch_dispatch_stack",
    "keeps_graph": "_C._autograd._get_current_graph_task_keep_graph",
    "transforms_active": "_C._are_functorch_transforms_active",
    "is_transformed": "_C._functorch.is_functorch_wrapped_tensor",
    "unwrap": "_C._functorch.get_unwrapped",
    "increment_versions": "_C._increment_version",
    "view_origin": "_C._autograd._get_creation_meta",
    "unwrap_if_dead": "_C._functorch.unwrap_if_dead",
    "is_legacy_batched": "_C._functorch.is_legacy_batchedtensor",
    "enter_legacy_vmap": "_C._vmapmode_increment_nesting",
    "leave_legacy_vmap": "_C._vmapmode_decrement_nesting",
    "add_batch_dim": "_add_batch_dim",
    "remove_batch_dim": "_remove_batch_dim",
    "is_functional": "_is_functional_tensor",
    "forward_grad_enabled": "_C._is_fwd_grad_enabled",
    "set_forward_grad": "autograd.forward_ad._set_fwd_grad_enabled",
    "forward_grad_switch": "_C._set_fwd_grad_enabled",
    "storage_users": "_C._storage_Use_Count",
    "storage_handle": "UntypedStorage._cdata",
    "set_frame_strategy": "_C._dynamo.eval_frame.set_code_exec_strategy",
    "frame_strategy": "_C._dynamo.eval_frame._FrameExecStrategy",
    "skip_frame": "_C._dynamo.eval_frame._FrameAction.SKIP",
    "dual_level": "autograd.forward_ad._current_level",
    "is_zero_tensor": "Tensor._is_zerotensor",
    "without_dispatch_modes": "utils._python_dispatch._disable_current_modes",
    "without_functions": "_C.DisableTorchFunction",
    "without_subclass_functions": "_C.DisableTorchFunctionSubclass",
    "function_modes": "_C._len_torch_function_stack",
    "pop_function_mode": "_C._pop_torch_function_stack",
    "push_function_mode": "_C._push_on_torch_function_stack",
    "enable_functions": "_C._EnableTorchFunction",
    "without_transforms": "_C._DisableFuncTorch",
    "force_dispatch_keys": "_C._ForceDispatchKeyGuard",
    "included_keys": "_C._dispatch_tls_local_include_set",
    "excluded_keys": "_C._dispatch_tls_local_exclude_set",
    "function_mode_at": "_C._get_function_stack_at",
    "dispatch_mode_at": "_C._get_dispatch_stack_at",
    "pre_dispatch_modes": "_ops._len_torch_dispatch_stack_pre_dispatch",
    "pop_dispatch_mode": "utils._python_dispatch._pop_mode",
    "push_dispatch_mode": "utils._python_dispatch._push_mode",
    "inference_mode": "_C._InferenceMode",
    "swap_tensors": "_C._swap_tensor_impl",
}

# Only a CUDA build has these. Each comes with a public function that does the same more slowly.
CUDA_NAMES: dict[str, tuple[str, Any]] = {
    "device": ("_C._cuda_getDevice", torch.cuda.current_device),
    "stream": ("_C._cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream),
    "empty_strided": (
        "_C._dynamo.guards._empty_strided_cuda",
        lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cuda"),
    ),
}

# Stand-ins for the names that only save time. No call is warm without the guards, and no memory is idle uncounted.
_SLOWER: dict[str, Any] = {
    "empty_strided": lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cpu"),
    "tensor_guards": lambda *tensors, **sizes: SimpleNamespace(check=lambda *given: False),
    "allow_amx": lambda: False,
    "storage_users": lambda handle: sys.maxsize,
}
_TAKES_OBJECTS = bool(torch.__version__ >= "2.13")
_CONSTANTS = (
    *(int, float, str, bytes, range, slice, type, enum.Enum, torch.dtype, torch.device, torch.memory_format),
    *(FunctionType, BuiltinFunctionType, MethodType, ModuleType, partial),
)
_TRANSFORM_KEYS = (torch.DispatchKey.FuncTorchDynamicLayerFrontMode, torch.DispatchKey.FuncTorchDynamicLayerBackMode)
_OVERRIDE_TESTS = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")

# What calling a module reads of it, and of every module.
MODULE_TABLES = frozenset(
    "_parameters _buffers _modules _forward_hooks _forward_pre_hooks _backward_hooks _backward_pre_hooks".split()
)
MODULE_CALL: Any = getattr(torch.nn.Module, "_call_impl", torch.nn.Module.__call__)
GLOBAL_MODULE_HOOKS = [
    vars(torch.nn.modules.module).get(f"_global_{name}_hooks")
    for name in ("forward", "forward_pre", "backward", "backward_pre")
]


@cache
def has_private(key: str) -> bool:
    try:
        reduce(getattr, NAMES[key].split("."), torch)
    except AttributeError:
        return False
    return True


@cache
def for_cuda(key: str) -> Any:
    path, slower = CUDA_NAMES[key]
    try:
        return reduce(getattr, path.split("."), torch)
    except AttributeError:
        return slower


@cache
def private(key: str) -> Any:
    """A missing name raises when it is called, and not before, so that only the feature which needs it fails."""
    if has_private(key):
        return reduce(getattr, NAMES[key].split("."), torch)
    if key in _SLOWER:
        warnings.warn(f"{_lacks(key)}, so ops are slower. Use a release that Opwright supports.", stacklevel=2)
        return _SLOWER[key]

    def missing(*args: Any, **kwargs: Any) -> NoReturn:
        raise OpwrightError(f"{_lacks(key)}, which this call needs. Use a release that Opwright supports.")

    return missing


def _lacks(key: str) -> str:
    return f"PyTorch {torch.__version__} has no torch.{NAMES[key]}"


class ThreadModes:
    """This thread's modes, autocast and autograd switches as they are now.

    `restore` brings them back however much of `set_aside`, or of any context manager since, has run.
    """

    def __init__(self, device_type: str = "cpu") -> None:
        self._functions = [private("function_mode_at")(n) for n in range(private("function_modes")())]
        self._dispatches = [private("dispatch_mode_at")(n) for n in range(private("dispatch_modes")())]
        self._gradients = torch.is_grad_enabled(), private("forward_grad_enabled")()
        kinds = filter(torch.amp.is_autocast_available, {"cpu", "cuda", device_type})
        self._autocast = {kind: (torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in kinds}
        self._caches_casts = torch.is_autocast_cache_enabled()
        self._nesting = _autocast_nesting()
        self._guards: list[Any] = []
        self._without_dispatches = _without_dispatch_modes()

    def set_aside(self) -> None:
        """Leave no mode or transform at work, and turn gradients on."""
        _set_function_modes([])
        if self._dispatches or private("pre_dispatch_modes")():
            next(self._without_dispatches)
        guards: list[list[Any]] = [["without_transforms"], ["enable_functions"], ["inference_mode", False]]
        if private("transforms_active")():  # which `Function.apply` asks, and "without_transforms" does not change
            included = reduce(torch.DispatchKeySet.remove, _TRANSFORM_KEYS, private("included_keys")())
            guards.insert(0, ["force_dispatch_keys", included, private("excluded_keys")()])
        for key, *arguments in guards:
            self._guards.append(private(key)(*arguments))  # these are written in C++, and may be left twice
            self._guards[-1].__enter__()
        torch.set_grad_enabled(True)
        private("forward_grad_switch")(True)

    def restore(self) -> None:
        _set_function_modes([])  # so that none sees what follows
        for guard in reversed(self._guards):
            guard.__exit__(None, None, None)
        self._without_dispatches.close()
        if private("dispatch_modes")() != len(self._dispatches):
            for _ in range(private("dispatch_modes")()):
                private("pop_dispatch_mode")()
            for mode in self._dispatches:
                private("push_dispatch_mode")(mode)
        torch.set_grad_enabled(self._gradients[0])
        private("forward_grad_switch")(self._gradients[1])
        for kind, (is_on, dtype) in self._autocast.items():
            torch.set_autocast_enabled(kind, is_on)
            torch.set_autocast_dtype(kind, dtype)
        torch.set_autocast_cache_enabled(self._caches_casts)
        for _ in range(_autocast_nesting() - self._nesting):
            torch.autocast_decrement_nesting()
        _set_function_modes(self._functions)


def _autocast_nesting() -> int:
    return (torch.autocast_increment_nesting(), torch.autocast_decrement_nesting())[1]


def _set_function_modes(modes: Sequence[Any]) -> None:
    for _ in range(private("function_modes")()):
        private("pop_function_mode")()
    for mode in modes:
        private("push_function_mode")(mode)


def _without_dispatch_modes() -> Generator[None, None, None]:
    with private("without_dispatch_modes")():
        yield


@contextmanager
def plain_pytorch() -> Iterator[None]:
    """Set aside the caller's modes and transforms, with gradients on."""
    modes = ThreadModes()
    try:
        modes.set_aside()
        yield
    finally:
        modes.restore()


@contextmanager
def hiding_idle_assignments() -> Iterator[None]:
    """`self.count += 1` gives a module the buffer that it has, and the hook of `torch.export` fails in a trace."""
    hooks = vars(torch.nn.modules.module).get("_global_buffer_registration_hooks", {})
    own = dict(hooks) if torch.compiler.is_exporting() else {}

    def if_new(hook: Callable[..., Any], module: torch.nn.Module, name: str, buffer: Any) -> Any:
        return None if module._buffers.get(name) is buffer else hook(module, name, buffer)

    try:
        hooks.update((key, partial(if_new, hook)) for key, hook in own.items())
        yield
    finally:
        hooks.update(own)


def module_table_with(owner: Any, name: str) -> str | None:
    """The attribute in which a module would find `name`, if it is a parameter, a buffer or a child."""
    kind = type(owner)
    if getattr(kind, "__getattr__", None) is not torch.nn.Module.__getattr__ or hasattr(kind, name):
        return None
    tables = [table for table in ("_parameters", "_buffers", "_modules") if name in vars(owner).get(table, ())]
    return tables[0] if tables and name not in vars(owner) else None


def in_dual_level() -> bool:
    try:
        return torch.autograd.forward_ad._current_level >= 0
    except AttributeError:
        return private("dual_level")()


def is_transforming() -> bool:
    """Whether a `torch.func` transform or forward-mode autograd is at work."""
    return private("transforms_active")() or in_dual_level()


def redispatch(function: FunctionType, kinds: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run the body of a function that PyTorch writes in Python, past its own test for `__torch_function__`."""
    if hasattr(torch.overrides, "redispatch_function"):
        return torch.overrides.redispatch_function(function, kinds, args, kwargs)
    return _without_override_tests(function)(*args, **kwargs)


def _without_override_tests(function: FunctionType, depth: int = 2) -> FunctionType:
    """A copy that finds no override, for older releases. Wrappers such as `max_pool2d` test in their cells."""
    tests = dict.fromkeys(_OVERRIDE_TESTS, lambda *args: False)
    names = function.__globals__ | tests | {"_infer_size": torch.broadcast_shapes}  # the first takes only plain ints
    if depth and isinstance(helper := names.get(f"_{function.__name__}"), FunctionType):  # as `_meshgrid`
        names[helper.__name__] = _without_override_tests(helper, depth - 1)
    if "overrides" in function.__code__.co_names:  # as `torch.overrides.has_torch_function(...)`
        names["overrides"] = SimpleNamespace(**vars(torch.overrides) | tests)
        names["torch"] = SimpleNamespace(**vars(torch) | {"overrides": names["overrides"]})
    cells = [
        CellType(_without_override_tests(cell.cell_contents, depth - 1))
        if depth and isinstance(cell.cell_contents, FunctionType)
        else cell
        for cell in function.__closure__ or ()
    ]
    copy = FunctionType(function.__code__, names, function.__name__, function.__defaults__, tuple(cells))
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def exact_check(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """A fast test that tensors match these in class, dtype, device, shape, strides and `requires_grad`.

    It covers the dispatch keys too, so it fails under a transform, a dispatch mode or a change of autocast.
    """
    if len(set(map(id, tensors))) < len(tensors):  # PyTorch's check refuses a tensor that is given twice
        checks = [exact_check([tensor]) for tensor in tensors]
        return lambda *given: all(map(operator.call, checks, given))
    sizes, strides = [list(t.shape) for t in tensors], [list(t.stride()) for t in tensors]
    return private("tensor_guards")(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python preamble, which only `torch.func` transforms need."""
    if not has_private("function_base"):
        return function.apply
    return private("function_base").__dict__["apply"].__get__(None, function)


def starts_dynamo(value: Any) -> bool:
    """Whether it is a function that `torch.compile` has wrapped, or a module that has been compiled in place."""
    if isinstance(value, FunctionType):
        return "_torchdynamo_orig_callable" in vars(value)
    return isinstance(value, torch.nn.Module) and vars(value).get("_compiled_call_impl") is not None


def without_compiling() -> Any:
    """A context in which what `torch.compile` has wrapped runs as it is. It does not import Dynamo."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


def hide_from_dynamo(code: CodeType) -> None:
    """After a graph break, `torch.compile` would otherwise try to compile this code and all that it calls."""
    if all(map(has_private, ("set_frame_strategy", "frame_strategy", "skip_frame"))):
        private("set_frame_strategy")(code, private("frame_strategy")(private("skip_frame"), private("skip_frame")))


def as_constant(value: Any) -> Any:
    """Wraps an argument of an `assume_constant_result` function. Older releases take no object, but do guard its id."""
    if _TAKES_OBJECTS or value is None or isinstance(value, _CONSTANTS):
        return value
    return "id", id(value)


def from_constant(constant: Any) -> Any:
    """Dynamo keeps the object alive while it traces."""
    is_id = not _TAKES_OBJECTS and type(constant) is tuple
    return ctypes.cast(constant[1], ctypes.py_object).value if is_id else constant


def guard_compiled_frame(holds: Callable[[], bool], description: str) -> None:
    """While Dynamo is tracing: have it compile the frame again when `holds` turns false."""
    from torch._dynamo.guards import install_guard
    from torch._dynamo.source import GlobalStateSource
    from torch._guards import CompileContext, TracingContext

    if TracingContext.try_get() is None:  # Dynamo has given up on the frame
        return
    compiling = CompileContext.try_get()

    def check(frame_locals: Any) -> bool:
        # Dynamo marks the tensors and modules that it meets, and then insists that a new guard holds.
        return holds() or CompileContext.try_get() is compiling

    def add(builder: Any, guard: Any) -> None:
        arguments = check, [description]
        try:
            builder.guard_manager.root.add_lambda_guard(*arguments, None)
        except TypeError:  # older releases take no stack
            builder.guard_manager.root.add_lambda_guard(*arguments)

    install_guard(GlobalStateSource().make_guard(add))


def storage_users(storage: torch.UntypedStorage) -> int:
    """The tensors on a storage, plus one for its Python object."""
    return private("storage_users")(storage._cdata) if has_private("storage_handle") else sys.maxsize


def storage_key(tensor: torch.Tensor) -> int:
    """The same for the views of one tensor, even where they have no memory."""
    return tensor.untyped_storage()._cdata


def view_base(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def size_hint(size: Any) -> Any:
    """The value of a size or a float in the example that PyTorch is tracing, without specialising on it."""
    if not isinstance(size, torch.SymInt | torch.SymFloat):
        return size
    if size.node.hint is None:
        raise OpwrightError(
            "an op was given a tensor whose shape depends on data. Call it outside the compiled region."
        )
    return size.node.hint


@cache
def c_function_address(name: str) -> int:
    return host.address_in(Path(torch.__file__).with_name("lib") / host.library_file("torch_cpu"), name)
