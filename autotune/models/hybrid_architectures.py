"""The readers of Hugging Face's hybrids: Nemotron's with Mamba, and Qwen's with gated DeltaNet."""

from autotune.errors import InputError
from autotune.models.architectures import qwen_experts, read_llama
from autotune.models.blocks.experts import hf_experts
from autotune.models.config_keys import ConfigKeys, Json
from autotune.models.presets import NEMOTRON_H, QWEN3_NEXT, SIGMOID_ROUTER

_LETTERS = {"mamba": "M", "linear_attention": "M", "attention": "*", "full_attention": "*"}
_LETTERS |= {"mlp": "-", "moe": "E"}
# Megatron has these values built in.
_MAMBA: Json = {"conv_kernel": 4, "chunk_size": 128, "use_conv_bias": True, "mamba_proj_bias": False}
_MAMBA |= {"mamba_hidden_act": "silu", "time_step_min": 0.001, "time_step_max": 0.1, "time_step_floor": 1e-4}


def nemotron_h(config: ConfigKeys) -> Json:
    pattern = _letters(config, "hybrid_override_pattern", "layers_block_type")
    if not pattern:
        raise KeyError("hybrid_override_pattern")
    if config.get("num_hidden_layers", len(pattern)) != len(pattern):
        raise InputError(f"Its pattern has {len(pattern)} layers, but num_hidden_layers says otherwise.")
    if config.get("mlp_hidden_act", "relu2") != "relu2":
        raise InputError(f"The activation {config['mlp_hidden_act']} is not modelled in a Nemotron-H.")
    for key, value in _MAMBA.items():
        config.expect(key, value)
    for key in ("attention_bias", "mlp_bias", "use_bias", "residual_in_fp32"):
        config.expect(key, False)
    config.expect("time_step_limit", [0, float("inf")], [0, {"__float__": "Infinity"}])
    # Its attention has no positions, and the heads alone set Mamba's width.
    config.ignore("rope_theta", "partial_rotary_factor", "expand", "time_step_rank", "auto_map")
    config.ignore(
        "use_mamba_kernels", "mamba_ssm_cache_dtype", "num_logits_to_keep", "rescale_prenorm_residual"
    )
    depths = config.get("num_nextn_predict_layers", 0)
    prediction = _letters(config, "mtp_hybrid_override_pattern", "mtp_layers_block_type")
    fields: Json = NEMOTRON_H | {
        "hybrid_layer_pattern": pattern,
        "num_layers": len(pattern),
        "hidden_size": config["hidden_size"],
        "ffn_hidden_size": config["intermediate_size"],
        "vocab_size": config["vocab_size"],
        "max_position_embeddings": config.get("max_position_embeddings"),
        "num_attention_heads": config["num_attention_heads"],
        "num_query_groups": config.get("num_key_value_heads", 8),
        "kv_channels": config.first("head_dim", "attention_head_dim") or 128,
        "share_embeddings_and_output_weights": config.get("tie_word_embeddings", False),
        "layernorm_epsilon": config.first("layer_norm_epsilon", "norm_eps", "rms_norm_eps") or 1e-5,
        "hidden_dropout": config.get("hidden_dropout", 0.0),
        "attention_dropout": config.get("attention_dropout", 0.0),
        "mamba": {
            "mamba_state_dim": config.get("ssm_state_size", 128),
            "mamba_head_dim": config.get("mamba_head_dim", 64),
            "mamba_num_groups": config.get("n_groups", 8),
            "mamba_num_heads": config.get("mamba_num_heads", 128),
        },
    }
    if depths:
        fields |= {"mtp_num_layers": depths, "mtp_hybrid_override_pattern": prediction or "*E"}
        fields["mtp_use_repeated_layer"] = True
    has_experts = "E" in pattern + fields.get("mtp_hybrid_override_pattern", "")
    if not has_experts:  # transformers saves its defaults for these even so
        config.ignore("n_routed_experts", "num_experts_per_tok", "moe_intermediate_size", "n_shared_experts")
        config.ignore("moe_shared_expert_intermediate_size", "routed_scaling_factor", "norm_topk_prob")
        config.ignore("n_group", "topk_group", "moe_latent_size")
    config.ignore("moe_shared_expert_overlap")  # a knob
    return fields | _nemotron_experts(config) if has_experts else fields


def _letters(config: ConfigKeys, as_text: str, as_list: str) -> str:
    text, kinds = config.get(as_text, ""), config.get(as_list, ())
    if unknown := set(kinds) - _LETTERS.keys():
        raise InputError(f"Its {as_list} has layers that are not modelled: {', '.join(sorted(unknown))}.")
    listed = "".join(_LETTERS[kind] for kind in kinds)
    if text and listed and text != listed:
        raise InputError(f"Its {as_text} and its {as_list} describe different layers.")
    return str(text or listed)


def _nemotron_experts(config: ConfigKeys) -> Json:
    config.expect("norm_topk_prob", True)
    config.expect("n_shared_experts", 1)
    groups, chosen = config.get("n_group", 1), config.get("topk_group", 1)
    experts = hf_experts(
        config,
        config["moe_intermediate_size"],
        1e-4,
        moe_shared_expert_intermediate_size=config["moe_shared_expert_intermediate_size"],
        moe_router_topk_scaling_factor=config.get("routed_scaling_factor"),
        moe_router_num_groups=groups if groups > 1 else None,
        moe_router_group_topk=chosen if groups > 1 else None,
        **SIGMOID_ROUTER,
    )
    latent = config.get("moe_latent_size")
    return experts | {"latent_moe": {"moe_latent_size": latent} if latent else None}


def qwen3_5(config: ConfigKeys) -> Json:
    """Reads the dense model. Its mixture of experts and Qwen3-Next have the same mixers."""
    fields, interval = read_llama(config), config.get("full_attention_interval", 4)
    pattern = [int((layer + 1) % interval != 0) for layer in range(fields["num_layers"])]
    kinds = config.get("layer_types", ())
    if unknown := set(kinds) - {"linear_attention", "full_attention"}:
        raise InputError(f"Its layer_types has layers that are not modelled: {', '.join(sorted(unknown))}.")
    listed = [int(kind == "linear_attention") for kind in kinds]
    config.expect("use_sliding_window", False)
    config.expect("mtp_use_dedicated_embeddings", False)
    config.ignore("mlp_only_layers")  # which only a mixture of experts reads
    config.ignore("mamba_ssm_dtype")  # of the state that generation keeps
    sizes = ("conv_kernel_dim", "key_head_dim", "value_head_dim", "num_key_heads", "num_value_heads")
    delta_net = {f"linear_{size}": config[f"linear_{size}"] for size in sizes}
    own = {
        "gdn": delta_net | {"linear_attention_freq": listed if listed and listed != pattern else interval},
        "mtp_num_layers": config.get("mtp_num_hidden_layers", 0),
        "details": fields["details"] | QWEN3_NEXT["details"],
    }
    if not config.get("attn_output_gate", True):
        own["gated_attention"] = None
    return fields | {key: QWEN3_NEXT[key] for key in ("qk_layernorm", "gated_attention")} | own


def qwen3_next(config: ConfigKeys) -> Json:
    experts = qwen_experts(config)
    experts["moe"]["moe_router_load_balancing_type"] = "global_aux_loss"
    return qwen3_5(config) | experts
