"""The casts that autocast makes before an operator. Accelerators have other rules than the CPU."""

from typing import Any

import torch

from opwright.ir.dtypes import FLOAT32, FLOAT64, DType
from opwright.trace.lowerings.elementwise.casts import convert
from opwright.trace.table import Autocast, Lowering
from opwright.trace.trees import leaves_of, tree_map
from opwright.trace.value import Value, from_torch

# Where CUDA's lists differ from the CPU's, which are in the table.
_ON_ACCELERATORS = {
    **dict.fromkeys("addmv addr mv".split(), Autocast.LOW),
    **dict.fromkeys(
        "acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow softplus layer_norm "
        "native_layer_norm group_norm frobenius_norm cosine_similarity dist renorm logsumexp softmax log_softmax "
        "cumprod cumsum sum norm linalg_vector_norm linalg_matrix_norm upsample_nearest1d upsample_nearest2d "
        "upsample_nearest3d upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d".split(),
        Autocast.FLOAT32,
    ),
    **dict.fromkeys(
        "trace linalg_solve linalg_inv linalg_inv_ex inverse linalg_cholesky linalg_cholesky_ex cholesky "
        "cholesky_solve cholesky_inverse".split(),
        Autocast.KEEP,
    ),
}


def autocast_dtype(device_type: str) -> torch.dtype | None:
    """The narrow dtype, if autocast is on for this type of device."""
    is_on = torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)
    return torch.get_autocast_dtype(device_type) if is_on else None


def cast_for(device_type: str, name: str, lowering: Lowering) -> DType | None:
    """The type that autocast gives an operator's floats at present, if any."""
    rule = lowering.autocast if device_type == "cpu" else _ON_ACCELERATORS.get(name, lowering.autocast)
    if rule is Autocast.KEEP or (narrow := autocast_dtype(device_type)) is None:
        return None
    return from_torch(narrow) if rule is Autocast.LOW else FLOAT32


def autocast(name: str, dtype: DType | None, arguments: Any) -> Any:
    # An einsum of one operand multiplies nothing, so autocast leaves it alone.
    if dtype is None or (name == "einsum" and sum(isinstance(leaf, Value) for leaf in leaves_of(arguments)) < 2):
        return arguments
    return tree_map(lambda item: _cast(item, dtype), arguments)


def _cast(item: Any, dtype: DType) -> Any:
    is_eligible = isinstance(item, Value) and item.dtype.is_float and item.dtype is not FLOAT64
    return convert(item, dtype) if is_eligible else item
