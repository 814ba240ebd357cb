"""The module paths of PopXL and its addons, so that `from popxl_addons.x import y` only needs its first name changed.

Each path is a module made here, which has the names of the modules that hold its contents in this package.
"""

import builtins
import importlib
import sys
from types import ModuleType

_PACKAGE = "opwright.graph"

_CONTENTS = {
    "cache": "modules.cache",  # where pickles of the first release look for GraphCache
    "context": "core.context building.ir hints",
    "dot_tree": "core.names",
    "graph": "core.graphs modules.binding",
    "graph_cache": "modules.cache",
    "ir": "building.ir",
    "layers.conv": "layers",
    "layers.embedding": "layers",
    "layers.group_norm": "layers",
    "layers.layer_norm": "layers",
    "layers.layer_norm_distributed": "layers",
    "layers.linear": "layers",
    "layers.linear_gq": "layers ops.quantisation",
    "module": "modules.module",
    "named_replica_grouping": "core.names rts",
    "named_tensors": "core.names",
    "ops.call": "building.calls building.call_sites",
    "ops.collectives.collectives": "ops.collectives",
    "ops.conv": "ops.windows",
    "ops.cross_entropy": "ops.losses",
    "ops.cross_entropy_sharded_loss": "ops.tensor_parallel",
    "ops.grad_reduce_square_add": "ops.reductions",
    "ops.group_quantize_decompress": "ops.quantisation",
    "ops.layer_norm_distributed": "ops.tensor_parallel",
    "ops.replicated_all_reduce_TP": "ops.tensor_parallel ops.collectives",
    "ops.replicated_strided_collectives": "ops.strided",
    "ops.rotary_pos_embed": "ops.rotary",
    "ops.streams": "ops.shortcuts",
    "optimizers": "optimisers",
    "optimizers.adam": "optimisers",
    "patterns": "hints",
    "random_seed": "ops.random",
    "remote_buffer": "core.remote_buffers",
    "replica_grouping": "core.groupings",
    "seed_variable": "ops.random",
    "session": "running.session",
    "streams": "core.streams",
    "task_session": "running.task_session",
    "tensor": "dtypes core.specs core.graphs core.tensors core.variables core.remote_buffers",
    "testing_utils": "testing",
    "transforms.autodiff": "gradients.connections transforms.gradient_graphs",
    "transforms.available_memory_proportion": "hints",
    "transforms.recomputation": "transforms.gradient_graphs",
    "transforms.repeat_graph": "transforms.repetition",
    "transforms.use_fc_pass": "hints",
    "utils": "dtypes timing core.weights core.ordered_dict",
    "variable_factory": "modules.factories",
}


def install() -> None:
    for path, sources in _CONTENTS.items():
        module = sys.modules[f"{_PACKAGE}.{path}"] = ModuleType(f"{_PACKAGE}.{path}")
        for source in sources.split():
            contents = vars(importlib.import_module(f"{_PACKAGE}.{source}"))
            public = [name for name in contents if not name.startswith("_") and not hasattr(builtins, name)]
            vars(module).update((name, contents[name]) for name in public)
        parent, _, name = module.__name__.rpartition(".")
        vars(sys.modules[parent]).setdefault(name, module)  # a function of the same name stays, as it does upstream
