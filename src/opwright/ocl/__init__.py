"""Importing this package gives PyTorch the device "ocl", and `torch.ocl`."""

from opwright.ocl import (  # noqa: F401  (each registers its operators)
    attention,
    autocast,
    batch_norm,
    copies,
    counting,
    embedding_bags,
    geometry,
    host_readers,
    inductor,
    joins,
    optimizers,
    sampling,
    selection,
    sorting,
    transformer_layers,
)
from opwright.ocl.backend import register_backend
from opwright.ocl.module import empty_cache, manual_seed_all, synchronize
from opwright.ocl.operators import register_table
from opwright.ocl.overrides import register
from opwright.ocl.storages import patch_storages

__all__ = ["empty_cache", "manual_seed_all", "register", "synchronize"]

register_backend()
patch_storages()
register_table()
