"""Stands in for block-scaled fp8, mxfp8 and nvfp4, in shapes only. It serves meta tensors."""

from typing import Any

import torch
from torch import Tensor

from .kernel import refuse


def is_block_scaled(x: Any) -> bool:
    return hasattr(x, "_rowwise_scale_inv")


def empty(quantizer: Any, shape: Any, dtype: torch.dtype, device: torch.device) -> Any:
    """Transformer Engine's own quantizer gives the sizes of the data and of the scales."""
    kind = type(quantizer).__name__
    refuse(torch.empty(0, device=device).device.type != "meta", f"block scaling ({kind}) on CPU ranks")
    refuse(not hasattr(quantizer, "alloc_tensors"), f"block scaling ({kind}) in this release")
    layout = quantizer.create_metadata(shape, dtype=dtype)
    parts = quantizer.alloc_tensors(shape, device=device)
    return layout["cls"].__tensor_unflatten__(parts, layout, shape, None)


def _fills_its_arguments(*_: Any, **__: Any) -> None:
    """Such a kernel allocates nothing, and meta tensors have no values to write."""


def swap_first_dims(x: Tensor, out: Tensor | None = None) -> Tensor:
    return x.transpose(0, 1).contiguous() if out is None else out


def nvfp4_data_transpose(data: Tensor, out: Tensor | None = None) -> Tensor:
    """Two values share a byte, along the last dimension."""
    return data.new_empty(2 * data.size(-1), data.size(0) // 2) if out is None else out


_IN_PLACE = (
    *("fp8_block_scaling_compute_partial_amax", "fp8_block_scaling_partial_cast"),
    *("mxfp8_scaling_compute_partial_amax", "mxfp8_scaling_partial_cast"),
    *("multi_tensor_compute_scale_inv_e8m0", "nvfp4_compute_global_scale", "nvfp4_multi_tensor_fused_scale"),
    *("nvfp4_multi_tensor_compute_partial_amax", "nvfp4_multi_tensor_2d_partial_cast"),
    *("nvfp4_2d_scale_transpose", "nvfp4_2d_multi_tensor_transpose"),
)
KERNELS = {
    "nvfp4_data_transpose": nvfp4_data_transpose,
    "swap_first_dims": swap_first_dims,
    **dict.fromkeys(_IN_PLACE, _fills_its_arguments),
}
