"""The host's side of a run: the arrays behind the streams."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from opwright.graph import dtypes
from opwright.graph.core.nodes import Transfer
from opwright.graph.core.replicas import own_replica
from opwright.graph.core.streams import Stream
from opwright.graph.errors import mistake
from opwright.ops.tensor_kinds import draw_seed


class Host:
    """With several `transfers`, an array has one more first axis, and each load or store takes its next item.

    An input may also have an axis of `replicas` after that, from which this process takes its own.
    """

    def __init__(self, transfers: int, replicas: int) -> None:
        if not isinstance(transfers, int) or transfers < 1:
            raise mistake(f"num_host_transfers must be an int, 1 or more, but is {transfers!r}.")
        self._transfers = transfers
        self._replicas = replicas
        self.had_replica_axis = False  # in the last run
        # The streams that the program uses, and the shapes of their arrays.
        self.inputs: dict[Stream, tuple[int, ...]] = {}
        self.outputs: dict[Stream, tuple[int, ...]] = {}
        self._arrays: dict[Stream, np.ndarray] = {}
        self._turns: dict[Stream, int] = {}

    def full_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (self._transfers, *shape) if self._transfers > 1 else tuple(shape)

    def action(self, node: Transfer) -> Callable[[torch.Tensor], Any]:
        if node.name == "print_tensor":
            return lambda buffer: print(f"{node.title}: {buffer.cpu().numpy()}")
        if node.stream is None:
            return lambda buffer: buffer.copy_(draw_seed(buffer.device))
        is_load = node.name == "host_load"
        (self.inputs if is_load else self.outputs)[node.stream] = self.full_shape(node.stream.shape)
        return partial(self._load if is_load else self._store, node.stream)

    def begin(self, inputs: Mapping[Any, Any], outputs: Mapping[Any, np.ndarray]) -> None:
        """Checks everything, so that a run with a bad input changes nothing."""
        if not isinstance(inputs, Mapping):
            raise mistake(f"run takes a dictionary from streams to arrays, but got {type(inputs).__name__}.")
        if inputs.keys() != self.inputs.keys():
            problems = [f"the input for the stream {s.name} is missing" for s in self.inputs if s not in inputs]
            problems += [f"{key!r} is not a stream that the program loads" for key in inputs if key not in self.inputs]
            raise mistake(f"{'; '.join(problems)}. Give one array for each of {list(self.inputs)}.")
        self.had_replica_axis = False
        self._arrays = {stream: self._checked(stream, data) for stream, data in inputs.items()} | dict(outputs)
        self._turns = dict.fromkeys(self._arrays, 0)

    def end(self) -> None:
        self._arrays = {}

    def _checked(self, stream: Stream, data: Any) -> np.ndarray:
        what = f"the stream {stream.name}"
        array = dtypes.as_array(data, f"the input for {what}")
        outer = self.full_shape(())
        if stream.shape == (1,) and array.shape == outer:
            array = array[..., None]
        if self._replicas > 1 and array.shape == (*outer, self._replicas, *stream.shape):
            array, self.had_replica_axis = np.moveaxis(array, len(outer), 0)[own_replica(), ...], True
        if array.shape != self.inputs[stream]:
            raise mistake(f"{what} takes the shape {self.inputs[stream]}, but got {array.shape}. Reshape or pad it.")
        return dtypes.converted(array, stream.dtype, what)

    def _next(self, stream: Stream) -> np.ndarray:
        if self._transfers == 1:
            return self._arrays[stream]
        self._turns[stream] += 1
        return self._arrays[stream][(self._turns[stream] - 1) % self._transfers, ...]

    def _load(self, stream: Stream, buffer: torch.Tensor) -> None:
        upload(buffer, self._next(stream))

    def _store(self, stream: Stream, buffer: torch.Tensor) -> None:
        self._next(stream)[...] = buffer.cpu().numpy()


def is_plain(array: np.ndarray) -> bool:
    """Whether a dense tensor can share its memory."""
    return array.flags.carray and min(array.strides, default=0) >= 0


def upload(buffer: torch.Tensor, array: np.ndarray) -> None:
    if not is_plain(array) and buffer.is_cpu:
        np.copyto(buffer.numpy(), array)
    else:
        buffer.copy_(torch.from_numpy(array if is_plain(array) else array.copy()))
