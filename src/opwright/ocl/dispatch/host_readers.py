"""Composite operators that read a tensor's memory without asking where it is, which would end the process."""

from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from opwright.ocl.arguments.schemas import Operator, decomposition_of, name_of, overload
from opwright.ocl.dispatch.registry import implement_composite

_ONLY_FOR_THE_CPU = (
    "choose_qparams_optimized fbgemm_linear_fp16_weight fbgemm_linear_fp16_weight_fp32_activation "
    "fbgemm_linear_int8_weight fbgemm_linear_int8_weight_fp32_activation fbgemm_linear_quantize_weight "
    "fbgemm_pack_gemm_matrix_fp16 fbgemm_pack_quantized_matrix fbgemm_pack_quantized_matrix.KN mkldnn_convolution "
    "_grid_sampler_2d_cpu_fallback _grid_sampler_2d_cpu_fallback_backward _nnpack_spatial_convolution _rowwise_prune "
    "_saturate_weight_to_fp16 _sobol_engine_draw _sobol_engine_ff_ _sobol_engine_initialize_state_ "
    "_sobol_engine_scramble_"
)
_WITH_SIZES_SECOND = "_reshape_from_tensor"


def _refuse(operator: Operator, /, *args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError(f"{name_of(operator)} cannot run on the ocl device. Move its tensors to the CPU.")


def _with_sizes_on_host(operator: Operator, x: Tensor, sizes: Tensor, /, *rest: Any) -> Any:
    return decomposition_of(operator)(x, sizes.cpu(), *rest)


for _names, _kernel in (_ONLY_FOR_THE_CPU, _refuse), (_WITH_SIZES_SECOND, _with_sizes_on_host):
    for _name in _names.split():
        if hasattr(torch.ops.aten, _name.partition(".")[0]):  # several are deprecated
            implement_composite(overload(_name), partial(_kernel, overload(_name)))
