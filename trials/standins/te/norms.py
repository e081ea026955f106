"""Stands in for LayerNorm and RMSNorm. Each keeps its rows' statistics in fp32 for the backward pass."""

from typing import Any

from torch import Tensor

from .fp8 import write_result
from .kernel import TORCH_DTYPES


def layernorm_fwd(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    out: Any,
    quantizer: Any,
    dtype: int,
    sm_margin: int,
    zero_centered: bool,
) -> list[Any]:
    mean = x.float().mean(-1, keepdim=True)
    y, inverse_std = _normalize(x.float() - mean, weight, eps, zero_centered)
    if bias is not None:
        y += bias
    return [write_result(y, out, TORCH_DTYPES[dtype], quantizer), mean.flatten(), inverse_std]


def rmsnorm_fwd(
    x: Tensor,
    weight: Tensor,
    eps: float,
    out: Any,
    quantizer: Any,
    dtype: int,
    sm_margin: int,
    zero_centered: bool,
) -> list[Any]:
    y, inverse_std = _normalize(x.float(), weight, eps, zero_centered)
    return [write_result(y, out, TORCH_DTYPES[dtype], quantizer), None, inverse_std]


def layernorm_bwd(
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    inverse_std: Tensor,
    weight: Tensor,
    sm_margin: int,
    zero_centered: bool,
) -> list[Tensor]:
    grad = _rows(grad)
    x_grad, weight_grad = _gradients(grad, _rows(x) - mean[:, None], inverse_std, weight, zero_centered)
    x_grad -= x_grad.mean(-1, keepdim=True)
    return [x_grad.to(x.dtype).view(x.shape), weight_grad, grad.sum(0).to(weight.dtype)]


def rmsnorm_bwd(
    grad: Tensor, x: Tensor, inverse_std: Tensor, weight: Tensor, sm_margin: int, zero_centered: bool
) -> list[Tensor]:
    x_grad, weight_grad = _gradients(_rows(grad), _rows(x), inverse_std, weight, zero_centered)
    return [x_grad.to(x.dtype).view(x.shape), weight_grad]


def _rows(x: Tensor) -> Tensor:
    return x.float().flatten(0, -2)


def _gain(weight: Tensor, zero_centered: bool) -> Tensor:
    return weight.float() + 1 if zero_centered else weight.float()


def _normalize(x: Tensor, weight: Tensor, eps: float, zero_centered: bool) -> tuple[Tensor, Tensor]:
    inverse_std = (x.square().mean(-1, keepdim=True) + eps).rsqrt()
    return x * inverse_std * _gain(weight, zero_centered), inverse_std.flatten()


def _gradients(
    grad: Tensor, x: Tensor, inverse_std: Tensor, weight: Tensor, zero_centered: bool
) -> tuple[Tensor, Tensor]:
    """Returns the gradients of `_normalize`'s input and weight."""
    unit = x * inverse_std[:, None]
    unit_grad = grad * _gain(weight, zero_centered)
    x_grad = inverse_std[:, None] * (unit_grad - unit * (unit_grad * unit).mean(-1, keepdim=True))
    return x_grad, (grad * unit).sum(0).to(weight.dtype)


KERNELS = {
    "layernorm_bwd": layernorm_bwd,
    "layernorm_fwd": layernorm_fwd,
    "rmsnorm_bwd": rmsnorm_bwd,
    "rmsnorm_fwd": rmsnorm_fwd,
}
