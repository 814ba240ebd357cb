"""Importing this package gives PyTorch the device "ocl", and `torch.ocl`."""

# ruff: noqa: F401  (importing a module registers its operators)

from opwright.ocl import inductor
from opwright.ocl.backend.device_module import empty_cache, manual_seed_all, synchronize
from opwright.ocl.backend.registration import register_backend
from opwright.ocl.backend.storages import patch_storages
from opwright.ocl.dispatch import autocast, host_readers
from opwright.ocl.dispatch.operators import register_table
from opwright.ocl.dispatch.overrides import register
from opwright.ocl.kernels import (
    attention,
    batch_norm,
    concatenation,
    copies,
    counting,
    embedding_bags,
    geometry,
    optimizers,
    recurrences,
    sampling,
    selection,
    transformer_layers,
)

__all__ = ["empty_cache", "manual_seed_all", "register", "synchronize"]

register_backend()
patch_storages()
register_table()
