"""Streams, which carry arrays between the host and a running program."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Generic, Self, TypeVar

from opwright.graph.core.context import get_current_graph
from opwright.graph.core.specs import spec_of
from opwright.graph.errors import mistake


class Stream:
    def __init__(self, shape: Sequence[int], dtype: Any, name: str) -> None:
        self.ir = get_current_graph().ir
        self.spec = spec_of(shape, dtype)
        self.shape, self.dtype = self.spec
        self.name = self.tensor_id = self.ir.stream_names.take(name)

    def __repr__(self) -> str:
        return f"<stream {self.name}: {self.spec}>"


class HostToDeviceStream(Stream):
    """An input of `Session.run`, which `ops.host_load` reads."""


class DeviceToHostStream(Stream):
    """An output of `Session.run`, which `ops.host_store` writes."""


def h2d_stream(shape: Sequence[int], dtype: Any, name: str | None = None) -> HostToDeviceStream:
    """A stream from the host."""
    return HostToDeviceStream(shape, dtype, name or "h2d_stream")


def d2h_stream(shape: Sequence[int], dtype: Any, name: str | None = None) -> DeviceToHostStream:
    """A stream to the host."""
    return DeviceToHostStream(shape, dtype, name or "d2h_stream")


Kind = TypeVar("Kind", bound=Stream)


class _Streams(Generic[Kind]):
    """A stream is an attribute or an item by its name, or an item by its position. Iterating gives the streams."""

    _kind: type[Kind]

    def __init__(self, **streams: tuple[Sequence[int], Any]) -> None:
        self._named: dict[str, Kind] = {}
        for name, spec in streams.items():
            if not isinstance(spec, tuple | list) or len(spec) != 2:
                raise mistake(f"the stream {name} needs a shape and a dtype, as in ((2, 4), float32). Got {spec!r}.")
            self._named[name] = self._kind(spec[0], spec[1], name)

    @classmethod
    def from_streams(cls, streams: Iterable[Kind]) -> Self:
        collection = cls()
        for stream in streams:
            if not isinstance(stream, cls._kind):
                raise mistake(f"{cls.__name__} takes streams of the class {cls._kind.__name__}, but got {stream!r}.")
            collection._named[stream.name] = stream
        return collection

    def __getattr__(self, name: str) -> Kind:
        if name not in vars(self).get("_named", ()):
            raise AttributeError(f"there is no stream {name!r}. The streams are {list(vars(self).get('_named', ()))}.")
        return self._named[name]

    def __getitem__(self, key: str | int | slice) -> Any:
        return self._named[key] if isinstance(key, str) else self.values()[key]

    def __setitem__(self, name: str, stream: Kind) -> None:
        self._named[name] = stream

    def __iter__(self) -> Iterator[Kind]:
        return iter(self._named.values())

    def __contains__(self, key: Any) -> bool:
        return key in self._named or key in self._named.values()

    def __len__(self) -> int:
        return len(self._named)

    def keys(self) -> list[str]:
        return list(self._named)

    def values(self) -> list[Kind]:
        return list(self._named.values())

    def items(self) -> list[tuple[str, Kind]]:
        return list(self._named.items())


class InputStreams(_Streams[HostToDeviceStream]):
    """Named streams from the host: `InputStreams(x=((2, 4), float32)).x`."""

    _kind = HostToDeviceStream


class OutputStreams(_Streams[DeviceToHostStream]):
    """Named streams to the host."""

    _kind = DeviceToHostStream
