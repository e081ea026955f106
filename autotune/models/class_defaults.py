"""Describes what each config class of transformers takes for a key that the file leaves out.

Sizes such as `hidden_size` are not listed, since a file without them is more likely cut short than meant so.
"""

from autotune.models.config_keys import Json

_USUAL: Json = {"rope_theta": 10_000, "rms_norm_eps": 1e-6, "max_position_embeddings": 2048}
_MISTRAL: Json = {"num_key_value_heads": 8, "max_position_embeddings": 131072}
_QWEN: Json = {"use_sliding_window": False, "sliding_window": 4096, "max_position_embeddings": 32768}
_DEEPSEEK: Json = {"q_lora_rank": 1536}
_DEEPSEEK_V3 = _DEEPSEEK | {
    "n_shared_experts": 1,
    "first_k_dense_replace": 3,
    "n_group": 8,
    "topk_group": 4,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "max_position_embeddings": 4096,
}
_GEMMA2: Json = {"head_dim": 256, "num_key_value_heads": 4, "sliding_window": 4096}
_GEMMA2 |= {"query_pre_attn_scalar": 256, "max_position_embeddings": 8192}
_OLMO: Json = {"rms_norm_eps": 1e-5}
_GLM: Json = _DEEPSEEK_V3 | {"rms_norm_eps": 1e-5, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
_GLM_MOE = {key: value for key, value in _GLM.items() if key != "q_lora_rank"}
_HALF_ROTATED: Json = {"partial_rotary_factor": 0.5, "max_position_embeddings": 131072}
_QWEN3_5: Json = {"head_dim": 256, "partial_rotary_factor": 0.25, "max_position_embeddings": 32768}
# No layer of these has the dense MLP, whose width their configs may leave out.
_QWEN3_NEXT = _QWEN3_5 | {"num_key_value_heads": 2, "norm_topk_prob": True, "intermediate_size": 5632}
_QWEN3_NEXT |= {"shared_expert_intermediate_size": 512}
_QWEN_VL: Json = _QWEN | {"num_key_value_heads": 8, "rope_theta": 1_000_000, "rms_norm_eps": 1e-5}
_BY_TYPE: dict[str, Json] = {
    "qwen3_next": _QWEN3_NEXT,
    "qwen3_5_text": _QWEN3_5 | {"num_key_value_heads": 4},
    "qwen3_5_moe_text": _QWEN3_NEXT,
    "qwen2_vl_text": _QWEN_VL,
    "qwen2_5_vl_text": _QWEN_VL,
    "qwen3_vl_text": {"num_key_value_heads": 32, "head_dim": 128, "rope_theta": 500_000},
    "qwen3_vl_moe_text": {"num_key_value_heads": 16, "norm_topk_prob": True, "rope_theta": 500_000},
    "deepseek_v32": _DEEPSEEK_V3,
    "glm_moe_dsa": _GLM | {"q_lora_rank": 2048, "first_k_dense_replace": 3},
    "glm4_moe_lite": _GLM | {"q_lora_rank": 768, "routed_scaling_factor": 1.8},
    "glm4_moe": _GLM_MOE | _HALF_ROTATED | {"num_key_value_heads": 8, "routed_scaling_factor": 1.0},
    "glm4": _HALF_ROTATED
    | {"num_key_value_heads": 2, "head_dim": 128, "attention_bias": True, "rms_norm_eps": 1.5625e-7},
    "minimax_m2": {"num_key_value_heads": 8, "head_dim": 128, "rope_theta": 5_000_000},
    "llama4_text": {
        "num_key_value_heads": 8,
        "head_dim": 128,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500_000,
        "attention_chunk_size": 8192,
    },
    "smollm3": {
        "num_key_value_heads": 4,
        "tie_word_embeddings": True,
        "use_sliding_window": False,
        "rope_theta": 2_000_000,
    },
    "mistral": _MISTRAL | {"sliding_window": 4096},
    "mixtral": _MISTRAL | {"rope_theta": 1_000_000, "rms_norm_eps": 1e-5},
    "qwen2": _QWEN | {"num_key_value_heads": 32},
    "qwen2_moe": _QWEN | {"num_key_value_heads": 16, "shared_expert_intermediate_size": 5632},
    "qwen3": _QWEN | {"num_key_value_heads": 32, "head_dim": 128},
    "qwen3_moe": _QWEN | {"num_key_value_heads": 4},
    "deepseek_v2": _DEEPSEEK | {"n_shared_experts": 2, "topk_method": "greedy", "scoring_func": "softmax"},
    "deepseek_v3": _DEEPSEEK_V3,
    "kimi_k2": _DEEPSEEK_V3,
    "gpt_oss": {
        "num_key_value_heads": 8,
        "head_dim": 64,
        "sliding_window": 128,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150_000,
        "max_position_embeddings": 131072,
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 32,
            "original_max_position_embeddings": 4096,
            "truncate": False,
        },
    },
    "gemma": {"head_dim": 256, "num_key_value_heads": 16, "max_position_embeddings": 8192},
    "gemma2": _GEMMA2 | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
    "gemma3_text": _GEMMA2 | {"rope_theta": 1_000_000, "max_position_embeddings": 131072},
    "phi3": {"rms_norm_eps": 1e-5, "max_position_embeddings": 4096},
    "olmo": _OLMO,
    "olmo2": _OLMO,
    "olmo3": _OLMO | {"rope_theta": 500_000, "sliding_window": 4096},
    "olmoe": _OLMO | {"max_position_embeddings": 4096},
}
# These are not added to the config, because the base has several spellings and the length is only a limit.
_ONLY_FOR_ROPE = ("rope_theta", "max_position_embeddings")


def class_defaults(kind: str) -> Json:
    return _USUAL | _BY_TYPE.get(kind, {})


def with_defaults(written: Json, kind: str) -> Json:
    """Adds the class's defaults to a config. A null in the file stays null, as it does in transformers."""
    defaults = {key: value for key, value in _BY_TYPE.get(kind, {}).items() if key not in _ONLY_FOR_ROPE}
    heads = written.get("num_attention_heads")
    if isinstance(heads, int) and heads % defaults.get("num_key_value_heads", 1):
        # The default suits a wider model, and this one could not run with it.
        del defaults["num_key_value_heads"]
    if written.get("rope_scaling") or written.get("rope_parameters"):
        defaults.pop("rope_parameters", None)
    return defaults | written
