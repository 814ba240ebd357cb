"""`torch.autocast("ocl")`, with CUDA's rules, and the two operators of `GradScaler`."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from opwright.ocl.arguments.schemas import Operator, overload
from opwright.ocl.compiled import Compiled
from opwright.ocl.dispatch.registry import ATEN, DEVICE_KEY, EVERY_OPERATOR, implements
from opwright.ocl.torch_internals import entry_point, private
from opwright.trace.trees import leaves_of, tensors_of, tree_map

_KEY = f"Autocast{DEVICE_KEY}"
_KEYS = torch.DispatchKeySet(getattr(torch.DispatchKey, _KEY))

_NARROW = (
    "conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d.input conv_transpose3d.input convolution "
    "_convolution addbmm addmm addmv addr baddbmm bmm chain_matmul einsum linalg_multi_dot linalg_vecdot linear matmul "
    "mm mv prelu scaled_dot_product_attention gru_cell lstm_cell rnn_relu_cell rnn_tanh_cell _thnn_fused_gru_cell "
    "_thnn_fused_lstm_cell"
)
_FLOAT32 = (
    "acos asin cosh erfinv exp expm1 log log10 log1p log2 pow.Scalar pow.Tensor_Scalar pow.Tensor_Tensor reciprocal "
    "rsqrt sinh softplus tan group_norm layer_norm native_layer_norm rms_norm cdist cosine_similarity dist pdist "
    "renorm frobenius_norm.dim nuclear_norm nuclear_norm.dim norm.Scalar norm.ScalarOpt_dim linalg_matrix_norm "
    "linalg_matrix_norm.str_ord linalg_vector_norm cumprod cumsum log_softmax.int logsumexp prod prod.dim_int "
    "softmax.int sum sum.dim_IntList binary_cross_entropy binary_cross_entropy_with_logits cosine_embedding_loss "
    "hinge_embedding_loss huber_loss kl_div l1_loss margin_ranking_loss mse_loss multi_margin_loss "
    "multilabel_margin_loss nll_loss nll_loss2d poisson_nll_loss smooth_l1_loss soft_margin_loss triplet_margin_loss "
    "upsample_bicubic2d upsample_bilinear2d upsample_linear1d upsample_nearest1d upsample_nearest2d upsample_nearest3d "
    "upsample_trilinear3d _upsample_bicubic2d_aa _upsample_bilinear2d_aa _upsample_nearest_exact1d "
    "_upsample_nearest_exact2d _upsample_nearest_exact3d"
)
_WIDEST = "addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put scatter_add tensordot vdot"


def _is_eligible(item: Any) -> bool:
    is_float = isinstance(item, Tensor) and item.is_floating_point()
    return is_float and item.device.type == "ocl" and item.dtype is not torch.float64


def _narrow(arguments: Any) -> torch.dtype:
    return torch.get_autocast_dtype("ocl")


def _float32(arguments: Any) -> torch.dtype | None:
    """A dtype that the caller names is respected."""
    return None if any(isinstance(leaf, torch.dtype) for leaf in leaves_of(arguments)) else torch.float32


def _widest(arguments: Any) -> torch.dtype:
    dtypes = (tensor.dtype for tensor in tensors_of(arguments) if _is_eligible(tensor))
    return reduce(torch.promote_types, dtypes, _narrow(arguments))


@entry_point
def _cast_and_call(operator: Operator, rule: Callable[[Any], torch.dtype | None], /, *args: Any, **kwargs: Any) -> Any:
    with private("without_keys")(_KEYS):
        if (dtype := rule((args, kwargs))) is not None:
            args, kwargs = tree_map(lambda item: item.to(dtype) if _is_eligible(item) else item, (args, kwargs))
        return operator(*args, **kwargs)


EVERY_OPERATOR.fallback(torch.library.fallthrough_kernel, _KEY)
for _names, _rule in ((_NARROW, _narrow), (_FLOAT32, _float32), (_WIDEST, _widest)):
    for _operator in map(overload, _names.split()):
        ATEN.impl(_operator, partial(_cast_and_call, _operator, _rule), _KEY)


def _unscaled(grad: Tensor, found_inf: Tensor, factor: Tensor) -> tuple[Tensor, Tensor]:
    return grad * factor.view(()), torch.where(grad.isfinite().all(), found_inf, 1.0)


def _next_scale(
    scale: Tensor, streak: Tensor, found_inf: Tensor, growth: float, backoff: float, interval: int
) -> tuple[Tensor, Tensor]:
    overflowed, is_due = found_inf.view(()) > 0, streak + 1 == interval
    grown = torch.where(is_due.view(()) & (scale * growth).isfinite(), scale * growth, scale)
    return torch.where(overflowed, scale * backoff, grown), torch.where(overflowed | is_due, 0, streak + 1)


_UNSCALE, _UPDATE_SCALE = Compiled(_unscaled, writes=[0, 1]), Compiled(_next_scale, writes=[0, 1])


@implements("_amp_foreach_non_finite_check_and_unscale_")
def _unscale(grads: Sequence[Tensor], found_inf: Tensor, factor: Tensor) -> None:
    for grad in grads:
        _UNSCALE(grad.view(-1) if grad.is_contiguous() else grad, found_inf, factor)


@implements("_amp_update_scale_")
def _update_scale(*args: Any) -> Tensor:
    return _UPDATE_SCALE(*args)[0]
