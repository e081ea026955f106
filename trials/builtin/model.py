"""Builds this rank's part of the model and wraps it for data parallelism, as Megatron-LM does."""

import contextlib
import inspect
from importlib.metadata import version
from typing import Any

import torch
from megatron.core import parallel_state, process_groups_config, tensor_parallel
from megatron.core.distributed import DistributedDataParallel
from megatron.core.enums import ModelType
from megatron.core.models.bert.bert_model import BertModel
from megatron.core.models.gpt import GPTModel
from megatron.core.optimizer import DistributedOptimizer
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module

from ..errors import SetupError
from ..readback import default_bucket_size
from .configs import MegatronConfigs
from .layers import chunk_specs
from .lora import add_adapters
from .weights import seed_weights


class _LocalBertModel(BertModel):
    def _sanity_check_attention_and_get_attn_mask_dimension(self) -> str:
        """Megatron assumes that any attention but its own is Transformer Engine's, and checks its version."""
        return "b11s"


def build_chunks(
    model: Any,
    seq_length: int,
    kernels: Any,
    config: TransformerConfig,
    device: torch.device,
    seed: int,
    lora: dict[str, Any] | None = None,
) -> list[Any]:
    """Returns one module for each virtual pipeline stage."""
    chunks = []
    interleaved = config.virtual_pipeline_model_parallel_size
    for vp_stage in range(interleaved) if interleaved else [None]:
        # Moving a parameter to the meta device would replace it, and lose Megatron's marks on it.
        with device if device.type == "meta" else contextlib.nullcontext():
            chunk = _build_chunk(model, seq_length, kernels, config, vp_stage)
        chunk.model_type = ModelType.encoder_or_decoder
        # Weights that were left on the meta device are made by FSDP, one module at a time.
        chunk._apply(lambda tensor: tensor if tensor.is_meta else tensor.to(device))
        seed_weights(chunk, model, seed)
        if lora:
            add_adapters(chunk, model, lora, device, seed)
        for parameter in chunk.parameters():
            tensor_parallel.set_defaults_if_not_set_tensor_model_parallel_attributes(parameter)
        if chunk.post_process:
            _hide_padded_vocabulary(chunk.output_layer, model.vocab_size)
        chunks.append(Float16Module(config, chunk))
    return chunks


def _build_chunk(
    model: Any, seq_length: int, kernels: Any, config: TransformerConfig, vp_stage: int | None
) -> Any:
    shared = {
        "config": config,
        "vocab_size": model.padded_vocab_size,
        "max_sequence_length": model.max_position_embeddings if model.learned_positions else seq_length,
        "pre_process": parallel_state.is_pipeline_first_stage(ignore_virtual=False, vp_stage=vp_stage),
        "post_process": parallel_state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=vp_stage),
        "share_embeddings_and_output_weights": model.share_embeddings_and_output_weights,
        "position_embedding_type": model.position_embedding_type,
        "rotary_percent": model.rotary_percent,
        "vp_stage": vp_stage,
    }
    # GPT takes it from megatron-core 0.15 on, and BERT from 0.16. Before that, each reads the global groups.
    if "pg_collection" in inspect.signature(BertModel if model.masked_lm else GPTModel).parameters:
        shared["pg_collection"] = process_groups_config.ProcessGroupCollection.use_mpu_process_groups()
    if pattern := getattr(model, "hybrid_layer_pattern", None):
        return _hybrid_model(pattern, rotary_base=model.rotary_base, **shared)
    shared |= chunk_specs(model, kernels, config, vp_stage)
    if not model.masked_lm:
        return GPTModel(
            **shared,
            rotary_base=model.rotary_base,
            rope_scaling=model.rope_scaling_factor is not None,
            rope_scaling_factor=model.rope_scaling_factor,
            seq_len_interpolation_factor=model.seq_len_interpolation_factor,
        )
    bert = BertModel if kernels.transformer_engine or kernels.attention == "unfused" else _LocalBertModel
    return bert(**shared, num_tokentypes=model.num_tokentypes, add_binary_head=False)


def _hybrid_model(pattern: str, **options: Any) -> Any:
    """The pattern has a letter for each layer, and may split them over the stages with bars."""
    try:
        from megatron.core.models.hybrid.hybrid_layer_specs import hybrid_stack_spec
        from megatron.core.models.hybrid.hybrid_model import HybridModel
    except ImportError:
        raise SetupError(
            f"The built-in trainer's hybrids need a newer megatron-core than {version('megatron-core')}. "
            "Your own script, given after `--`, works with the one that you have."
        ) from None
    return HybridModel(hybrid_stack_spec=hybrid_stack_spec, hybrid_layer_pattern=pattern, **options)


def _hide_padded_vocabulary(output_layer: torch.nn.Module, vocab_size: int) -> None:
    """The padding grows with tensor parallelism. Left in the softmax, it would change the loss."""

    def hide(module: Any, inputs: Any, outputs: Any) -> None:
        logits = outputs[0].data  # no need for autograd: a probability of zero has no gradient
        real = max(0, vocab_size - parallel_state.get_tensor_model_parallel_rank() * logits.size(-1))
        logits[..., real:].fill_(-1e4)

    output_layer.register_forward_hook(hide)


def wrap_in_ddp(chunks: list[Any], configs: MegatronConfigs) -> list[Any]:
    ddp = configs.ddp
    replicas = parallel_state.get_data_parallel_world_size(with_context_parallel=True)
    if ddp.overlap_grad_reduce and ddp.bucket_size is None:
        ddp.bucket_size = default_bucket_size(replicas)
    if ddp.use_megatron_fsdp:
        from megatron.core.distributed.fsdp.mcore_fsdp_adapter import FullyShardedDataParallel

        return [FullyShardedDataParallel(configs.transformer, ddp, chunk) for chunk in chunks]
    shards = replicas // ddp.num_distributed_optimizer_instances
    expert_shards = parallel_state.get_expert_data_parallel_world_size(partial_expert_data_parallel=True)
    # Newer releases want the buffers' layout from the optimizer that will shard them.
    plan_layout = getattr(DistributedOptimizer, "compute_full_param_layout", None)
    if configs.optimizer.optimizer == "muon":
        from megatron.core.optimizer import layer_wise_optimizer

        layer_wise_optimizer.tag_params_for_buffer_routing(chunks)
        plan_layout = layer_wise_optimizer.LayerWiseDistributedOptimizer.compute_full_param_layout

    wrapped = []
    for index, chunk in enumerate(chunks):
        options: dict[str, Any] = {"disable_bucketing": index > 0}
        if plan_layout and ddp.use_distributed_optimizer:
            bucketed = index == 0 and parallel_state.get_pipeline_model_parallel_rank() == 0
            size = ddp.bucket_size if bucketed else None
            trainable = [weight for weight in chunk.parameters() if weight.requires_grad]
            options["full_param_layout"] = plan_layout(trainable, size, shards, ddp, expert_shards)
        wrapped.append(DistributedDataParallel(configs.transformer, ddp, chunk, **options))
    return wrapped
