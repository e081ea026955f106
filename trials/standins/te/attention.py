"""Stands in for cuDNN's attention, which keeps each row's log-sum-exp and a seed, and not the scores."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .kernel import refuse
from .packed import KERNELS as PACKED_KERNELS
from .packed import spans


class _Settings(NamedTuple):
    scale: float
    dropout: float
    mask_type: str
    window: tuple[int, int]
    bottom_right: bool
    key_ends: Tensor
    is_packed: bool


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
    dtype: torch.dtype,
    padded_query_ends: Tensor | None,
    padded_key_ends: Tensor | None,
    *_: Any,
) -> list[Tensor]:
    refuse(not layout.startswith(("NVTE_SB", "NVTE_T")), f"attention on the layout {layout}")
    refuse(bias_type != "NVTE_NO_BIAS", "attention with a bias")
    sinks = [] if "VANILLA" in softmax_type else [q.new_empty(1, q.size(-2), 1, 1, dtype=torch.float32)]
    refuse(sinks and not q.is_meta, "attention with a sink on CPU ranks")
    refuse(hasattr(q, "_scale_inv"), "attention in fp8")
    seed = torch.randint(2**31, (2,), device=q.device) if dropout else q.new_zeros(2, dtype=torch.int64)
    is_packed = layout.startswith("NVTE_T")
    settings = _Settings(
        scale, dropout if training else 0, mask_type, window, bottom_right, key_ends, is_packed
    )
    if not is_packed:
        return [*_forward(settings, seed, q, k, v), seed, *sinks]
    out, sums = (
        q.new_zeros(*q.shape[:2], v.size(-1)),
        q.new_full((*q.shape[:2], 1), -torch.inf, dtype=torch.float32),
    )
    for own, seen in _documents(q, k, query_ends, key_ends, padded_query_ends, padded_key_ends):
        part, part_sums = _forward(settings, seed + own.start, q[own, None], k[seen, None], v[seen, None])
        out[own], sums[own] = part[:, 0], part_sums[0].transpose(0, 1)
    return [out, sums, seed, *sinks]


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
    padded_query_ends: Tensor | None,
    padded_key_ends: Tensor | None,
    *_: Any,
) -> list[Tensor | None]:
    is_packed, (sums, seed) = layout.startswith("NVTE_T"), saved[:2]
    settings = _Settings(scale, dropout, mask_type, window, bottom_right, key_ends, is_packed)
    sink_grad = None if "VANILLA" in softmax_type else saved[-1].clone()
    if not is_packed:
        return [*_pack(_backward(settings, seed, q, k, v, out, grad, sums), grads_layout), None, sink_grad]
    grads = [torch.zeros_like(x, memory_format=torch.contiguous_format) for x in (q, k, v)]
    for own, seen in _documents(q, k, query_ends, key_ends, padded_query_ends, padded_key_ends):
        tensors = q[own, None], k[seen, None], v[seen, None], out[own], grad[own], sums[own].transpose(0, 1)
        parts = _backward(settings, seed + own.start, *tensors)
        for whole, span, part in zip(grads, (own, seen, seen), parts, strict=True):
            whole[span] = part[:, 0]
    return [*_pack(grads, grads_layout), None, sink_grad]


def _documents(
    q: Tensor, k: Tensor, ends: Tensor, key_ends: Tensor, padded: Tensor | None, padded_keys: Tensor | None
) -> list[tuple[slice, slice]]:
    """Pairs each packed document's queries with its keys. A ring's step may leave a document neither."""
    pairs = zip(spans(ends, padded, len(q)), spans(key_ends, padded_keys, len(k)), strict=True)
    return [pair for pair in pairs if all(span.stop > span.start for span in pair)]


def _forward(settings: _Settings, seed: Tensor, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    queries, keys, values = (_heads_first(x, q.size(2)) for x in (q, k, v))
    scores = _scores(queries, keys, settings)
    weights = scores.softmax(-1) * _dropout_factors(scores, settings.dropout, seed)
    return _sequence_first(weights @ values, q.dtype), scores.logsumexp(-1, keepdim=True)


def _backward(
    settings: _Settings,
    seed: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    grad: Tensor,
    sums: Tensor,
) -> list[Tensor]:
    heads = q.size(2)
    queries, keys, values = (_heads_first(x, heads) for x in (q, k, v))
    out, grad = (_heads_first(x.reshape(*q.shape[:3], -1), heads) for x in (out, grad))
    scores = _scores(queries, keys, settings)
    # Under context parallelism the sum covers other ranks' keys too, so this is not a softmax of `scores`.
    weights = (scores - sums.reshape(*scores.shape[:3], 1)).exp()
    factors = _dropout_factors(scores, settings.dropout, seed)
    scores_grad = settings.scale * weights * (grad @ values.mT * factors - (grad * out).sum(-1, keepdim=True))
    by_head = scores_grad @ keys, scores_grad.mT @ queries, (weights * factors).mT @ grad
    return [
        _sequence_first(each.unflatten(1, (x.size(2), -1)).sum(2), x.dtype)
        for each, x in zip(by_head, (q, k, v), strict=True)
    ]


def _heads_first(x: Tensor, heads: int) -> Tensor:
    """Rearranges [s, b, groups, d] as [b, heads, s, d]."""
    return x.float().permute(1, 2, 0, 3).repeat_interleave(heads // x.size(2), 1)


def _sequence_first(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.permute(2, 0, 1, 3).to(dtype, memory_format=torch.contiguous_format, copy=True)


def _scores(q: Tensor, k: Tensor, settings: _Settings) -> Tensor:
    scale, _, mask_type, window, bottom_right, key_ends, is_packed = settings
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
    if "PADDING" in mask_type and not is_packed:  # A packed document comes without its padding.
        hidden = hidden | (key >= key_ends.diff()[:, None, None, None])
    return (q @ k.mT).mul_(scale).masked_fill_(hidden, -torch.inf)


def _dropout_factors(scores: Tensor, dropout: float, seed: Tensor) -> Tensor | float:
    if not dropout or scores.is_meta:
        return 1.0
    draws = torch.rand(scores.shape, generator=torch.Generator().manual_seed(int(seed[0])))
    return (draws >= dropout) / (1 - dropout)


def _pack(grads: list[Tensor], layout: str) -> list[Tensor]:
    """Inputs that share a buffer get gradients that share one, which spares the caller a copy."""
    for ending, first, dim in (("3HD", 0, -3), ("H3D", 0, -2), ("2HD", 1, -3), ("H2D", 1, -2)):
        if layout.endswith(ending):
            return [*grads[:first], *torch.stack(grads[first:], dim).unbind(dim)]
    return grads


KERNELS = PACKED_KERNELS | {"fused_attn_bwd": fused_attn_bwd, "fused_attn_fwd": fused_attn_fwd}
