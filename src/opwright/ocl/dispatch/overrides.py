"""`register`: a user's functions in place of one of PyTorch's operators.

The forward always goes at the device's key, since `inference_mode` skips autograd's. Autograd's key is taken too if
there is a backward, or if the operator is composite: PyTorch then has no derivative for it, but only for its parts.
"""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from opwright.errors import OpwrightError
from opwright.ocl.arguments.schemas import decomposition_of, is_composite
from opwright.ocl.dispatch.registry import AUTOGRAD_KEY, DEVICE_KEY
from opwright.ocl.dispatch.signatures import Contract, operator_named, python_signature
from opwright.ocl.torch_internals import entry_point, forget_dispatch, private
from opwright.ops.calls.autograd import Gradients
from opwright.ops.calls.instance import Flags, Tensors
from opwright.ops.custom.autograd import invoke
from opwright.ops.custom.invocation import Invocation, Layouts
from opwright.ops.kernel_pair import REPLACED, KernelPair
from opwright.torch_internals import is_transforming
from opwright.trace.trees import Structure, flatten, tensors_of, tree_map, unflatten

_REGISTERED: dict[Any, "Registration"] = {}


def register(name: Any, forward: Callable[..., Any], backward: Callable[..., Any] | None = None) -> "Registration":
    """Run PyTorch's operator `name`, such as `"aten::relu"`, with these functions on `ocl` tensors.

    `forward` takes every argument of the schema. `backward(*output_grads, *args, **kwargs)` returns one gradient, or
    None, for each tensor argument. Without it, PyTorch's own derivative is used.
    """
    operator = operator_named(name)
    contract = Contract(operator)
    pair = KernelPair(operator.name(), python_signature(contract.schema), forward, backward)
    problem = pair.misfit(contract.outputs)
    if not (contract.is_functional and contract.returns_tensors):
        if is_composite(operator):
            problem = "it is made of other operators, and does not just return new tensors. Register those operators"
        elif backward is not None:
            problem = "only an operator that just returns new tensors can be given a backward. Leave it out"
    if problem:
        raise TypeError(f"cannot register {operator.name()}: {problem}. The schema is\n  {contract.schema}")
    if operator in _REGISTERED:
        _REGISTERED[operator].remove()
    return Registration(operator, contract, pair)


class Registration:
    """It lasts until `remove()`, the end of a `with` block, or the next registration of the same operator."""

    def __init__(self, operator: Any, contract: Contract, pair: KernelPair) -> None:
        self._operator = operator
        self._contract = contract
        self._pair = pair
        self._library = torch.library.Library(operator.namespace, "IMPL")
        kernels = {DEVICE_KEY: self._below_autograd}
        if is_composite(operator) or pair.backward is not None:
            kernels[AUTOGRAD_KEY] = self._with_autograd
        decomposed = decomposition_of(operator)
        self._before: dict[str, Callable[..., Any]] = {
            key: (lambda keys, *args, **kwargs: decomposed(*args, **kwargs))
            if is_composite(operator)
            else torch.library.get_kernel(operator, key).call_boxed
            for key in kernels
        }
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for key, kernel in kernels.items():
                self._library.impl(operator, entry_point(kernel), key, with_keyset=True, allow_override=True)
        forget_dispatch(operator)
        _REGISTERED[operator] = self
        REPLACED.add((operator, "ocl"))

    def remove(self) -> None:
        """Give the operator back to the device."""
        if _REGISTERED.get(self._operator) is self:
            del _REGISTERED[self._operator]
            REPLACED.remove((self._operator, "ocl"))
            private("destroy_library")(self._library)
            forget_dispatch(self._operator)

    def __enter__(self) -> "Registration":
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()

    def _below_autograd(self, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._pair.is_running:
            return self._before[DEVICE_KEY](keys, *args, **kwargs)
        args, kwargs = self._contract.arguments(args, kwargs)
        with torch.no_grad():
            result = self._pair.run_forward(args, kwargs)[0]
        self._contract.check(result, tensors_of((args, kwargs)))
        return result

    def _with_autograd(self, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._pair.is_running or is_transforming():
            return self._before[AUTOGRAD_KEY](keys, *args, **kwargs)
        tensors: list[torch.Tensor] = []
        numbers: list[float] = []
        structure = flatten(self._contract.arguments(args, kwargs), tensors, numbers)
        floats = tuple(map(float, numbers))
        device = next(tensor.device for tensor in tensors if not tensor.is_cpu)
        layouts, derive = partial(self._layouts, structure, floats), partial(self._derived, keys, structure, floats)
        invocation = Invocation(self._pair, structure, floats, device, layouts, self._accepted, derive)
        return self._contract.result(invoke(invocation, tensors))

    def _accepted(self, result: Any, tensors: Tensors) -> Tensors:
        self._contract.check(result, tensors)
        outputs = [result] if isinstance(result, torch.Tensor) else list(result)
        if any(output is None for output in outputs):
            raise RuntimeError(f"the forward registered for {self._pair.name} must return tensors, and not None.")
        return outputs

    def _layouts(self, structure: Structure, floats: Sequence[float], tensors: Tensors) -> Layouts:
        """PyTorch's own rules give them. The tensors here hold no data, so nothing is computed."""

        def on_cpu(item: Any) -> Any:
            if isinstance(item, torch.Tensor):
                return torch.empty_like(item, device="cpu")
            return torch.device("cpu") if isinstance(item, torch.device) else item

        args, kwargs = tree_map(on_cpu, unflatten(structure, iter(tensors), iter(floats)))
        return [(output.shape, output.dtype) for output in tensors_of(self._operator(*args, **kwargs))]

    def _derived(
        self, keys: Any, structure: Structure, floats: Sequence[float], tensors: Tensors, wanted: Flags, given: Tensors
    ) -> Gradients:
        """Runs the operator again as PyTorch would, and differentiates that."""
        is_recorded, state = torch.is_grad_enabled(), torch.get_device_module("ocl").get_rng_state
        is_random = torch.Tag.nondeterministic_seeded in self._operator.tags
        before = state() if is_random else None
        with torch.enable_grad():
            # Each place gets a tensor of its own. The copies keep running statistics from being updated twice.
            inputs = [t.view_as(t) if t.requires_grad else t.clone() for t in tensors]
            args, kwargs = unflatten(structure, iter(inputs), iter(floats))
            outputs = tensors_of(self._before[AUTOGRAD_KEY](keys, *args, **kwargs))
        if before is not None and not torch.equal(before, state()):
            raise OpwrightError(
                f"PyTorch's gradient of {self._pair.name} needs random numbers that the registered forward drew. "
                "Register a backward, and pass them to it with Saved."
            )
        live = [(output, g) for output, g in zip(outputs, given, strict=True) if output.requires_grad]
        if not live:
            return [None] * len(tensors)
        chosen = [tensor for tensor, flag in zip(inputs, wanted, strict=True) if flag]
        results, cotangents = zip(*live, strict=True)
        found = iter(torch.autograd.grad(results, chosen, cotangents, create_graph=is_recorded, allow_unused=True))
        return [next(found) if flag else None for flag in wanted]
