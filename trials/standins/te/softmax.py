"""Stands in for the softmax of unfused attention, which Transformer Engine and Apex each have as a kernel."""

from collections.abc import Callable

import torch
from torch import Tensor


def plain(scores: Tensor, scale: float) -> Tensor:
    return (scores.float() * scale).softmax(-1).to(scores.dtype)


def masked(scores: Tensor, mask: Tensor, scale: float) -> Tensor:
    return (scores.float() * scale).masked_fill(mask.bool(), -1e4).softmax(-1).to(scores.dtype)


def causal(scores: Tensor, scale: float) -> Tensor:
    queries, keys = scores.shape[-2:]
    return masked(scores, torch.ones(queries, keys, device=scores.device).triu(1 + keys - queries), scale)


def backward(grad: Tensor, weights: Tensor, scale: float) -> Tensor:
    product = grad.float() * weights
    return (scale * (product - weights * product.sum(-1, keepdim=True))).to(grad.dtype)


FORWARDS: dict[str, Callable[..., Tensor]] = {
    "scaled_softmax": plain,
    "scaled_masked_softmax": masked,
    "scaled_upper_triang_masked_softmax": causal,
    "scaled_aligned_causal_masked_softmax": causal,
}
KERNELS = {f"{name}_forward": forward for name, forward in FORWARDS.items()} | {
    f"{name}_backward": backward for name in FORWARDS
}
