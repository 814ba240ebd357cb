"""The private PyTorch names that the distributed code needs."""

from typing import Any

import torch
from torch.distributed import ProcessGroup, distributed_c10d


def group_named(name: Any) -> ProcessGroup:
    """The process group whose `group_name` is `name`."""
    return distributed_c10d._resolve_process_group(name)


def assert_on_device(condition: torch.Tensor, message: str) -> None:
    """On a GPU it is queued like any kernel, so the host does not wait. `message` may have 254 bytes."""
    torch._assert_async(condition, message)
