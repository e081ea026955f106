"""Tiny models with the blocks that only Transformer Engine's layers have."""

from autotune.models.presets import LLAMA

TINY = LLAMA | {"num_layers": 4, "ffn_hidden_size": 128, "vocab_size": 250, "seq_length": 64}
MAMBA = {"mamba_state_dim": 16, "mamba_head_dim": 16, "mamba_num_groups": 2, "mamba_num_heads": 8}
DELTA_NET = {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
DELTA_NET |= {"linear_num_key_heads": 4, "linear_num_value_heads": 8}
LATENT = {
    "q_lora_rank": 32,
    "kv_lora_rank": 16,
    "qk_head_dim": 16,
    "qk_pos_emb_head_dim": 8,
    "v_head_dim": 16,
}
INDEXER = {"dsa_indexer_n_heads": 4, "dsa_indexer_head_dim": 16, "dsa_indexer_topk": 64}
INDEXER |= {"dsa_indexer_loss_coeff": 0.01, "dsa_kernel_backend": "cudnn", "dsa_indexer_topk_freq": 2}
EXPERTS = {"num_moe_experts": 4, "moe_ffn_hidden_size": 32, "moe_shared_expert_intermediate_size": 32}

MIXERS = TINY | {"hybrid_layer_pattern": "M*G-", "mamba": MAMBA, "gdn": DELTA_NET}
QWEN_LIKE = TINY | {"gdn": DELTA_NET | {"linear_attention_freq": 2}}
QWEN_LIKE |= {"gated_attention": {"attention_output_gate": True}}
SPARSE = TINY | {"mla": LATENT, "dsa": INDEXER, "qk_layernorm": True}
LATENT_EXPERTS = TINY | {"hybrid_layer_pattern": "ME*E", "mamba": MAMBA, "moe": EXPERTS}
LATENT_EXPERTS |= {"latent_moe": {"moe_latent_size": 16}, "gated_linear_unit": False, "squared_relu": True}
LATENT_EXPERTS |= {"mtp_num_layers": 2, "mtp_hybrid_override_pattern": "*E", "mtp_use_repeated_layer": True}
