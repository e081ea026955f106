"""Stands in for DeepEP and HybridEP, in shapes only. It serves meta tensors, and routes tokens evenly."""

import math
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..hooks import after_import, around


def install() -> None:
    members = {
        "Buffer": Buffer,
        "HybridEPBuffer": HybridEpBuffer,
        "EventHandle": _Event,
        "EventOverlap": _Event,
    }
    for name in ("deep_ep", "deep_ep.utils"):
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name]).update(members, __spec__=ModuleSpec(name, None))
    sys.modules["hybrid_ep_cpp"] = None  # type: ignore[assignment]
    after_import("megatron.core.transformer.moe.token_dispatcher", _follow_even_routing)


class _Event:
    def __init__(self, *_: Any) -> None: ...

    def current_stream_wait(self) -> None: ...


class _Route(NamedTuple):
    sent: int  # tokens
    received: int
    experts: int


class Buffer:
    """DeepEP sends a token once to each rank that holds any of its experts."""

    def __init__(self, group: Any, num_nvl_bytes: int, num_rdma_bytes: int) -> None:
        self.group, self.num_nvl_bytes, self.num_rdma_bytes = group, num_nvl_bytes, num_rdma_bytes

    @staticmethod
    def set_num_sms(count: int) -> None: ...

    @staticmethod
    def get_dispatch_config(ranks: int) -> Any:
        return SimpleNamespace(get_nvl_buffer_size_hint=lambda *_: 0, get_rdma_buffer_size_hint=lambda *_: 0)

    get_combine_config = get_dispatch_config

    def get_dispatch_layout(self, chosen: Tensor, experts: int, **_: Any) -> tuple[Any, ...]:
        return None, None, chosen.new_empty(experts, dtype=torch.int32), None, _Event()

    def dispatch(self, x: Tensor, handle: _Route | None = None, **given: Any) -> tuple[Any, ...]:
        if handle:
            return x.new_empty(handle.received, x.size(1)), None, None, None, None, _Event()
        (tokens, topk), experts = given["topk_idx"].shape, len(given["num_tokens_per_expert"])
        ranks = self.group.size()
        own = experts // ranks
        misses_a_rank = math.comb(experts - own, topk) / math.comb(experts, topk)
        route = _Route(tokens, round(tokens * ranks * (1 - misses_a_rank)), experts)
        received = (part.new_empty(route.received, part.size(1)) for part in (x, *_choices(given)))
        return *received, [tokens * topk // own] * own, route, _Event()

    def combine(self, x: Tensor, handle: _Route, topk_weights: Any = None, **_: Any) -> tuple[Any, ...]:
        weights = None if topk_weights is None else topk_weights.new_empty(handle.sent, topk_weights.size(1))
        return x.new_empty(handle.sent, x.size(1)), weights, _Event()


def _choices(given: dict[str, Any]) -> tuple[Tensor, Tensor]:
    return given["topk_idx"], given["topk_weights"]


class HybridEpBuffer:
    """HybridEP delivers the tokens already sorted by expert, with a copy for each."""

    topk = 1  # Only the routing map's values would tell it, so the dispatcher sets it.

    def __init__(self, group: Any, num_local_experts: int, **_: Any) -> None:
        self.group, self.own = group, num_local_experts

    def dispatch_with_permute(
        self, hidden: Tensor, probs: Any = None, handle: _Route | None = None, **given: Any
    ) -> tuple[Any, ...]:
        if handle:
            return hidden.new_empty(handle.received, hidden.size(1)), None, None, None, handle
        multiple = given.get("pad_multiple") or 1
        each = math.ceil(len(hidden) * self.topk / self.own / multiple) * multiple
        route = _Route(len(hidden), int(given.get("num_permuted_tokens") or each * self.own), probs.size(1))
        tokens, counts = hidden.new_empty(route.received, hidden.size(1)), torch.full((self.own,), each)
        return tokens, probs.new_empty(route.received), None, counts, route

    def combine_with_unpermute(
        self, hidden: Tensor, handle: _Route, probs: Any = None, **_: Any
    ) -> tuple[Tensor, Tensor | None]:
        weights = None if probs is None else probs.new_empty(handle.sent, handle.experts)
        return hidden.new_empty(handle.sent, hidden.size(1)), weights


def _follow_even_routing(module: Any) -> None:
    def to_multihot(self: Any, chosen: Tensor, probs: Tensor) -> tuple[Tensor, Tensor]:
        """Megatron's own selects by a mask, so its shapes depend on values."""
        spread = probs.new_zeros(len(chosen), self.num_local_experts).scatter(1, chosen, probs)
        return spread.bool(), spread

    def dispatch(original: Callable[..., Any], self: Any, *arguments: Any, **options: Any) -> Any:
        HybridEpBuffer.topk = self.config.moe_router_topk * (self.num_experts // self.config.num_moe_experts)
        return original(self, *arguments, **options)

    if hasattr(module, "_DeepepManager"):
        module._DeepepManager._indices_to_multihot = to_multihot
    if hasattr(module, "_HybridEPManager"):
        around(module._HybridEPManager, "dispatch", dispatch)
