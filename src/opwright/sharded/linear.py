"""`torch.nn.Linear` with its weight split between ranks."""

import math
from typing import ClassVar, Self

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from opwright.collectives.algorithms import all_gather
from opwright.collectives.replicas import expect_replicas
from opwright.sharded.matmul import colrowrep_sharded_matmul, repcolcol_sharded_matmul


class _ParallelLinear(nn.Module):
    """The weight is a slice of `nn.Linear`'s, (out_features, in_features). The bias is split if its axis is."""

    _split_axis: ClassVar[int]
    bias: nn.Parameter | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        replication_factor: int,
        bias: bool = True,
        *,
        group: ProcessGroup | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self._replicas = expect_replicas(replication_factor, group)
        self.in_features, self.out_features, self.replication_factor = in_features, out_features, replication_factor
        shape = [out_features, in_features]
        if shape[self._split_axis] % replication_factor != 0:
            raise ValueError(
                f"{('out_features', 'in_features')[self._split_axis]} is {shape[self._split_axis]}, which does not "
                f"divide between {replication_factor} ranks. Round it up to a multiple of {replication_factor}."
            )
        shape[self._split_axis] //= replication_factor
        self.weight = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        self.register_parameter("bias", nn.Parameter(self.weight.new_empty(shape[0])) if bias else None)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draws the weight from `nn.Linear`'s distribution and zeroes the bias.

        However the ranks were seeded, their slices of the weight differ and their copies of a replicated bias agree.
        """
        if self.weight.is_meta:
            return
        seed = int(torch.randint(2**31, (), device="cpu")) + self._replicas.rank
        bound = 1 / math.sqrt(max(self.in_features, 1))
        values = torch.empty_like(self.weight, device="cpu")
        self.weight.copy_(values.uniform_(-bound, bound, generator=torch.Generator().manual_seed(seed)))
        if self.bias is not None:
            self.bias.zero_()

    @classmethod
    def from_linear(cls, linear: nn.Linear, replication_factor: int, group: ProcessGroup | None = None) -> Self:
        """A layer with a copy of this rank's slice of `linear`, which must hold the same values on every rank."""
        if not isinstance(linear, nn.Linear):
            raise TypeError(f"from_linear takes a torch.nn.Linear, not {type(linear).__name__}.")
        has_bias = linear.bias is not None
        layer = cls(linear.in_features, linear.out_features, replication_factor, has_bias, group=group, device="meta")
        for name, _ in list(layer.named_parameters()):
            whole = getattr(linear, name)
            part = whole.detach()
            if layer._is_split(whole):
                part = part.tensor_split(replication_factor, cls._split_axis)[layer._replicas.rank]
            setattr(layer, name, nn.Parameter(part.clone(memory_format=torch.contiguous_format), whole.requires_grad))
        return layer.train(linear.training)

    @torch.no_grad()
    def full_state_dict(self) -> dict[str, Tensor]:
        """The state dict of the equivalent `nn.Linear`, as new tensors. Every rank must call it, and gets all of it."""

        def whole(part: Tensor) -> Tensor:
            if not self._is_split(part):
                return part.clone()
            return torch.cat(all_gather(part, self._replicas).unbind(), self._split_axis)

        return {name: whole(part) for name, part in self.state_dict().items()}

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"replication_factor={self.replication_factor}, bias={self.bias is not None}"
        )

    def _is_split(self, parameter: Tensor) -> bool:
        return self._split_axis < parameter.ndim

    def _add_bias(self, product: Tensor) -> Tensor:
        # Under autocast the product is narrower than the bias, and `nn.Linear` returns the narrow type.
        return product if self.bias is None else product + self.bias.to(product.dtype)


class ColumnParallelLinear(_ParallelLinear):
    """Maps a replicated (..., in_features) to this rank's (..., out_features / R). Weight and bias are both split."""

    _split_axis = 0

    def forward(self, x: Tensor) -> Tensor:
        return self._add_bias(repcolcol_sharded_matmul(x, self.weight.T, self.replication_factor, self._replicas.group))


class RowParallelLinear(_ParallelLinear):
    """Maps this rank's (..., in_features / R) to a replicated (..., out_features). The bias is replicated."""

    _split_axis = 1

    def forward(self, x: Tensor) -> Tensor:
        return self._add_bias(colrowrep_sharded_matmul(x, self.weight.T, self.replication_factor, self._replicas.group))
