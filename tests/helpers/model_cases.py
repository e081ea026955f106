"""Small Hugging Face configs, for the tests that an answer never changes the model."""

import json

from autotune.job.loading import make_job

SHAPE = {"num_hidden_layers": 4, "hidden_size": 256, "num_attention_heads": 4, "intermediate_size": 512}
SHAPE |= {"vocab_size": 1000}
LLAMA = SHAPE | {"model_type": "llama", "rope_theta": 200_000.0, "max_position_embeddings": 16384}
MIXTRAL = SHAPE | {"model_type": "mixtral", "num_key_value_heads": 2}
MIXTRAL |= {"num_local_experts": 4, "num_experts_per_tok": 2}
GPT_OSS = MIXTRAL | {"model_type": "gpt_oss", "head_dim": 64, "sliding_window": None}
DEEPSEEK = SHAPE | {
    "model_type": "deepseek_v3",
    "n_routed_experts": 16,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 128,
    "n_shared_experts": 1,
    "first_k_dense_replace": 1,
    "n_group": 4,
    "topk_group": 2,
    "q_lora_rank": 64,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 64,
    "v_head_dim": 32,
}
GPT2 = {"model_type": "gpt2", "n_layer": 2, "n_embd": 64, "n_head": 4, "n_positions": 128, "vocab_size": 100}
ESM = SHAPE | {"model_type": "esm", "vocab_size": 33, "position_embedding_type": "rotary"}
ESM |= {
    "hidden_dropout_prob": 0,
    "attention_probs_dropout_prob": 0,
    "layer_norm_eps": 1e-5,
    "token_dropout": True,
}

LENGTH = "original_max_position_embeddings"
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 16.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    LENGTH: 8192,
}
YARN = {"rope_type": "yarn", "factor": 6.0, LENGTH: 2048}


def job_of(folder, config, **job):
    (folder / "small.json").write_text(json.dumps(config))
    return make_job(str(folder / "small.json"), 2, **{"seq_length": 128, "global_batch_size": 8} | job)
