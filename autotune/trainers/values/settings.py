"""The settings that autotune reads, with their types and flags. Knobs and blocks declare their own."""

from typing import Any, NamedTuple

from autotune.knobs.config import KNOBS
from autotune.models.megatron import MEGATRON_SETTINGS
from autotune.trainers.values import Values

# Switches that stand for other settings. They win over those settings, wherever they are on the command line.
SHORTHANDS: dict[str, Values] = {
    "swiglu": {"gated_linear_unit": True, "activation_func": "silu"},
    "quick_geglu": {"gated_linear_unit": True, "activation_func": "quick_gelu"},
    "squared_relu": {"activation_func": "squared_relu"},
    "use_rotary_position_embeddings": {"position_embedding_type": "rope"},
    "use_rms_norm": {"normalization": "RMSNorm"},
    "no_tie_embed_logits": {"share_embeddings_and_output_weights": False},
    "fp8_hybrid": {"fp8": "hybrid"},
    "fp8_e4m3": {"fp8": "e4m3"},
    "recompute_activations": {"recompute_granularity": "selective"},
    "use_custom_fsdp": {"use_megatron_fsdp": True},
    "use_layer_wise_distributed_optimizer": {"use_distributed_optimizer": True},
    "moe_router_padding_for_fp8": {"moe_router_padding_for_quantization": True},
    "no_moe_grouped_gemm": {"moe_grouped_gemm": False},
    "disable_moe_grouped_gemm": {"moe_grouped_gemm": False},
    "enable_cuda_graph": {"cuda_graph_impl": "local"},
    "external_cuda_graph": {"cuda_graph_impl": "transformer_engine"},
}
# Fields of `TransformerConfig` that change what a run computes and that `Model` lacks, with their defaults.
CARRIED: Values = {
    **dict.fromkeys(("rotary_interleaved", "layernorm_zero_centered_gamma", "qk_l2_norm", "qk_clip"), False),
    **dict.fromkeys(("apply_residual_connection_post_layernorm", "fp32_residual_connection"), False),
    **dict.fromkeys(("moe_apply_probs_on_input", "mtp_detach_heads", "keep_mtp_in_bf16", "use_mup"), False),
    **dict.fromkeys(("first_last_layers_bf16", "fp8_output_proj", "init_method_xavier_uniform"), False),
    **dict.fromkeys(("no_rope_freq", "attn_logit_softcapping", "embedding_init_method_std"), None),
    **dict.fromkeys(("moe_z_loss_coeff", "moe_input_jitter_eps", "attention_latent_norm_epsilon"), None),
    **dict.fromkeys(("activation_func_tanh_clamp_scale", "activation_func_tanh_clamp_scale_linear"), None),
    **dict.fromkeys(("mup_base_hidden_size", "mup_base_head_dim", "moe_router_force_biased"), None),
    **dict.fromkeys(("mup_width_mult", "mup_embedding_mult", "mup_output_mult", "mup_attn_scale_power"), 1),
    **dict.fromkeys(("num_layers_at_start_in_bf16", "num_layers_at_end_in_bf16", "fp8_amax_history_len"), 1),
    **dict.fromkeys(("fp8_margin", "moe_num_hash_layers", "moe_router_quantile_balancing_ema"), 0),
    "fp8_amax_compute_algo": "most_recent",
    "fp8_wgrad": True,
    "dsa_indexer_scoring_relu": True,
    "dsa_indexer_k_norm_fp32": False,
    "qk_clip_alpha": 0.5,
    "qk_clip_threshold": 100,
    "moe_router_bias_update_rate": 1e-3,
    "moe_token_drop_policy": "probs",
    "mtp_loss_scaling_factor": 0.1,
    "rope_type": "yarn",  # only latent attention reads it
}
# The numbers in `OptimizerConfig` that change the update but not its cost.
UPDATE_NUMBERS = (
    *("lr", "min_lr", "weight_decay", "adam_beta1", "adam_beta2", "adam_eps", "clip_grad"),
    *("muon_momentum", "loss_scale", "initial_loss_scale"),
)
# The other settings that autotune reads, by kind. A size is a whole number above zero.
_OTHERS = {
    "flag": (
        *("bf16", "fp16", "grad_reduce_in_bf16", "deepspeed", "use_flash_attn", "muon_split_qkv"),
        *("group_query_attention", "use_rope_scaling", "bert_binary_head", "token_dropout"),
        *("is_hybrid_model", "checkpoint_activations", "moe_layer_recompute", *SHORTHANDS),
    ),
    "size": (
        *("seq_length", "global_batch_size", "eval_global_batch_size", "eval_micro_batch_size", "world_size"),
        *("padded_vocab_size", "num_key_value_heads", "num_layers_per_virtual_pipeline_stage"),
        "ddp_num_buckets",
    ),
    "count": ("zero_stage", "activations_checkpoint_num_layers", "save_params_interval"),
    "number": (*UPDATE_NUMBERS, "hybrid_attention_ratio", "hybrid_mlp_ratio"),
    "word": (
        *("optimizer", "muon_tp_mode", "fp8", "fp8_recipe", "fp4", "fp4_recipe", "glu_activation"),
        *("main_grads_dtype", "megatron_fsdp_main_grads_dtype", "activations_checkpoint_method"),
        *("tokenizer_type", "tokenizer_model", "vocab_file"),
        *("hybrid_override_pattern", "mtp_hybrid_override_pattern"),
    ),
    # Megatron takes more values for the last three than the knob or the block does.
    "words": (
        *("rampup_batch_size", "step_batch_size_schedule"),
        *("cp_comm_type", "moe_router_load_balancing_type", "moe_aux_loss_coeff"),
    ),
    "pattern": ("no_rope_freq",),
    "window": ("window_size",),
}
KINDS: dict[str, str] = {
    **{key: {bool: "flag", str: "word"}.get(type(default), "number") for key, default in CARRIED.items()},
    **{key: setting.kind for key, setting in MEGATRON_SETTINGS.items()},
    **{key: knob.kind if knob.kind in ("flag", "words", "counts") else "knob" for key, knob in KNOBS.items()},
    **{key: kind for kind, keys in _OTHERS.items() for key in keys},
}
DEFAULTS: Values = {
    **CARRIED,
    **{key: setting.default for key, setting in MEGATRON_SETTINGS.items()},
    **{key: knob.default for key, knob in KNOBS.items()},
    # Megatron-LM's defaults, which differ from the knobs'.
    "use_distributed_optimizer": False,
    "create_attention_mask_in_dataloader": True,
}


class Spelling(NamedTuple):
    """The flags that set one setting."""

    flag: str | None = None  # takes the value, or turns a switch on
    off: str | None = None  # turns a switch off
    aliases: tuple[str, ...] = ()  # other releases' and forks' names for `flag`, which yield to it
    rivals: tuple[str, ...] = ()  # flags that could override this one, so a change has to remove them

    @property
    def own(self) -> list[str]:
        return [flag for flag in (self.flag, self.off) if flag]

    def words(self, value: Any) -> tuple[str, ...]:
        """Returns the flag and its values, or nothing if the value is spelled by leaving the flag out."""
        flag = self.off if value is False else self.flag
        if flag is None or value is None:
            return ()
        if isinstance(value, bool):
            return (flag,)
        return (flag, *map(str, value)) if isinstance(value, tuple) else (flag, str(value))


# Megatron-LM derives these from other flags, or cannot set them at all.
_WITHOUT_FLAG = (
    *("gated_linear_unit", "activation_func", "num_tokentypes", "beta_fast", "beta_slow", "fp8_param"),
    *("fp4_param", "use_te_rng_tracker", "cpu_offloading", "cpu_offloading_activations"),
    "cpu_offloading_weights",
)
_EXCEPTIONS = {
    **dict.fromkeys(_WITHOUT_FLAG, Spelling()),
    # The model
    "num_layers": Spelling("--num-layers", aliases=("--encoder-num-layers",)),
    "ffn_hidden_size": Spelling("--ffn-hidden-size", aliases=("--intermediate-size",)),
    "num_key_value_heads": Spelling(
        "--num-key-value-heads", aliases=("--num-kv-heads", "--num-attention-heads-kv")
    ),
    "layernorm_epsilon": Spelling("--norm-epsilon", aliases=("--layernorm-epsilon",)),
    "layernorm_zero_centered_gamma": Spelling("--apply-layernorm-1p"),
    "add_bias_linear": Spelling(off="--disable-bias-linear"),
    "share_embeddings_and_output_weights": Spelling(off="--untie-embeddings-and-output-weights"),
    "experimental_attention_variant": Spelling(
        "--experimental-attention-variant", aliases=("--linear-attention-type",)
    ),
    "num_moe_experts": Spelling("--num-experts"),
    "seq_len_interpolation_factor": Spelling("--rotary-seq-len-interpolation-factor"),
    "yarn_correction_range_round_to_int": Spelling(
        "--yarn-correction-range-round-to-int", "--no-yarn-correction-range-round-to-int"
    ),
    "bert_binary_head": Spelling(off="--bert-no-binary-head"),
    "token_dropout": Spelling("--token-dropout", "--no-token-dropout"),
    "wide_residual_num_streams": Spelling("--wide-residual"),
    # The job
    "seq_length": Spelling("--seq-length", aliases=("--encoder-seq-length",)),
    "fp8": Spelling("--fp8-format"),
    "fp4": Spelling("--fp4-format"),
    "muon_split_qkv": Spelling(off="--muon-no-split-qkv"),
    "check_for_nan_in_loss_and_grad": Spelling(off="--no-check-for-nan-in-loss-and-grad"),
    "activations_checkpoint_num_layers": Spelling(
        "--activations-checkpoint-num-layers", aliases=("--checkpoint-num-layers",)
    ),
    # The knobs
    "tensor_model_parallel_size": Spelling("--tensor-model-parallel-size", rivals=("--model-parallel-size",)),
    "micro_batch_size": Spelling("--micro-batch-size", rivals=("--batch-size",)),
    "virtual_pipeline_model_parallel_size": Spelling(
        "--num-virtual-stages-per-pipeline-rank", rivals=("--num-layers-per-virtual-pipeline-stage",)
    ),
    "num_layers_in_first_pipeline_stage": Spelling("--decoder-first-pipeline-num-layers"),
    "num_layers_in_last_pipeline_stage": Spelling("--decoder-last-pipeline-num-layers"),
    "microbatch_group_size_per_vp_stage": Spelling("--microbatch-group-size-per-virtual-pipeline-stage"),
    "overlap_p2p_comm": Spelling(off="--no-overlap-p2p-communication"),
    "overlap_p2p_comm_warmup_flush": Spelling("--overlap-p2p-communication-warmup-flush"),
    "recompute_granularity": Spelling(
        "--recompute-granularity", rivals=("--checkpoint-activations", "--moe-layer-recompute")
    ),
    "recompute_method": Spelling("--recompute-method", rivals=("--activations-checkpoint-method",)),
    "recompute_num_layers": Spelling(
        "--recompute-num-layers", rivals=("--activations-checkpoint-num-layers", "--checkpoint-num-layers")
    ),
    "grad_reduce_in_fp32": Spelling(
        "--accumulate-allreduce-grads-in-fp32",
        "--grad-reduce-in-bf16",
        rivals=("--main-grads-dtype", "--megatron-fsdp-main-grads-dtype"),
    ),
    "bucket_size": Spelling("--ddp-bucket-size", rivals=("--ddp-num-buckets",)),
    "average_in_collective": Spelling("--ddp-average-in-collective"),
    "apply_rope_fusion": Spelling(off="--no-rope-fusion"),
    "moe_token_dispatcher_type": Spelling("--moe-token-dispatcher-type", rivals=("--moe-enable-deepep",)),
    "fp8_param_gather": Spelling("--fp8-param-gather", rivals=("--reuse-grad-buf-for-mxfp8-param-ag",)),
    "cuda_graph_modules": Spelling("--cuda-graph-modules", aliases=("--cuda-graph-scope",)),
}


def spelling_of(key: str) -> Spelling:
    """Megatron-LM makes a flag of a field's name, with `no-` in front for a switch that is on by default."""
    if key in _EXCEPTIONS:
        return _EXCEPTIONS[key]
    name = key.replace("_", "-")
    # A switch whose default is None is on wherever its kernel is installed.
    is_on = KINDS.get(key) == "flag" and DEFAULTS.get(key, False) is not False
    return Spelling(off=f"--no-{name}") if is_on else Spelling(f"--{name}")


def every_flag(*keys: str) -> list[str]:
    """Returns all the flags that can decide these settings."""
    shorthands = [name for name, meaning in SHORTHANDS.items() if meaning.keys() & keys]
    spellings = map(spelling_of, (*keys, *shorthands))
    return [flag for each in spellings for flag in (*each.own, *each.aliases, *each.rivals)]


# Each flag's setting. `--grad-reduce-in-bf16` ends up with its own, because only a bf16 run obeys it.
KEYS = {
    flag: key
    for key in (*_EXCEPTIONS, *(key for key in KINDS if key not in _EXCEPTIONS))
    for flag in (*spelling_of(key).own, *spelling_of(key).aliases)
}
