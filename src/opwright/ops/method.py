"""An op that is a method, bound to its object."""

import functools
from collections.abc import Callable
from types import CodeType
from typing import Any

from opwright.trace.body import OWN_ATTRIBUTE


class _OwnOps(dict[Any, Any]):
    """An object's own caches for its methods. They refer to it, so they live in it, to die with it.

    A copy of the object starts with none.
    """

    def __init__(self, owner: int = 0) -> None:
        self.owner = owner

    def __reduce__(self) -> Any:
        return _OwnOps, ()


class BoundOp:
    __slots__ = ("__func__", "__self__")

    def __init__(self, method: Any, instance: Any) -> None:
        """`method` is the class's op, and `__func__` the copy of it that the object owns."""
        self.__self__, self.__func__ = instance, method
        attributes = getattr(instance, "__dict__", None)
        if isinstance(attributes, dict):
            own = attributes.get(OWN_ATTRIBUTE)
            if own is None or own.owner != id(instance):
                own = attributes[OWN_ATTRIBUTE] = _OwnOps(id(instance))
            key = method, method._body.backward, method._caller.kernels.changes
            self.__func__ = own.get(key) or own.setdefault(key, method._with_empty_caches())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__func__(self.__self__, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__func__, name)

    def __reduce__(self) -> Any:
        return getattr, (self.__self__, self.__func__.__name__)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.reference

    @property
    def __code__(self) -> CodeType:
        """`torch.export` asks a module's `forward` for it."""
        return self.__func__.reference.__code__

    @property
    def reference(self) -> Callable[..., Any]:
        return functools.partial(self.__func__.reference, self.__self__)

    def register_kernel(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("a method's kernel serves every object, and takes `self`. Register it through the class.")

    def explain(self, /, *args: Any, **kwargs: Any) -> str:
        return self.__func__.explain(self.__self__, *args, **kwargs)

    def profile(self, /, *args: Any, **kwargs: Any) -> str:
        return self.__func__.profile(self.__self__, *args, **kwargs)

    def source(self, /, *args: Any, **kwargs: Any) -> str:
        return self.__func__.source(self.__self__, *args, **kwargs)
