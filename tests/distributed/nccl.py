"""Gloo in NCCL's place, held to what NCCL and PyTorch document of it."""

from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
import torch.distributed as dist

DTYPES = {torch.int8, torch.uint8, torch.int32, torch.int64, torch.half, torch.bfloat16, torch.float, torch.double}
_COLLECTIVES = "all_reduce all_to_all_single all_gather_single reduce_scatter_single".split()
_COLLECTIVES += ["all_gather_into_tensor", "reduce_scatter_tensor"]


@contextmanager
def gloo_as_nccl():
    """Gives the dtype and the length of each tensor that is handed over."""
    carried, current, batch = [], [], dist.batch_isend_irecv

    def carry(tensors):
        assert all(tensor.dtype in DTYPES for tensor in tensors)
        carried.extend((tensor.dtype, tensor.numel()) for tensor in tensors)

    def checked(collective):
        return lambda *tensors, group: carry(tensors) or collective(*tensors, group=group)

    @contextmanager
    def device(which):
        current.append(which)
        yield
        current.pop()

    def without_tags(operations):
        assert current == [operations[0].tensor.device]
        carry([operation.tensor for operation in operations])
        for operation in operations:
            operation.tag = 0
        return batch(operations)

    patches = {name: checked(getattr(dist, name)) for name in _COLLECTIVES if hasattr(dist, name)}
    patches |= {"batch_isend_irecv": without_tags, "get_backend_config": lambda group: "cpu:nccl"}
    with ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(dist, **patches))
        stack.enter_context(mock.patch.object(torch.cuda, "device", device))
        yield carried
