"""The layer spec: Transformer Engine's, or Megatron's local one with PyTorch's fused attention."""

import contextlib
import copy
import functools
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.transformer import ModuleSpec, TransformerConfig, multi_token_prediction
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.torch_norm import WrappedTorchNorm
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset

from ..errors import SetupError


def layer_spec(model: Any, kernels: Any, config: TransformerConfig, has_experts: bool) -> ModuleSpec:
    """Megatron's BERT and GPT specs differ only in their mask, and only the GPT one takes options."""
    options = {
        "qk_layernorm": model.qk_layernorm,
        "multi_latent_attention": config.multi_latent_attention,
        "num_experts": config.num_moe_experts if has_experts else None,
        "moe_grouped_gemm": config.moe_grouped_gemm and has_experts,
    }
    if kernels.transformer_engine:
        spec = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(**options)
    else:
        spec = gpt_layer_specs.get_gpt_layer_local_spec(**options, normalization=model.normalization)
        if kernels.attention != "unfused":
            spec.submodules.self_attention.submodules.core_attention = FusedAttention
    if model.masked_lm:
        spec.submodules.self_attention.params["attn_mask_type"] = AttnMaskType.padding
    allow_sequence_parallel_norms()
    return spec


def chunk_specs(model: Any, kernels: Any, config: TransformerConfig, vp_stage: int | None) -> dict[str, Any]:
    """Returns the model constructor's arguments for this chunk's layers and any multi-token prediction."""
    if getattr(config, "experimental_attention_variant", None):
        return _variant_specs(config, vp_stage)
    pattern = config.moe_layer_freq if config.num_moe_experts else [0] * config.num_layers
    if isinstance(pattern, int):
        pattern = [layer % pattern == 0 for layer in range(config.num_layers)]
    layers = [layer_spec(model, kernels, config, bool(has_experts)) for has_experts in pattern]
    specs = {"transformer_layer_spec": layers[0]}
    if len(set(pattern)) > 1:
        block = gpt_layer_specs.get_gpt_decoder_block_spec(
            config, kernels.transformer_engine, model.normalization, vp_stage=vp_stage
        )
        first = get_transformer_layer_offset(config, vp_stage)
        block.layer_specs = layers[first : first + len(block.layer_specs)]
        specs["transformer_layer_spec"] = block
    if config.mtp_num_layers:
        # Megatron 0.20 tests against classes that are mocks without Transformer Engine, and crashes.
        multi_token_prediction.is_inference_column_parallel_linear = lambda module: False
        specs["mtp_block_spec"] = gpt_layer_specs.get_gpt_mtp_block_spec(
            config, layers[-1], kernels.transformer_engine, vp_stage=vp_stage
        )
    return specs


def _variant_specs(config: TransformerConfig, vp_stage: int | None) -> dict[str, Any]:
    """Gated DeltaNet and sparse attention have specs of their own, which need Transformer Engine."""
    from megatron.core.models.gpt import experimental_attention_variant_module_specs as variants

    specs = {
        "transformer_layer_spec": variants.get_transformer_block_with_experimental_attention_variant_spec(
            config, vp_stage
        )
    }
    if config.mtp_num_layers:
        if not hasattr(variants, "get_transformer_layer_with_experimental_attention_variant_spec"):
            raise SetupError("This model's multi-token prediction needs megatron-core 0.19 or later.")
        last = variants.get_transformer_layer_with_experimental_attention_variant_spec(config)[-1]
        specs["mtp_block_spec"] = gpt_layer_specs.get_gpt_mtp_block_spec(
            config, last, True, vp_stage=vp_stage
        )
    return specs


class FusedAttention(torch.nn.Module):
    """Replaces Megatron's local attention, which stores the s x s scores, unless a config asks for that."""

    def __init__(
        self,
        config: TransformerConfig,
        attn_mask_type: AttnMaskType,
        softmax_scale: float | None = None,
        **_: Any,
    ) -> None:
        super().__init__()
        if config.context_parallel_size > 1:
            raise ValueError("Context parallelism is only supported by TEDotProductAttention.")
        self.dropout, self.scale = config.attention_dropout, softmax_scale
        self.causal = attn_mask_type == AttnMaskType.causal
        self.sequence_parallel = config.sequence_parallel

    def forward(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        mask: Any,
        *_: Any,
        packed_seq_params: Any = None,
        **__: Any,
    ) -> torch.Tensor:
        """Takes [s, b, heads, channels] and a mask, or packed documents as [tokens, heads, channels]."""
        if packed_seq_params is None:
            return self._attend(query, key, value, mask)
        lengths = [len(query)] if query.is_meta else packed_seq_params.cu_seqlens_q.diff().tolist()
        documents = zip(*(x[:, None].split(lengths) for x in (query, key, value)), strict=True)
        return torch.cat([self._attend(q, k, v, None) for q, k, v in documents])

    def _attend(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Any) -> torch.Tensor:
        """The mask is [b, 1, 1, s], and is true at padding."""
        dropout = self.dropout if self.training else 0.0
        # Each tensor-parallel rank drops its own heads' weights. Under sequence parallelism Megatron has
        # already switched to that rank's generator.
        own_generator = dropout and not self.sequence_parallel
        # Latent attention's values are narrower than its keys, and PyTorch would then keep the scores.
        width = value.size(-1)
        if width < key.size(-1):
            value = torch.nn.functional.pad(value, (0, key.size(-1) - width))
        with tensor_parallel.get_cuda_rng_tracker().fork() if own_generator else contextlib.nullcontext():
            context = torch.nn.functional.scaled_dot_product_attention(
                query.permute(1, 2, 0, 3),
                key.permute(1, 2, 0, 3),
                value.permute(1, 2, 0, 3),
                attn_mask=None if self.causal or mask is None else ~mask,
                dropout_p=dropout,
                is_causal=self.causal,
                scale=self.scale,
                enable_gqa=key.size(2) != query.size(2),
            )
        return context[..., :width].permute(2, 0, 1, 3).flatten(2)


@functools.cache
def allow_sequence_parallel_norms() -> None:
    """Megatron's fallback norm refuses sequence parallelism, but lacks only a mark on its parameters.

    The mark makes Megatron sum their gradients over the tensor group. The class is changed in place because
    the final norm and BERT's head build it whatever the spec says.
    """
    build = WrappedTorchNorm.__new__

    def build_marked(cls: type, config: TransformerConfig, *arguments: Any, **options: Any) -> Any:
        plain = copy.copy(config)
        plain.sequence_parallel = plain.persist_layer_norm = False
        norm = build(cls, plain, *arguments, **options)
        for parameter in norm.parameters():
            parameter.sequence_parallel = config.sequence_parallel
        return norm

    WrappedTorchNorm.__new__ = build_marked
