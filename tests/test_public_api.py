"""Users depend on these names and signatures. Add to them freely; changing or removing one breaks their code."""

import dataclasses
import inspect
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import opwright as ow

LIBRARY = {
    "autograd_proxy": "(fwd, proxy)",
    "chamfer_distance": "(a, b)",
    "cross_entropy": "(logits, target, *, ignore_index=-100, reduction='mean')",
    "cube": "(x)",
    "distance_matrix": "(tensor1, tensor2, p)",
    "gated_delta_rule": "(q, k, v, decay, rate, state=None, *, return_state=False)",
    "gaussian_kernel_product": "(x, y, v, sigma)",
    "leaky_relu": "(x, alpha=0.02)",
    "knn": "(a, b, k)",
    "nearest_neighbour": "(a, b)",
    "quantise_fpx": "(x, exponent_bits, mantissa_bits, rounding='stochastic', fwd=True, bwd=None)",
    "quantise_fpx_grad": "(x, exponent_bits, mantissa_bits, rounding='stochastic')",
    "quantise_fpx_ste": "(x, exponent_bits, mantissa_bits, rounding='stochastic')",
    "rms_norm": "(x, weight=None, eps=1e-06)",
    "selective_scan": "(u, dt, a, b, c, state=None, *, return_state=False)",
    "swiglu": "(a, b)",
}
FUNCTIONS = {
    "CLKernel": "(source, name='impl', options=())",
    "ElementWiseOpKernel": "()",
    "Saved": "(outputs, *extras)",
    "cache_info": "()",
    "check": "(f, /, *args, **kwargs)",
    "element_wise_op": "(cls, args, x)",
    "op": "(function=Ellipsis, *, memory_limit=None)",
    "scan": "(step, init, xs, *, dim=0, reverse=False)",
}
METHODS = {
    "explain": "(*args, **kwargs)",
    "profile": "(*args, **kwargs)",
    "register_backward": "(backward)",
    "register_kernel": "(device_type, forward, backward=None)",
    "source": "(*args, target='cpu', **kwargs)",
}
ERRORS = ["CheckError", "OpwrightError", "TraceError"]
SPARSE = {
    "StaticSparseLinear": "(weight, bias=None)",
    "StaticSparseMatrix": "(matrix)",
    "block_coo_spmm": "(sparse, dense, mode)",
    "block_coo_spmm_gs": "(sparse, dense, mode)",
    "block_coo_to_dense": "(sparse)",
    "block_coo_transpose": "(sparse)",
    "magnitude_prune": "(matrix, block_size, density, ord=2)",
    "sparsify": "(model, block_size, density)",
}
COLLECTIVES = {
    "all_gather_cross_replica": "(x, replication_factor, group=None)",
    "all_gather_cross_replica_identical_grads_in": "(x, replication_factor, group=None)",
    "all_reduce_cross_replica_sum": "(x, replication_factor, insert_in_grad_graph=False, group=None)",
    "all_to_all_single_cross_replica": "(x, replication_factor, group=None)",
    "reduce_scatter_cross_replica": "(x, replication_factor, group=None)",
}
LAYER = "(in_features, out_features, replication_factor, bias=True, *, group=None, device=None, dtype=None)"
SHARDED = {
    "ColumnParallelLinear": LAYER,
    "RowParallelLinear": LAYER,
    "colrowrep_sharded_matmul": "(X, Y, replication_factor, group=None)",
    "repcolcol_sharded_matmul": "(X, Y, replication_factor, group=None)",
    "ring_reduce": "(f, x, *sharded, combine='sum', group=None)",
    "rowcolrow_sharded_matmul": "(X, Y, replication_factor, num_chunks=1, group=None)",
}


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters]))


def test_the_public_names():
    assert sorted(ow.__all__) == sorted([*LIBRARY, *FUNCTIONS, *ERRORS])
    assert all(getattr(ow, name).__doc__ for name in ow.__all__)


def test_the_signatures():
    assert {name: signature(getattr(ow, name)) for name in LIBRARY | FUNCTIONS} == LIBRARY | FUNCTIONS
    assert signature(ow.CLKernel.run) == "(self, *args, global_shape, local_shape=None)"


def test_the_sparse_names_and_signatures():
    assert {name: signature(getattr(ow.sparse, name)) for name in ow.sparse.__all__} == SPARSE
    assert all(getattr(ow.sparse, name).__doc__ for name in SPARSE)
    assert signature(ow.sparse.StaticSparseLinear.from_linear) == "(linear, block_size, density)"


def test_the_distributed_names_and_signatures():
    assert sorted(ow.collectives.__all__) == ["CollectiveError", *COLLECTIVES]
    assert {name: signature(getattr(ow.collectives, name)) for name in COLLECTIVES} == COLLECTIVES
    assert {name: signature(getattr(ow.sharded, name)) for name in ow.sharded.__all__} == SHARDED


def test_the_attributes_of_an_op():
    assert {name for name in dir(ow.cube) if not name.startswith("_")} == {*METHODS, "reference"}
    assert {name: signature(getattr(ow.cube, name)) for name in METHODS} == METHODS


@pytest.mark.parametrize("name", LIBRARY)
def test_a_library_function_is_an_op_that_pickles_by_name(name):
    f = getattr(ow, name)
    assert ow.op(f) is f and f.__name__ == name and pickle.loads(pickle.dumps(f)) is f


def test_the_reference_has_every_name_as_the_code_has_it():
    root = Path(__file__).parents[1]
    page = (root / "docs" / "api.md").read_text(encoding="utf-8")
    assert [name for name in ow.__all__ if f"- `{name}" not in page] == []
    # In a process of its own, because it registers the device.
    current = subprocess.check_output([sys.executable, root / "tools" / "api_reference.py"], text=True)
    assert page == current, "Run `make api`."


def test_errors_share_a_base():
    assert all(issubclass(getattr(ow, name), ow.OpwrightError) for name in ERRORS)


def test_the_counters():
    assert list(dataclasses.asdict(ow.cache_info())) == ["compiles", "disk_hits", "launches"]


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="no_such_op"):
        ow.no_such_op  # noqa: B018


def test_importing_loads_nothing_heavy_and_subpackages_resolve_lazily():
    script = """
import sys, torch
before = set(sys.modules)
import opwright as pea
heavy = "rich matplotlib pyopencl llvmlite sympy torch._dynamo".split()
heavy += [f"opwright.{name}" for name in "cli codegen collectives dynamo graph handwritten ocl sharded".split()]
assert not (loaded := set(heavy) & (set(sys.modules) - before)), loaded
assert pea.cache_info().compiles == pea.cache_info().disk_hits == 0
pea.collectives.all_reduce_cross_replica_sum, pea.sharded.rowcolrow_sharded_matmul
"""
    subprocess.run([sys.executable, "-c", script], check=True)
