"""Stands in for cuDNN's attention, which keeps each row's log-sum-exp and a seed, and not the scores."""

from typing import Any

import torch
from torch import Tensor

from .kernel import refuse


def fused_attn_fwd(
    max_queries: int,
    max_keys: int,
    training: bool,
    scale: float,
    dropout: float,
    zero_fill: bool,
    layout: str,
    out_format: str,
    scale_format: str,
    bias_type: str,
    mask_type: str,
    softmax_type: str,
    window: tuple[int, int],
    bottom_right: bool,
    query_ends: Tensor,
    key_ends: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *_: Any,
) -> list[Tensor]:
    refuse(not layout.startswith("NVTE_SB"), f"attention on the layout {layout}")
    refuse(bias_type != "NVTE_NO_BIAS" or "VANILLA" not in softmax_type, "attention with a bias or a sink")
    refuse(hasattr(q, "_scale_inv"), "attention in fp8")
    seed = torch.randint(2**31, (2,), device=q.device) if dropout else q.new_zeros(2, dtype=torch.int64)
    queries, keys, values = (_heads_first(x, q.size(2)) for x in (q, k, v))
    scores = _scores(queries, keys, scale, mask_type, window, bottom_right, key_ends)
    weights = scores.softmax(-1) * _dropout_factors(scores, dropout if training else 0, seed)
    return [_sequence_first(weights @ values, q.dtype), scores.logsumexp(-1, keepdim=True), seed]


def fused_attn_bwd(
    max_queries: int,
    max_keys: int,
    scale: float,
    dropout: float,
    zero_fill: bool,
    layout: str,
    out_format: str,
    grad_format: str,
    grads_layout: str,
    scale_format: str,
    grad_scale_format: str,
    bias_type: str,
    mask_type: str,
    softmax_type: str,
    window: tuple[int, int],
    bottom_right: bool,
    deterministic: bool,
    query_ends: Tensor,
    key_ends: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    grad: Tensor,
    dtype: torch.dtype,
    saved: list[Tensor],
    *_: Any,
) -> list[Tensor | None]:
    heads, (log_sum_exp, seed) = q.size(2), saved[:2]
    queries, keys, values = (_heads_first(x, heads) for x in (q, k, v))
    out, grad = (_heads_first(x.reshape(*q.shape[:3], -1), heads) for x in (out, grad))
    scores = _scores(queries, keys, scale, mask_type, window, bottom_right, key_ends)
    # Under context parallelism the sum covers other ranks' keys too, so this is not a softmax of `scores`.
    weights = (scores - log_sum_exp.reshape(*scores.shape[:3], 1)).exp()
    factors = _dropout_factors(scores, dropout, seed)
    scores_grad = scale * weights * (grad @ values.mT * factors - (grad * out).sum(-1, keepdim=True))
    by_head = scores_grad @ keys, scores_grad.mT @ queries, (weights * factors).mT @ grad
    grads = [
        _sequence_first(each.unflatten(1, (x.size(2), -1)).sum(2), x.dtype)
        for each, x in zip(by_head, (q, k, v), strict=True)
    ]
    return [*_pack(grads, grads_layout), None, None]


def _heads_first(x: Tensor, heads: int) -> Tensor:
    """Rearranges [s, b, groups, d] as [b, heads, s, d]."""
    return x.float().permute(1, 2, 0, 3).repeat_interleave(heads // x.size(2), 1)


def _sequence_first(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.permute(2, 0, 1, 3).to(dtype, memory_format=torch.contiguous_format, copy=True)


def _scores(
    q: Tensor,
    k: Tensor,
    scale: float,
    mask_type: str,
    window: tuple[int, int],
    bottom_right: bool,
    key_ends: Tensor,
) -> Tensor:
    query, key = (torch.arange(x.size(2), device=q.device) for x in (q, k))
    ahead = key - query[:, None]
    if bottom_right or "BOTTOM_RIGHT" in mask_type:  # the last query lines up with the last key
        ahead = ahead - (len(key) - len(query))
    left, right = window[0], 0 if "CAUSAL" in mask_type else window[1]
    hidden = torch.zeros_like(ahead, dtype=torch.bool)
    if left >= 0:
        hidden = hidden | (ahead < -left)
    if right >= 0:
        hidden = hidden | (ahead > right)
    if "PADDING" in mask_type:
        hidden = hidden | (key >= key_ends.diff()[:, None, None, None])
    return (q @ k.mT).mul_(scale).masked_fill_(hidden, -torch.inf)


def _dropout_factors(scores: Tensor, dropout: float, seed: Tensor) -> Tensor | float:
    if not dropout or scores.is_meta:
        return 1.0
    draws = torch.rand(scores.shape, generator=torch.Generator().manual_seed(int(seed[0])))
    return (draws >= dropout) / (1 - dropout)


def _pack(grads: list[Tensor], layout: str) -> list[Tensor]:
    """Inputs that share a buffer get gradients that share one, which spares the caller a copy."""
    for ending, first, dim in (("3HD", 0, 2), ("H3D", 0, 3), ("2HD", 1, 2), ("H2D", 1, 3)):
        if layout.endswith(ending):
            return [*grads[:first], *torch.stack(grads[first:], dim).unbind(dim)]
    return grads


KERNELS = {"fused_attn_bwd": fused_attn_bwd, "fused_attn_fwd": fused_attn_fwd}
