"""A linear layer whose weight is block-sparse."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from opwright.sparse import state_format
from opwright.sparse.blocks import Blocks, blocks_of, check_dtype
from opwright.sparse.matrix import StaticSparseMatrix, matrix_over
from opwright.sparse.operands import times_transpose
from opwright.sparse.pattern import Pattern, Segments, pattern_of
from opwright.sparse.pruning import BlockSize, largest_blocks

# Buffers, so that whatever moves, replicates or broadcasts a module takes them along. They are not saved.
_DERIVED = ("_rows", "_columns", "_row_starts", "_row_counts", "_column_starts", "_column_counts", "_others", "_slots")


class StaticSparseLinear(nn.Module):
    """`x @ weight.T + bias`, for `x` of (..., in) and a sparse `weight` of (out, in) whose pattern is fixed.

    `weight` is a `StaticSparseMatrix`, or anything that one takes. The parameters `values`, of (blocks, block height,
    block width), and `bias` start as copies.
    """

    indices: Tensor

    def __init__(self, weight: Tensor | StaticSparseMatrix | Blocks, bias: Tensor | None = None) -> None:
        super().__init__()
        if not isinstance(weight, Blocks):
            weight = blocks_of(weight.matrix if isinstance(weight, StaticSparseMatrix) else weight)
        check_dtype(weight.values.dtype)
        self.out_features, self.in_features = weight.shape
        if bias is not None and not isinstance(bias, Tensor):
            raise TypeError(f"bias is a tensor of ({self.out_features},) or None, but got {bias!r}.")
        if bias is not None and bias.shape != (self.out_features,):
            raise ValueError(f"A weight of {weight.shape} needs a bias of {weight.shape[:1]}, not {tuple(bias.shape)}.")
        device = weight.values.device
        self.values = nn.Parameter(weight.values.detach())
        self.bias: nn.Parameter | None
        self.register_parameter("bias", None if bias is None else nn.Parameter(bias.detach().to(self.values).clone()))
        self.register_buffer("format_version", torch.tensor(state_format.VERSION, device=device))
        self.register_buffer("shape", torch.tensor(weight.shape, device=device))
        self.register_buffer("indices", weight.indices.to(device))
        self._arrange(weight)

    @classmethod
    def from_linear(cls, linear: nn.Linear, block_size: BlockSize, density: float) -> Self:
        """A new layer with the blocks that `magnitude_prune` keeps. What is frozen in `linear` stays frozen."""
        layer = cls(largest_blocks(linear.weight.detach(), block_size, density), linear.bias)
        layer.values.requires_grad_(linear.weight.requires_grad)
        if layer.bias is not None:
            layer.bias.requires_grad_(linear.bias.requires_grad)
        return layer.train(linear.training)

    @property
    def weight(self) -> StaticSparseMatrix:
        """The weight, which shares `values`."""
        return matrix_over(self.values, self._pattern(), (self.out_features, self.in_features))

    def forward(self, x: Tensor) -> Tensor:
        return times_transpose(self.values, self._pattern(), (self.out_features, self.in_features), x, self.bias)

    def extra_repr(self) -> str:
        count, height, width = self.values.shape
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, block_size={height, width}, "
            f"blocks={count}, bias={self.bias is not None}"
        )

    def _pattern(self) -> Pattern:
        held: dict[str, Any] = self._buffers  # several times faster than attributes, which matters at batch 1
        indices, rows = self._arranged
        if not torch.compiler.is_compiling() and held["indices"] is not indices and held["_rows"] is rows:
            # Only the saved buffers were swapped, as `functional_call` does with a state dict.
            _, height, width = self.values.shape
            return pattern_of(
                held["indices"][0], held["indices"][1], self.out_features // height, self.in_features // width
            )
        return Pattern(
            held["_rows"],
            held["_columns"],
            Segments(held["_row_starts"], held["_row_counts"], held["_columns"], None),
            Segments(held["_column_starts"], held["_column_counts"], held["_others"], held["_slots"]),
        )

    @torch.inference_mode(False)
    def _arrange(self, blocks: Blocks) -> None:
        pattern = blocks.pattern()
        parts: tuple[Any, ...] = (pattern.rows, pattern.columns, *pattern.by_row[:2], *pattern.by_column)
        for name, part in zip(_DERIVED, parts, strict=True):
            self.register_buffer(name, part.to(self.values.device, copy=True), persistent=False)
        self._arranged = self.indices, self._buffers["_rows"]

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """Checks the state and makes room for it, and then PyTorch copies or assigns it as for any module."""
        blocks = None
        if any(prefix + key in state_dict for key in state_format.KEYS):
            try:
                blocks = state_format.read_blocks(state_dict, prefix, (self.out_features, self.in_features))
            except (ValueError, IndexError) as error:
                name = f' "{prefix[:-1]}"' if prefix else ""
                error_msgs.append(f"The state of the sparse layer{name} was not loaded. {error}")
                return
            self._make_room(blocks)
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        if blocks is not None:
            self._arrange(blocks)

    @torch.inference_mode(False)
    def _make_room(self, blocks: Blocks) -> None:
        values, resized = self.values, self.values.shape != blocks.values.shape
        if resized or values.is_meta or not torch.equal(self.indices, blocks.indices.to(values.device)):
            values.grad = None  # it was for other blocks
        if resized:
            room = values.new_empty(blocks.values.shape)
            # While an old graph is alive, autograd expects gradients of the old shape. A change of dtype resets that.
            values.data = values.new_empty(0, dtype=torch.float32 if values.dtype == torch.float64 else torch.float64)
            values.data = room
        if self.indices.shape != blocks.indices.shape:
            self.indices = self.indices.new_empty(blocks.indices.shape)
