"""Stands in for the kernels that work on lists of tensors: Adam, the gradient's norm, and scaling."""

from typing import Any

import torch
from torch import Tensor

from .kernel import TORCH_DTYPES

Lists = list[list[Tensor]]


def multi_tensor_l2norm(chunk: int, overflow: Tensor, lists: Lists, each: bool = False) -> list[Tensor]:
    norms = torch.stack([torch.linalg.vector_norm(x, dtype=torch.float32) for x in lists[0]])
    return [norms.norm().view(1), norms if each else norms.new_empty(0)]


def multi_tensor_scale(chunk: int, overflow: Tensor, lists: Lists, scale: float | Tensor) -> None:
    for source, target in zip(*lists, strict=True):
        target.copy_(source.float() * (scale.view(()) if isinstance(scale, Tensor) else scale))


def multi_tensor_adam(chunk: int, overflow: Tensor, lists: Lists, *settings: Any) -> None:
    """The lists are of gradients, weights, both moments, and perhaps fp32 master weights."""
    for grad, weight, mean, square, *master in zip(*lists, strict=True):
        if not weight.is_meta:
            updated = _adam(grad, master[0] if master else weight, mean, square, *settings)
            for target in (weight, *master):
                target.copy_(updated)


def multi_tensor_adam_param_remainder(chunk: int, overflow: Tensor, lists: Lists, *settings: Any) -> None:
    """The master weight is the bf16 weight and 16 more bits. They are signed, as the weight is rounded."""
    for grad, weight, mean, square, remainder in zip(*lists, strict=True):
        if not weight.is_meta:
            master = ((weight.view(torch.int16).int() << 16) + remainder).view(torch.float32)
            bits = _adam(grad, master, mean, square, *settings).view(torch.int32)
            weight.view(torch.int16).copy_((bits + 0x8000) >> 16)
            remainder.copy_(bits.to(torch.int16))


def multi_tensor_adam_fp8(chunk: int, overflow: Tensor, lists: Lists, *settings: Any) -> None:
    """The weights are the bytes of fp8 numbers under delayed scaling. Their type comes last."""
    dtype = TORCH_DTYPES[settings[-1]]
    limit = torch.finfo(dtype).max
    for grad, data, mean, square, master, scale, amax, inverse in zip(*lists, strict=True):
        if not data.is_meta:
            master.copy_(_adam(grad, master, mean, square, *settings[:-1]))
            data.copy_((master * scale).clamp(-limit, limit).to(dtype).view(torch.uint8))
            amax.copy_(torch.maximum(amax, master.abs().max()))
            inverse.copy_(1 / scale)


def _adam(
    grad: Tensor,
    weight: Tensor,
    mean: Tensor,
    square: Tensor,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    step: int,
    decoupled: int,
    correct_bias: int,
    decay: float,
) -> Tensor:
    """Updates the moments, and returns the new weight in fp32."""
    grad, weight = grad.float(), weight.float()
    if not decoupled:
        grad = grad + decay * weight
    new_mean = beta1 * mean.float() + (1 - beta1) * grad
    new_square = beta2 * square.float() + (1 - beta2) * grad.square()
    mean.copy_(new_mean)
    square.copy_(new_square)
    if correct_bias:
        new_mean, new_square = new_mean / (1 - beta1**step), new_square / (1 - beta2**step)
    update = new_mean / (new_square.sqrt() + eps)
    return weight - lr * (update + decay * weight if decoupled else update)


KERNELS = {
    "multi_tensor_adam": multi_tensor_adam,
    "multi_tensor_adam_fp8": multi_tensor_adam_fp8,
    "multi_tensor_adam_param_remainder": multi_tensor_adam_param_remainder,
    "multi_tensor_l2norm": multi_tensor_l2norm,
    "multi_tensor_scale": multi_tensor_scale,
    "multi_tensor_scale_tensor": multi_tensor_scale,
}
