"""Named models, each with the sequence length and global batch that it is usually trained at."""

from typing import Any, NamedTuple

from autotune.models.model import Model


class Preset(NamedTuple):
    model: Model
    seq_length: int
    global_batch_size: int


LLAMA: dict[str, Any] = {
    "family": "llama",
    "gated_linear_unit": True,
    "normalization": "RMSNorm",
    "add_bias_linear": False,
    "share_embeddings_and_output_weights": False,
}
_LEARNED = {"position_embedding_type": "learned_absolute", "hidden_dropout": 0.1, "attention_dropout": 0.1}
_ESM2 = {"family": "esm2", "vocab_size": 33, "details": {"token_dropout": True}}
_BERT = _LEARNED | {"family": "bert", "vocab_size": 30522, "max_position_embeddings": 512}
_BERT |= {"num_tokentypes": 2, "layernorm_epsilon": 1e-12}
_GPT2 = _LEARNED | {"family": "gpt", "vocab_size": 50257, "max_position_embeddings": 1024}
_GPT3 = _GPT2 | {"max_position_embeddings": 2048}
_LLAMA2 = LLAMA | {"vocab_size": 32000}
_LLAMA3 = LLAMA | {"vocab_size": 128256, "num_query_groups": 8, "rotary_base": 500_000}
# The 405B was released only as Llama 3.1, and the 1B and 3B only as Llama 3.2.
_LLAMA31 = _LLAMA3 | {"details": {"rope_scaling_factor": 8}}
_LLAMA32 = _LLAMA3 | {"share_embeddings_and_output_weights": True, "details": {"rope_scaling_factor": 32}}
_MISTRAL = LLAMA | {"vocab_size": 32000, "num_query_groups": 8}
_MIXTRAL = _MISTRAL | {"rotary_base": 1_000_000}
_QWEN = LLAMA | {"vocab_size": 151936, "rotary_base": 1_000_000, "layernorm_epsilon": 1e-6}
_QWEN2 = _QWEN | {"vocab_size": 152064, "num_query_groups": 8, "add_qkv_bias": True}
_QWEN3 = _QWEN | {"num_query_groups": 8, "kv_channels": 128, "qk_layernorm": True}
_TIED = {"share_embeddings_and_output_weights": True}
_QWEN2_SMALL = _QWEN2 | _TIED | {"vocab_size": 151936, "num_query_groups": 2}
GEMMA_EXTRAS = ("embeddings scaled by the root of the hidden size", "norm weights centred on zero")
GEMMA = LLAMA | _TIED | {"gate_activation": "gelu", "layernorm_epsilon": 1e-6}
GEMMA |= {"details": {"unexpressed": GEMMA_EXTRAS}}
_GEMMA2 = GEMMA | {"vocab_size": 256000, "norm_placement": "both"}
_GEMMA2 |= {"window_size": 4095, "window_attn_skip_freq": 2}
_GEMMA3 = _GEMMA2 | {"vocab_size": 262208, "qk_layernorm": True, "rotary_base": 1_000_000}
_GEMMA3 |= {"window_size": 1023, "window_attn_skip_freq": 6}
_PHI3 = LLAMA | {"vocab_size": 32064, "window_size": 2046}
OLMO2 = LLAMA | {"norm_placement": "after", "qk_layernorm": True, "qk_layernorm_across_heads": True}
_OLMO2 = OLMO2 | {"vocab_size": 100352, "rotary_base": 500_000, "layernorm_epsilon": 1e-6}
GPT_OSS = LLAMA | {"add_bias_linear": True, "softmax_type": "learnable", "gate_activation": "quick_gelu"}
GPT_OSS |= {"glu_linear_offset": 1.0, "activation_func_clamp_value": 7.0}
_GPT_OSS = GPT_OSS | {"vocab_size": 201088, "num_query_groups": 8, "kv_channels": 64, "rotary_base": 150_000}
_GPT_OSS |= {"window_size": 127, "window_attn_skip_freq": 2, "position_embedding_type": "yarn"}
_GPT_OSS |= {"details": {"yarn_rotary_scaling_factor": 32, "yarn_correction_range_round_to_int": False}}


def _experts(count: int, topk: int, width: int, **router: Any) -> dict[str, Any]:
    return {"moe": {"num_moe_experts": count, "moe_router_topk": topk, "moe_ffn_hidden_size": width} | router}


_MIXTRAL_7B = _MIXTRAL | _experts(8, 2, 14336, moe_aux_loss_coeff=0.02)
_MIXTRAL_22B = _MIXTRAL | _experts(8, 2, 16384, moe_aux_loss_coeff=1e-3)
_GPT_OSS_ROUTER: dict[str, Any] = {"moe_router_load_balancing_type": "none"}
OLMOE = OLMO2 | {"norm_placement": "before", "vocab_size": 50304}
_OLMOE = OLMOE | _experts(64, 8, 1024, moe_aux_loss_coeff=0.01, moe_router_pre_softmax=True)
_QWEN3_ROUTER = {"moe_aux_loss_coeff": 1e-3, "moe_router_dtype": "fp32"}
_QWEN3_30B = _QWEN3 | {"num_query_groups": 4} | _experts(128, 8, 768, **_QWEN3_ROUTER)
_QWEN3_235B = _QWEN3_30B | _experts(128, 8, 1536, **_QWEN3_ROUTER)
_DEEPSEEK_V3 = LLAMA | {
    "vocab_size": 129280,
    "layernorm_epsilon": 1e-6,
    "qk_layernorm": True,
    "mtp_num_layers": 1,
    "kv_channels": 128,
    "mla": {"q_lora_rank": 1536, "kv_lora_rank": 512, "rotary_scaling_factor": 40, "mscale_all_dim": 1},
    "moe": {
        "num_moe_experts": 256,
        "moe_router_topk": 8,
        "moe_ffn_hidden_size": 2048,
        "moe_layer_freq": (0,) * 3 + (1,) * 58,
        "moe_shared_expert_intermediate_size": 2048,
        "moe_router_num_groups": 8,
        "moe_router_group_topk": 4,
        "moe_router_topk_scaling_factor": 2.5,
        "moe_router_score_function": "sigmoid",
        "moe_router_pre_softmax": True,
        "moe_router_enable_expert_bias": True,
        "moe_router_load_balancing_type": "seq_aux_loss",
        "moe_aux_loss_coeff": 1e-4,
        "moe_router_dtype": "fp32",
    },
}

SIGMOID_ROUTER: dict[str, Any] = {
    "moe_router_score_function": "sigmoid",
    "moe_router_enable_expert_bias": True,
    "moe_router_load_balancing_type": "seq_aux_loss",
    "moe_router_dtype": "fp32",
}
# No config says how the indexer is trained or run. These are the choices of Megatron-Bridge's GLM-5 recipes.
INDEXER: dict[str, Any] = {"dsa_indexer_loss_coeff": 1e-3, "dsa_indexer_use_sparse_loss": True}
INDEXER |= {"dsa_kernel_backend": "cudnn", "dsa_indexer_k_norm_epsilon": 1e-6}
GLM5_INDEXER = INDEXER | {"dsa_indexer_rope_interleaved": True, "dsa_indexer_rotate_activation": False}
_INDEX = {"dsa_indexer_head_dim": 128, "dsa_indexer_topk": 2048}
_DEEPSEEK_V32 = _DEEPSEEK_V3 | {"dsa": INDEXER | _INDEX | {"dsa_indexer_n_heads": 64}}


def _glm_experts(count: int, width: int, dense: int, sparse: int, **router: Any) -> dict[str, Any]:
    own = {"moe_layer_freq": (0,) * dense + (1,) * sparse, "moe_shared_expert_intermediate_size": width}
    own |= {"moe_router_pre_softmax": True, "moe_aux_loss_coeff": 1e-3}
    return _experts(count, 8, width, **SIGMOID_ROUTER | own | router) | {"mtp_num_layers": 1}


_GLM45 = LLAMA | {"vocab_size": 151552, "num_query_groups": 8, "kv_channels": 128, "add_qkv_bias": True}
_GLM45 |= {"rotary_percent": 0.5, "rotary_base": 1_000_000}
_GLM45_AIR = _GLM45 | _glm_experts(128, 1408, 1, 45, moe_router_topk_scaling_factor=1.0)
_GLM45 |= _glm_experts(160, 1536, 3, 89, moe_router_topk_scaling_factor=2.5) | {"qk_layernorm": True}
_GLM5 = LLAMA | {"vocab_size": 154880, "qk_layernorm": True, "kv_channels": 256, "rotary_base": 1_000_000}
_GLM5 |= _glm_experts(256, 2048, 3, 75, moe_router_topk_scaling_factor=2.5, moe_aux_loss_coeff=1e-4)
_GLM5 |= {"mla": {"q_lora_rank": 2048, "kv_lora_rank": 512, "qk_head_dim": 192, "v_head_dim": 256}}
_GLM5 |= {"dsa": GLM5_INDEXER | _INDEX | {"dsa_indexer_n_heads": 32}}
_MINIMAX_M2 = OLMOE | {"vocab_size": 200064, "num_query_groups": 8, "kv_channels": 128, "rotary_percent": 0.5}
_MINIMAX_M2 |= {"rotary_base": 5_000_000, "layernorm_epsilon": 1e-6}
_MINIMAX_ROUTER = SIGMOID_ROUTER | {"moe_router_load_balancing_type": "aux_loss", "moe_aux_loss_coeff": 1e-3}
_MINIMAX_M2 |= _experts(256, 8, 1536, **_MINIMAX_ROUTER)
LLAMA4_EXTRAS = (
    "router weights on the experts' inputs",
    "attention temperatures that grow with the position",
)
_LLAMA4_ROUTER: dict[str, Any] = {"moe_router_score_function": "sigmoid", "moe_router_pre_softmax": True}
_LLAMA4_ROUTER |= {"moe_shared_expert_intermediate_size": 8192, "moe_aux_loss_coeff": 1e-3}
_CHUNKS = {"attention_chunk_size": 8192, "nope_layer_interval": 4}
_LLAMA4 = _LLAMA3 | {"vocab_size": 202048, "details": {"unexpressed": LLAMA4_EXTRAS, "text_only": True}}
_SCOUT = (
    _LLAMA4 | _experts(16, 1, 8192, **_LLAMA4_ROUTER) | {"chunked_attention": _CHUNKS | {"qk_l2_norm": True}}
)
_MAVERICK = _LLAMA4 | _experts(128, 1, 8192, moe_layer_freq=(0, 1) * 24, **_LLAMA4_ROUTER)
_MAVERICK |= {"chunked_attention": _CHUNKS}

QWEN3_NEXT: dict[str, Any] = _QWEN3 | {
    "num_query_groups": 2,
    "kv_channels": 256,
    "rotary_base": 10_000_000,
    "rotary_percent": 0.25,
    "gated_attention": {"attention_output_gate": True},
    "gdn": {"linear_attention_freq": 4},
    "details": {"layernorm_zero_centered_gamma": True},
}
_NEXT_ROUTER = _QWEN3_ROUTER | {"moe_router_load_balancing_type": "global_aux_loss"}
_NEXT_ROUTER |= {"moe_shared_expert_intermediate_size": 512, "moe_shared_expert_gate": True}
_QWEN35 = QWEN3_NEXT | {"vocab_size": 248320, "mtp_num_layers": 1}
_QWEN35 |= {"details": QWEN3_NEXT["details"] | {"text_only": True}}
_QWEN35_27B = _QWEN35 | {"num_query_groups": 4, "gdn": QWEN3_NEXT["gdn"] | {"linear_num_value_heads": 48}}

NEMOTRON_H = LLAMA | {"family": "gpt", "gated_linear_unit": False, "squared_relu": True}
NEMOTRON_H |= {"position_embedding_type": "none"}


def _nemotron(pattern: str, groups: int, **mamba: int) -> dict[str, Any]:
    shape = {"vocab_size": 131072, "num_query_groups": groups, "kv_channels": 128}
    return NEMOTRON_H | shape | {"hybrid_layer_pattern": pattern, "mamba": mamba}


def _nemotron_experts(count: int, topk: int, width: int, scale: float) -> dict[str, Any]:
    own = {"moe_shared_expert_intermediate_size": 2 * width, "moe_router_topk_scaling_factor": scale}
    return _experts(count, topk, width, moe_aux_loss_coeff=1e-4, **SIGMOID_ROUTER | own)


_H_8B = _nemotron("M-M-M-M*-" + "M-M-M-M-M*-" * 3 + "M-" * 5, 8, mamba_num_heads=128)
_H_56B = _nemotron("M-M-M-M*-" + "M-M-M-M-M*-" * 9 + "M-" * 5, 8, mamba_num_heads=256, mamba_state_dim=256)
_NANO = _nemotron("MEMEM*E" * 5 + "MEMEMEM*E" + "ME" * 4, 2, mamba_num_heads=64)
_NANO |= _nemotron_experts(128, 6, 1856, 2.5)
_SUPER = _nemotron("MEMEMEM*E" * 3 + "MEMEMEMEM*E" * 4 + "MEMEMEM*E" + "ME" * 4, 2, mamba_num_heads=128)
_SUPER |= _nemotron_experts(512, 22, 2688, 5.0) | {"latent_moe": {"moe_latent_size": 1024}}
_SUPER |= {"mtp_num_layers": 2, "mtp_hybrid_override_pattern": "*E", "mtp_use_repeated_layer": True}

# name: shared settings, layers, hidden, heads, FFN, sequence length, global batch
PRESETS: dict[str, tuple[dict[str, Any], int, int, int, int, int, int]] = {
    "esm2-8m": (_ESM2, 6, 320, 20, 1280, 1024, 2048),
    "esm2-35m": (_ESM2, 12, 480, 20, 1920, 1024, 2048),
    "esm2-150m": (_ESM2, 30, 640, 20, 2560, 1024, 2048),
    "esm2-650m": (_ESM2, 33, 1280, 20, 5120, 1024, 2048),
    "esm2-3b": (_ESM2, 36, 2560, 40, 10240, 1024, 2048),
    "esm2-15b": (_ESM2, 48, 5120, 40, 20480, 1024, 2048),
    "bert-base": (_BERT, 12, 768, 12, 3072, 512, 256),
    "bert-large": (_BERT, 24, 1024, 16, 4096, 512, 256),
    "gpt2": (_GPT2, 12, 768, 12, 3072, 1024, 512),
    "gpt2-medium": (_GPT2, 24, 1024, 16, 4096, 1024, 512),
    "gpt2-large": (_GPT2, 36, 1280, 20, 5120, 1024, 512),
    "gpt2-xl": (_GPT2, 48, 1600, 25, 6400, 1024, 512),
    "gpt3-2.7b": (_GPT3, 32, 2560, 32, 10240, 2048, 512),
    "gpt3-6.7b": (_GPT3, 32, 4096, 32, 16384, 2048, 1024),
    "gpt3-13b": (_GPT3, 40, 5120, 40, 20480, 2048, 1024),
    "gpt3-175b": (_GPT3, 96, 12288, 96, 49152, 2048, 1536),
    "llama2-7b": (_LLAMA2, 32, 4096, 32, 11008, 4096, 1024),
    "llama2-13b": (_LLAMA2, 40, 5120, 40, 13824, 4096, 1024),
    "llama2-70b": (_LLAMA2 | {"num_query_groups": 8}, 80, 8192, 64, 28672, 4096, 1024),
    "llama3-1b": (_LLAMA32, 16, 2048, 32, 8192, 8192, 512),
    "llama3-3b": (_LLAMA32, 28, 3072, 24, 8192, 8192, 512),
    "llama3-8b": (_LLAMA3, 32, 4096, 32, 14336, 8192, 512),
    "llama3-70b": (_LLAMA3, 80, 8192, 64, 28672, 8192, 512),
    "llama3-405b": (_LLAMA31, 126, 16384, 128, 53248, 8192, 2048),
    "llama3.1-8b": (_LLAMA31, 32, 4096, 32, 14336, 8192, 512),
    "llama3.1-70b": (_LLAMA31, 80, 8192, 64, 28672, 8192, 512),
    "mistral-7b": (_MISTRAL | {"window_size": 4095}, 32, 4096, 32, 14336, 8192, 512),
    "mixtral-8x7b": (_MIXTRAL_7B, 32, 4096, 32, 14336, 4096, 256),
    "mixtral-8x22b": (_MIXTRAL_22B, 56, 6144, 48, 16384, 4096, 256),
    "qwen2.5-0.5b": (_QWEN2_SMALL, 24, 896, 14, 4864, 4096, 1024),
    "qwen2.5-7b": (_QWEN2 | {"num_query_groups": 4}, 28, 3584, 28, 18944, 4096, 1024),
    "qwen2.5-14b": (_QWEN2, 48, 5120, 40, 13824, 4096, 1024),
    "qwen2.5-32b": (_QWEN2, 64, 5120, 40, 27648, 4096, 1024),
    "qwen2.5-72b": (_QWEN2, 80, 8192, 64, 29568, 4096, 1024),
    "qwen3-0.6b": (_QWEN3 | _TIED, 28, 1024, 16, 3072, 4096, 1024),
    "qwen3-4b": (_QWEN3 | _TIED, 36, 2560, 32, 9728, 4096, 1024),
    "qwen3-8b": (_QWEN3, 36, 4096, 32, 12288, 4096, 1024),
    "qwen3-14b": (_QWEN3, 40, 5120, 40, 17408, 4096, 1024),
    "qwen3-32b": (_QWEN3, 64, 5120, 64, 25600, 4096, 1024),
    "qwen3-30b-a3b": (_QWEN3_30B, 48, 2048, 32, 6144, 4096, 1024),
    "qwen3-235b-a22b": (_QWEN3_235B, 94, 4096, 64, 12288, 4096, 2048),
    "deepseek-v3": (_DEEPSEEK_V3, 61, 7168, 128, 18432, 4096, 8192),
    "deepseek-v3.2": (_DEEPSEEK_V32, 61, 7168, 128, 18432, 4096, 8192),
    "qwen3-next-80b-a3b": (
        QWEN3_NEXT | _experts(512, 10, 512, **_NEXT_ROUTER),
        48,
        2048,
        16,
        5120,
        4096,
        1024,
    ),
    "qwen3.5-27b": (_QWEN35_27B, 64, 5120, 24, 17408, 4096, 1024),
    "qwen3.5-35b-a3b": (_QWEN35 | _experts(256, 8, 512, **_NEXT_ROUTER), 40, 2048, 16, 5632, 4096, 1024),
    "nemotron-h-8b": (_H_8B, 52, 4096, 32, 21504, 8192, 768),
    "nemotron-h-56b": (_H_56B, 118, 8192, 64, 32768, 8192, 768),
    "nemotron-3-nano": (_NANO, 52, 2688, 32, 1856, 8192, 512),
    "nemotron-3-super": (_SUPER, 88, 4096, 32, 2688, 8192, 512),
    "glm-4.5-air": (_GLM45_AIR, 46, 4096, 96, 10944, 4096, 2048),
    "glm-4.5": (_GLM45, 92, 5120, 96, 12288, 4096, 2048),
    "glm-5": (_GLM5, 78, 6144, 64, 12288, 4096, 2048),
    "minimax-m2": (_MINIMAX_M2, 62, 3072, 48, 1536, 4096, 2048),
    "llama4-scout": (_SCOUT, 48, 5120, 40, 16384, 8192, 1024),
    "llama4-maverick": (_MAVERICK, 48, 5120, 40, 16384, 8192, 1024),
    "gpt-oss-20b": (_GPT_OSS | _experts(32, 4, 2880, **_GPT_OSS_ROUTER), 24, 2880, 64, 2880, 4096, 512),
    "gpt-oss-120b": (_GPT_OSS | _experts(128, 4, 2880, **_GPT_OSS_ROUTER), 36, 2880, 64, 2880, 4096, 1280),
    "gemma-7b": (GEMMA | {"vocab_size": 256000, "kv_channels": 256}, 28, 3072, 16, 24576, 8192, 512),
    "gemma2-9b": (_GEMMA2 | {"num_query_groups": 8, "kv_channels": 256}, 42, 3584, 16, 14336, 8192, 512),
    "gemma2-27b": (_GEMMA2 | {"num_query_groups": 16, "kv_channels": 128}, 46, 4608, 32, 36864, 8192, 512),
    "gemma3-12b": (_GEMMA3 | {"num_query_groups": 8, "kv_channels": 256}, 48, 3840, 16, 15360, 8192, 512),
    "gemma3-27b": (_GEMMA3 | {"num_query_groups": 16, "kv_channels": 128}, 62, 5376, 32, 21504, 8192, 512),
    "phi3-mini": (_PHI3, 32, 3072, 32, 8192, 4096, 1024),
    "phi3-medium": (_PHI3 | {"num_query_groups": 10}, 40, 5120, 40, 17920, 4096, 1024),
    "olmo2-7b": (_OLMO2, 32, 4096, 32, 11008, 4096, 1024),
    "olmo2-13b": (_OLMO2, 40, 5120, 40, 13824, 4096, 2048),
    "olmoe-1b-7b": (_OLMOE, 16, 2048, 16, 1024, 4096, 1024),
}


def preset(name: str) -> Preset:
    shared, layers, hidden, heads, ffn, seq_length, global_batch_size = PRESETS[name]
    shape = {
        "num_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "ffn_hidden_size": ffn,
    }
    return Preset(Model.parse(shared | shape | {"name": name}), seq_length, global_batch_size)
