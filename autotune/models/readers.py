"""Lists the reader of every Hugging Face `model_type`, and has those that build on another family's."""

from autotune.errors import InputError
from autotune.models import hybrid_architectures
from autotune.models.architectures import (
    FIRST_READERS,
    Reader,
    deepseek_experts,
    deepseek_v3,
    layer_pattern,
    qwen2,
    qwen3,
    qwen3_moe,
    read_llama,
)
from autotune.models.blocks.attention import hf_window
from autotune.models.blocks.experts import hf_experts
from autotune.models.config_keys import ConfigKeys, Json
from autotune.models.presets import GLM5_INDEXER, INDEXER, LLAMA4_EXTRAS, SIGMOID_ROUTER

# A vision-language config's own model_type, and that of its language model.
LANGUAGE_MODELS = {
    **{kind: f"{kind}_text" for kind in ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe")},
    **{kind: f"{kind}_text" for kind in ("qwen3_5", "qwen3_5_moe", "llama4", "gemma3")},
    **{"mistral3": "mistral", "kimi_k25": "kimi_k2", "kimi_vl": "deepseek_v3"},
}
# Well-known architectures that are refused, each with the part that no block describes.
REFUSED = {
    "gpt_neox": "attention and an MLP that run side by side",
    "modernbert": "an encoder with sliding windows",
    "apertus": "the xIELU activation",
    "deepseek_v4": "compressed attention and several residual streams",
    "falcon_h1": "Mamba and attention side by side in one layer",
    "minimax": "lightning attention",
    **dict.fromkeys(("kimi_linear", "kimi_k3"), "Kimi's delta attention"),
    **dict.fromkeys(("mamba", "jamba", "falcon_mamba"), "Mamba-1 layers"),
}


def _sparse(config: ConfigKeys, usual: Json) -> Json:
    fields = deepseek_v3(config)
    config.ignore("head_dim")  # transformers sets it to the positional part's size
    if set(config.get("layer_types", ())) - {"indexed_attention", "deepseek_sparse_attention"}:
        raise InputError("Its layer_types has layers other than sparse attention, which are not modelled.")
    indexer = usual | {
        "dsa_indexer_n_heads": config["index_n_heads"],
        "dsa_indexer_head_dim": config["index_head_dim"],
        "dsa_indexer_topk": config["index_topk"],
    }
    interleaved = "dsa_indexer_rope_interleaved"
    indexer[interleaved] = config.get("indexer_rope_interleave", usual.get(interleaved, False))
    return fields | {"dsa": indexer | _shared_indexers(config, fields["num_layers"])}


def _shared_indexers(config: ConfigKeys, layers: int) -> Json:
    """A config may list the layers that have an indexer. Megatron takes only a period and an offset."""
    period, offset = config.get("index_topk_freq", 1), config.get("index_skip_topk_offset", 0)
    kinds = config.get("indexer_types") or config.get("index_topk_pattern") or ()
    own = [number for number, kind in enumerate(kinds[:layers], 1) if kind in ("full", "F")]

    def numbers() -> list[int]:
        return [number for number in range(1, layers + 1) if max(number - max(offset, 1), 0) % period == 0]

    if kinds and own != numbers():
        offset = sum(number == place for place, number in enumerate(own, 1))
        period = own[offset] - offset if own[offset:] else layers
        if own != numbers():
            raise InputError("Its indexers are not evenly spaced, which Megatron cannot express.")
    return {"dsa_indexer_topk_freq": period, "dsa_indexer_skip_topk_offset": offset}


def _glm4_moe(config: ConfigKeys) -> Json:
    fields = read_llama(config, biases_only_qkv=True) | deepseek_experts(
        config, 1e-3, moe_router_dtype="fp32"
    )
    return fields | {"qk_layernorm": config.get("use_qk_norm", False)}


def _glm4(config: ConfigKeys) -> Json:
    fields = read_llama(config, biases_only_qkv=True)
    fields["details"]["unexpressed"] = ("interleaved rotary positions",)
    return fields | {"norm_placement": "both"}


def _minimax_m2(config: ConfigKeys) -> Json:
    fields = read_llama(config)
    for key, value in (
        ("qk_norm_type", "per_layer"),
        ("use_routing_bias", True),
        ("scoring_func", "sigmoid"),
    ):
        config.expect(key, value)
    config.expect("shared_intermediate_size", 0)
    config.expect("router_jitter_noise", 0)
    if set(config.get("attn_type_list", ())) - {1}:
        raise InputError("Its attn_type_list has lightning attention, which is not modelled.")
    # Neither transformers nor Megatron-Bridge builds its multi-token prediction.
    config.ignore("use_mtp", "mtp_transformer_layers", "num_mtp_modules", "auto_map")
    if rotated := config.get("rotary_dim"):
        fields["rotary_percent"] = rotated / fields["kv_channels"]
    norms = dict.fromkeys(("qk_layernorm", "qk_layernorm_across_heads"), config.get("use_qk_norm", True))
    router: Json = SIGMOID_ROUTER | {"moe_router_load_balancing_type": "aux_loss"}
    return fields | norms | hf_experts(config, config["intermediate_size"], **router)


def _rotary_layers(config: ConfigKeys) -> int | list[int]:
    """Despite its name, the list has a 1 for each layer that does have rotary positions."""
    interval, listed = config.get("no_rope_layer_interval", 4), config.get("no_rope_layers")
    usual = [int((layer + 1) % interval != 0) for layer in range(config["num_hidden_layers"])]
    if listed and len(listed) < len(usual):
        raise InputError(f"Its no_rope_layers has {len(listed)} entries for {len(usual)} layers.")
    own = listed[: len(usual)] if listed else usual
    return interval if own == usual and len(usual) % interval == 0 else own


def _smollm3(config: ConfigKeys) -> Json:
    fields, rotary = read_llama(config), _rotary_layers(config)
    config.ignore("max_window_layers")
    lacking = rotary if isinstance(rotary, int) else [1 - has for has in rotary]
    fields["details"]["no_rope_freq"] = lacking
    pattern = (
        lacking if isinstance(lacking, list) else layer_pattern(config, lambda n: (n + 1) % lacking == 0)
    )
    return fields | hf_window(config, pattern)  # Only the layers without positions can have a window.


def _llama4(config: ConfigKeys) -> Json:
    fields, width = read_llama(config), config["intermediate_size"]
    step, listed = config.get("interleave_moe_layer_step", 1), config.get("moe_layers")
    pattern = layer_pattern(config, lambda n: (n + 1) % step == 0 if listed is None else n in listed)
    experts = hf_experts(
        config,
        width,
        moe_layer_freq=pattern,
        moe_shared_expert_intermediate_size=width,
        moe_router_score_function="sigmoid",
        moe_router_pre_softmax=True,
    )
    config.expect("router_jitter_noise", 0)
    config.ignore("for_llm_compressor")
    rotary, kinds = _rotary_layers(config), config.get("layer_types", ())
    if unknown := set(kinds) - {"chunked_attention", "full_attention"}:
        raise InputError(f"Its layer_types has layers that are not modelled: {', '.join(sorted(unknown))}.")
    chunked = {
        "attention_chunk_size": config.get("attention_chunk_size") or config["max_position_embeddings"],
        "nope_layer_interval": [int(kind == "chunked_attention") for kind in kinds] or rotary,
        "qk_l2_norm": config.get("use_qk_norm", True),
    }
    fields["details"]["unexpressed"] = LLAMA4_EXTRAS
    return (
        fields | experts | {"ffn_hidden_size": config["intermediate_size_mlp"], "chunked_attention": chunked}
    )


READERS: dict[str, Reader] = FIRST_READERS | {
    "qwen2_vl_text": qwen2,
    "qwen2_5_vl_text": qwen2,
    "qwen3_vl_text": qwen3,
    "qwen3_vl_moe_text": qwen3_moe,
    "qwen3_next": hybrid_architectures.qwen3_next,
    "qwen3_5_text": hybrid_architectures.qwen3_5,
    "qwen3_5_moe_text": hybrid_architectures.qwen3_next,
    "nemotron_h": hybrid_architectures.nemotron_h,
    "deepseek_v32": lambda config: _sparse(config, INDEXER),
    "glm_moe_dsa": lambda config: _sparse(config, GLM5_INDEXER),
    "glm4": _glm4,
    "glm4_moe": _glm4_moe,
    "glm4_moe_lite": deepseek_v3,
    "minimax_m2": _minimax_m2,
    "llama4_text": _llama4,
    "smollm3": _smollm3,
    "granite": read_llama,  # Its four multipliers cost nothing, and are reported as keys that no field holds.
}
