"""A reader for each Hugging Face `model_type`, which turns its config into a model's stored keys.

A reader accounts for every key that it knows. It copies the value, or expects the value that Megatron has
built in, or ignores a key that the architecture does not use. `ConfigKeys` reports all other keys.
"""

from collections.abc import Callable
from typing import Any

from autotune.errors import InputError
from autotune.models.blocks.attention import hf_window
from autotune.models.blocks.experts import hf_experts
from autotune.models.blocks.latent_attention import hf_latent_attention
from autotune.models.class_defaults import class_defaults
from autotune.models.config_keys import ConfigKeys, Json
from autotune.models.presets import GEMMA, GEMMA_EXTRAS, GPT_OSS, LLAMA, OLMO2, OLMOE
from autotune.models.rope import read_rope

# Megatron has one GELU. It is the tanh approximation where the bias is fused into it, and exact elsewhere.
_GELU = ("gelu", "gelu_new", "gelu_fast", "gelu_python", "gelu_pytorch_tanh")


def _shape(config: ConfigKeys) -> Json:
    layers = config["num_hidden_layers"]
    # Checked first, since readers build lists with an entry per layer.
    if isinstance(layers, int) and layers > 1024:
        raise InputError(f"num_layers: {layers:,} is more than the limit of 1024.")
    return {
        "num_layers": layers,
        "hidden_size": config["hidden_size"],
        "num_attention_heads": config["num_attention_heads"],
        "ffn_hidden_size": config["intermediate_size"],
        "vocab_size": config["vocab_size"],
        "max_position_embeddings": config.get("max_position_embeddings"),
    }


def _encoder(config: ConfigKeys) -> Json:
    positions = str(config.get("position_embedding_type", "absolute")).lower()
    if positions not in ("absolute", "rotary"):
        raise InputError(f"The position_embedding_type '{positions}' is not modelled.")
    config.ignore("hidden_act")
    key = "encoder_activation" if "encoder_activation" in config else "hidden_act"
    config.expect(key, *_GELU, "swiglu", "geglu")
    activation = str(config.get(key, "gelu")).lower()
    config.expect("is_decoder", False)
    config.expect("rope_theta", 10_000)  # Megatron's BERT takes no other base
    return _shape(config) | {
        "position_embedding_type": "rope" if positions == "rotary" else "learned_absolute",
        "share_embeddings_and_output_weights": config.get("tie_word_embeddings", True),
        "layernorm_epsilon": config.get("layer_norm_eps", 1e-12),
        "hidden_dropout": config.get("hidden_dropout_prob", 0.1),
        "attention_dropout": config.get("attention_probs_dropout_prob", 0.1),
        "gated_linear_unit": activation.endswith("glu"),
        "gate_activation": "gelu" if activation.endswith("geglu") else "silu",
    }


def _esm(config: ConfigKeys) -> Json:
    fields = _encoder(config)
    config.expect("emb_layer_norm_before", False)
    # Our token dropout would rescale the learned positions too.
    if fields["position_embedding_type"] != "rope":
        config.expect("token_dropout", False)
    return fields | {"family": "esm2", "details": {"token_dropout": config.get("token_dropout", False)}}


def _nv_esm(config: ConfigKeys) -> Json:
    # These choose among Transformer Engine's kernels and memory layouts.
    config.ignore("attn_input_format", "fuse_qkv_params", "qkv_weight_interleaved", "padded_vocab_size")
    config.ignore("micro_batch_size", "max_seq_length", "auto_map")
    config.expect("attn_mask_type", "padding")
    return _esm(config)


def _bert(config: ConfigKeys) -> Json:
    return _encoder(config) | {"family": "bert", "num_tokentypes": config.get("type_vocab_size", 2)}


def _gpt2(config: ConfigKeys) -> Json:
    dropout = config.get("resid_pdrop", 0.1)
    if config.get("embd_pdrop", 0.1) != dropout:  # Megatron has one dropout rate for both.
        config.reject("embd_pdrop" if "embd_pdrop" in config else "resid_pdrop")
    config.expect("activation_function", *_GELU)
    config.expect("scale_attn_weights", True)
    config.expect("scale_attn_by_inverse_layer_idx", False)
    config.ignore("n_ctx", "reorder_and_upcast_attn")  # the second changes only the rounding
    config.expect("n_special", 0)
    return {
        "family": "gpt",
        "num_layers": config["n_layer"],
        "hidden_size": config["n_embd"],
        "num_attention_heads": config["n_head"],
        "ffn_hidden_size": config.get("n_inner"),
        "vocab_size": config["vocab_size"],
        "position_embedding_type": "learned_absolute",
        "max_position_embeddings": config["n_positions"],
        "share_embeddings_and_output_weights": config.get("tie_word_embeddings", True),
        "layernorm_epsilon": config.get("layer_norm_epsilon", 1e-5),
        "hidden_dropout": dropout,
        "attention_dropout": config.get("attn_pdrop", 0.1),
    }


def read_llama(config: ConfigKeys, family: Json = LLAMA, biases_only_qkv: bool = False) -> Json:
    """With `biases_only_qkv`, the config's attention_bias leaves the attention's output without one."""
    tied, biased = family["share_embeddings_and_output_weights"], family["add_bias_linear"]
    defaults = class_defaults(str(config["model_type"]).lower())
    rope, details = read_rope(config, defaults)
    activations = _GELU if family.get("gate_activation") == "gelu" else ("silu", "swish")
    config.expect("hidden_act", *activations)
    config.expect("rope_interleaved", False)
    attention_bias, mlp_bias = config.get("attention_bias", biased), config.get("mlp_bias", biased)
    # Megatron has one switch for the attention's output and for the MLP.
    if attention_bias != mlp_bias and not biases_only_qkv:
        config.reject("attention_bias" if attention_bias != biased else "mlp_bias")
    return (family | _shape(config) | rope) | {
        "num_query_groups": config.get("num_key_value_heads"),
        "kv_channels": config.get("head_dim"),
        "share_embeddings_and_output_weights": config.get("tie_word_embeddings", tied),
        "layernorm_epsilon": config.get("rms_norm_eps", defaults["rms_norm_eps"]),
        "attention_dropout": config.get("attention_dropout", 0.0),
        "add_qkv_bias": attention_bias and not biased,
        "add_bias_linear": mlp_bias,
        "details": details,
    }


def _mistral(config: ConfigKeys) -> Json:
    return read_llama(config) | hf_window(config)


def _mixtral(config: ConfigKeys) -> Json:
    # Megatron's jitter reaches only the router's input, while Mixtral's reaches the experts' too.
    config.expect("router_jitter_noise", 0)
    return _mistral(config) | hf_experts(config, config["intermediate_size"])


def _phi3(config: ConfigKeys) -> Json:
    config.ignore("auto_map")  # transformers has adopted the code that was published with the model
    config.expect("resid_pdrop", 0)
    config.expect("embd_pdrop", 0)
    return _mistral(config)


def _qwen(config: ConfigKeys, has_window: Callable[[int, int], bool]) -> Json:
    """`has_window` takes a layer's number and `max_window_layers`, which each class uses in its own way."""
    fields, limit = read_llama(config), config.get("max_window_layers", 28)
    config.expect("use_mrope", False)
    return fields | hf_window(
        config, [int(has_window(layer, limit)) for layer in range(fields["num_layers"])]
    )


def qwen2(config: ConfigKeys) -> Json:
    return _qwen(config, lambda layer, limit: layer >= limit) | {"add_qkv_bias": config.get("qkv_bias", True)}


def _qwen2_moe(config: ConfigKeys) -> Json:
    fields = _qwen(config, lambda layer, limit: layer % 2 == 0 and layer < limit)
    return fields | qwen_experts(config) | {"add_qkv_bias": config.get("qkv_bias", True)}


def qwen3(config: ConfigKeys) -> Json:
    return _qwen(config, lambda layer, limit: layer >= limit) | {"qk_layernorm": True}


def qwen3_moe(config: ConfigKeys) -> Json:
    config.expect("use_qk_norm", True)
    config.expect("qkv_bias", False)
    return _qwen(config, lambda layer, limit: True) | qwen_experts(config) | {"qk_layernorm": True}


def layer_pattern(config: ConfigKeys, has_experts: Callable[[int], bool]) -> int | list[int]:
    pattern = [int(has_experts(layer)) for layer in range(config["num_hidden_layers"])]
    return 1 if all(pattern) else pattern


def qwen_experts(config: ConfigKeys) -> Json:
    step, dense = config.get("decoder_sparse_step", 1), config.get("mlp_only_layers", ())
    shared = config.get("shared_expert_intermediate_size") or None
    return hf_experts(
        config,
        config["moe_intermediate_size"],
        moe_layer_freq=layer_pattern(config, lambda layer: layer not in dense and (layer + 1) % step == 0),
        moe_shared_expert_intermediate_size=shared,
        moe_shared_expert_gate=shared is not None,
        moe_router_pre_softmax=not config.get("norm_topk_prob", False),
        moe_router_dtype="fp32",
    )


def _deepseek_router(config: ConfigKeys) -> Json:
    method, topk = config.get("topk_method", "greedy"), config["num_experts_per_tok"]
    score, normalises = config.get("scoring_func", "softmax"), config.get("norm_topk_prob", False)
    scale, groups, chosen = (
        config.get("routed_scaling_factor"),
        config.get("n_group", 1),
        config.get("topk_group"),
    )
    config.expect("scoring_func", "softmax", "sigmoid")
    # Megatron has an expert bias only under sigmoid scores, and it always normalises those.
    config.expect(
        "topk_method", "greedy", "group_limited_greedy", *(["noaux_tc"] if score == "sigmoid" else [])
    )
    if score == "sigmoid" and normalises != (topk > 1):
        config.reject("norm_topk_prob")
    if score == "softmax" and normalises and scale not in (None, 1):  # DeepSeek-V2 never does both.
        config.reject("norm_topk_prob")
    # A group's score is the sum of its best experts'. Megatron takes `topk // chosen` of them.
    grouped = method != "greedy" and groups > 1
    if grouped and chosen and chosen < groups and topk // chosen != (2 if method == "noaux_tc" else 1):
        config.reject("topk_method", "topk_group")
    return {
        "moe_router_score_function": "sigmoid" if score == "sigmoid" else "softmax",
        "moe_router_pre_softmax": score == "sigmoid" or not normalises,
        "moe_router_enable_expert_bias": method == "noaux_tc",
        "moe_router_load_balancing_type": "seq_aux_loss" if config.get("seq_aux", True) else "aux_loss",
        "moe_router_num_groups": groups if grouped else None,
        "moe_router_group_topk": chosen if grouped else None,
        "moe_router_topk_scaling_factor": scale,
    }


def deepseek_experts(config: ConfigKeys, aux_loss: float, **router: Any) -> Json:
    """Reads the experts and the multi-token prediction, which GLM has in common with DeepSeek."""
    first, step = config.get("first_k_dense_replace", 0), config.get("moe_layer_freq", 1)
    kinds, width = config.get("mlp_layer_types"), config["moe_intermediate_size"]
    if kinds and (set(kinds) - {"dense", "sparse"} or len(kinds) < config["num_hidden_layers"]):
        raise InputError("Its mlp_layer_types must be 'dense' or 'sparse' for each layer.")

    def has_experts(layer: int) -> bool:
        return bool(kinds[layer] == "sparse" if kinds else layer >= first and layer % step == 0)

    experts = hf_experts(
        config,
        width,
        moe_layer_freq=layer_pattern(config, has_experts),
        moe_shared_expert_intermediate_size=width * config.get("n_shared_experts", 0) or None,
        **_deepseek_router(config),
        **router,
    )
    coefficient = config.first("aux_loss_alpha", "router_aux_loss_coef")
    experts["moe"]["moe_aux_loss_coeff"] = aux_loss if coefficient is None else coefficient
    return experts | {"mtp_num_layers": config.first("num_nextn_predict_layers", "num_mtp_layers") or 0}


def _deepseek(config: ConfigKeys, aux_loss: float, **router: Any) -> Json:
    fields = read_llama(config)
    latent = hf_latent_attention(config, fields["details"])
    config.ignore("auto_map")  # DeepSeek's own code, which is what Megatron implements
    return fields | deepseek_experts(config, aux_loss, **router) | latent


def deepseek_v3(config: ConfigKeys) -> Json:
    return _deepseek(config, 1e-4, moe_router_dtype="fp32")


def _gemma(config: ConfigKeys) -> Json:
    fields = read_llama(config, GEMMA)
    config.expect("hidden_activation", *_GELU)
    config.expect("use_bidirectional_attention", False)
    config.expect("query_pre_attn_scalar", fields["kv_channels"])
    fields["details"]["unexpressed"] = GEMMA_EXTRAS
    return fields


def _gemma2(config: ConfigKeys) -> Json:
    config.expect("sliding_window_size", config.get("sliding_window"))
    return _gemma(config) | hf_window(config, 2) | {"norm_placement": "both"}


def _gemma3(config: ConfigKeys) -> Json:
    window = hf_window(config, config.first("sliding_window_pattern", "_sliding_window_pattern") or 6)
    return _gemma(config) | window | {"norm_placement": "both", "qk_layernorm": True}


def _gpt_oss(config: ConfigKeys) -> Json:
    config.expect("swiglu_alpha", 1.702)
    config.ignore("initial_context_length")  # OpenAI's own name for a value that the rope scaling repeats
    experts = hf_experts(config, config["intermediate_size"])
    # The published configs set a coefficient of 0.9, but the loss uses it only if this switch is on.
    if not config.get("output_router_logits"):
        experts["moe"] |= {"moe_aux_loss_coeff": 0, "moe_router_load_balancing_type": "none"}
    clamp = {"activation_func_clamp_value": config.get("swiglu_limit", 7.0)}
    return read_llama(config, GPT_OSS) | hf_window(config, 2) | experts | clamp


def _olmoe(config: ConfigKeys) -> Json:
    pre_softmax = not config.get("norm_topk_prob", False)
    experts = hf_experts(config, config["intermediate_size"], 0.01, moe_router_pre_softmax=pre_softmax)
    return read_llama(config, OLMOE) | experts


Reader = Callable[[ConfigKeys], Json]
# The first releases read these, so `first_reading.py` applies to them. `readers.py` adds the others.
FIRST_READERS: dict[str, Reader] = {
    "esm": _esm,
    "nv_esm": _nv_esm,
    "bert": _bert,
    "gpt2": _gpt2,
    "llama": read_llama,
    "mistral": _mistral,
    "mixtral": _mixtral,
    "qwen2": qwen2,
    "qwen2_moe": _qwen2_moe,
    "qwen3": qwen3,
    "qwen3_moe": qwen3_moe,
    "deepseek_v2": lambda config: _deepseek(config, 1e-3),
    "deepseek_v3": deepseek_v3,
    "kimi_k2": deepseek_v3,
    "gpt_oss": _gpt_oss,
    "gemma": _gemma,
    "gemma2": _gemma2,
    "gemma3_text": _gemma3,
    "phi3": _phi3,
    "olmo": lambda config: read_llama(config) | {"normalization": "LayerNorm", "norm_weights": False},
    "olmo2": lambda config: read_llama(config, OLMO2),
    "olmo3": lambda config: read_llama(config, OLMO2) | hf_window(config, 4),
    "olmoe": _olmoe,
}
