"""The one private PyTorch name that the distributed code needs."""

from typing import Any

from torch.distributed import ProcessGroup, distributed_c10d


def group_named(name: Any) -> ProcessGroup:
    """The process group whose `group_name` is `name`."""
    return distributed_c10d._resolve_process_group(name)
