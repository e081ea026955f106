"""Adds what experts and latent attention need to run without Transformer Engine or without a GPU.

Each patch takes effect as Megatron's module is imported, so a user's script gets them too.
"""

import functools
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import torch

from ..hooks import after_import, around

_TRANSFORMER = "megatron.core.transformer."
_DISPATCHERS = _TRANSFORMER + "moe.token_dispatcher"


def install(device: torch.device) -> None:
    """Installs the patches for CPU ranks or for meta tensors."""
    mend_local_layers()
    after_import(_DISPATCHERS, _count_as_on_a_gpu)
    after_import("megatron.core.models.common.embeddings.yarn_rotary_pos_embedding", _rotate_without_a_gpu)
    if device.type == "meta":
        after_import(_DISPATCHERS, _route_evenly)


@functools.cache
def mend_local_layers() -> None:
    """Works around bugs in Megatron that show only when Transformer Engine is missing."""
    # megatron-core 0.16.1 leaves the name undefined.
    after_import(
        _TRANSFORMER + "moe.moe_utils", lambda module: vars(module).setdefault("te_general_gemm", None)
    )
    after_import(_TRANSFORMER + "multi_latent_attention", _define_missing_classes)
    after_import(_TRANSFORMER + "dot_product_attention", _take_head_sizes)


def _define_missing_classes(module: Any) -> None:
    for name in ("QuantizedTensor", "TELinear"):  # Megatron leaves these None, and calls isinstance.
        if not isinstance(getattr(module, name, type), type):
            setattr(module, name, type(name, (), {}))


def _take_head_sizes(module: Any) -> None:
    def build(original: Callable[..., None], self: Any, *arguments: Any, **options: Any) -> None:
        options.pop("k_channels", None)
        value_size = options.pop("v_channels", None)
        original(self, *arguments, **options)
        if value_size:
            self.hidden_size_per_partition = value_size * self.num_attention_heads_per_partition

    around(module.DotProductAttention, "__init__", build)


def _count_as_on_a_gpu(module: Any) -> None:
    """The all-to-all turns its counts into lists only if they are on a GPU."""

    def to_host(original: Callable[..., Any], tensor: Any, as_numpy: bool = False, **options: Any) -> Any:
        tensor = original(tensor, as_numpy=as_numpy, **options)
        return tensor.numpy() if as_numpy and torch.is_tensor(tensor) else tensor

    around(module, "maybe_move_tensor_to_cpu", to_host)


def _rotate_without_a_gpu(module: Any) -> None:
    """YaRN's frequencies are built inside `torch.device(0)`, unless they are asked for on the CPU."""

    def build(original: Callable[..., None], *arguments: Any, **options: Any) -> None:
        original(*arguments, **options | {"use_cpu_initialization": True})

    around(module.YarnRotaryEmbedding, "__init__", build)


def _route_evenly(module: Any) -> None:
    """Meta tensors hold no counts, so every expert gets the same number of tokens."""

    def even_counts(original: Callable[..., Any], self: Any, routing_map: torch.Tensor) -> Any:
        counts = original(self, routing_map)
        if self.drop_and_pad:
            return counts
        each = len(routing_map) * self.config.moe_router_topk // self.num_experts
        if getattr(self.config, "moe_router_padding_for_quantization", False):
            each += -each % module.get_align_size_for_quantization(self.config)
        experts = self.num_local_experts
        senders = self.ep_size * self.tp_size
        self.num_out_tokens = each * self.num_experts
        self.input_splits = self.output_splits = [each * experts] * self.ep_size
        from_each = each * experts * self.ep_size
        self.output_splits_tp = torch.full((self.tp_size,), from_each, device="cpu").numpy()
        self.num_global_tokens_per_local_expert = torch.full((senders, experts), each, device="cpu")
        return torch.full((experts,), each * senders, device="cpu")

    def even_share(original: Callable[..., Any], self: Any, tokens: torch.Tensor, *rest: Any) -> Any:
        """The all-gather dispatcher reads its counts, and then selects as many probabilities."""
        each, experts = len(tokens) * self.router_topk // self.config.num_moe_experts, self.num_local_experts
        with patch.multiple(
            torch.Tensor,
            cpu=lambda _: torch.full((experts,), each, device="cpu"),
            masked_select=lambda probs, _: probs.flatten()[: each * experts].clone(),
        ):
            return original(self, tokens, *rest)

    def even_selection(original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Runs `permute` with a selection of the expected size.

        Before megatron-core 0.17, the unfused permutation selects its tokens by a mask.
        """
        count = options.get("num_out_tokens")
        with patch.object(torch.Tensor, "masked_select", lambda x, _: x.flatten()[:count].clone()):
            return original(*arguments, **options)

    around(module, "permute", even_selection)
    around(module.MoEAlltoAllTokenDispatcher, "preprocess", even_counts)
    around(module.MoEAllGatherTokenDispatcher, "dispatch_postprocess", even_share)
