"""A small model for each kind of block, with sizes that can be multiplied by hand."""

import numpy as np

from autotune.job.job import Job
from autotune.job.software import Software
from autotune.knobs.config import Config
from autotune.knobs.table import ConfigTable
from autotune.models.block import MicroBatch
from autotune.models.blocks.attention import Attention
from autotune.models.blocks.chunked_attention import ChunkedAttention
from autotune.models.blocks.delta_net import GatedDeltaNet
from autotune.models.blocks.experts import Experts
from autotune.models.blocks.gated_attention import GatedAttention
from autotune.models.blocks.latent_attention import LatentAttention
from autotune.models.blocks.latent_experts import LatentExperts
from autotune.models.blocks.mamba import Mamba
from autotune.models.blocks.mlp import Mlp
from autotune.models.blocks.sparse_attention import SparseAttention
from autotune.models.model import Model
from autotune.models.presets import LLAMA

TOKENS, HIDDEN = 128, 64
SHAPES = {
    Attention: {"num_query_groups": 4, "window_size": 32, "window_attn_skip_freq": 4},
    LatentAttention: {
        "mla": {
            "q_lora_rank": 24,
            "kv_lora_rank": 16,
            "qk_head_dim": 8,
            "qk_pos_emb_head_dim": 4,
            "v_head_dim": 8,
        }
    },
    Mlp: {"ffn_hidden_size": 160},
    Experts: {
        "moe": {
            "num_moe_experts": 8,
            "moe_ffn_hidden_size": 32,
            "moe_shared_expert_intermediate_size": 48,
            "moe_layer_freq": 2,
        }
    },
}
SHAPES |= {
    GatedAttention: {"num_query_groups": 4, "gated_attention": {"attention_output_gate": True}},
    ChunkedAttention: {"chunked_attention": {"attention_chunk_size": 32, "nope_layer_interval": 4}},
    SparseAttention: SHAPES[LatentAttention]
    | {
        "dsa": {
            "dsa_indexer_n_heads": 4,
            "dsa_indexer_head_dim": 8,
            "dsa_indexer_topk": 32,
            "dsa_indexer_loss_coeff": 0.01,
            "dsa_indexer_use_sparse_loss": True,
            "dsa_kernel_backend": "cudnn",
        }
    },
    GatedDeltaNet: {
        "gdn": {
            "linear_attention_freq": 4,
            "linear_key_head_dim": 16,
            "linear_value_head_dim": 16,
            "linear_num_key_heads": 4,
            "linear_num_value_heads": 8,
        }
    },
    Mamba: {
        "hybrid_layer_pattern": "M-M*",
        "mamba": {"mamba_state_dim": 16, "mamba_head_dim": 16, "mamba_num_groups": 4},
    },
    LatentExperts: SHAPES[Experts] | {"latent_moe": {"moe_latent_size": 16}},
}
# For each block that Megatron has a layer for, a preset with it and any keys to change in that.
FULL_SIZE = {
    Attention: ("llama3-8b", {}),
    GatedAttention: ("qwen3-next-80b-a3b", {"gdn": None}),
    LatentAttention: ("deepseek-v3", {}),
    SparseAttention: ("deepseek-v3.2", {}),
    GatedDeltaNet: ("qwen3-next-80b-a3b", {}),
    Mamba: ("nemotron-h-8b", {}),
    Mlp: ("nemotron-h-8b", {}),
    Experts: ("qwen3-next-80b-a3b", {"gdn": None}),
    LatentExperts: ("nemotron-3-super", {}),
}


def small_model(**shape):
    usual = {
        "name": "small",
        "num_layers": 4,
        "hidden_size": HIDDEN,
        "num_attention_heads": 8,
        "vocab_size": 256,
    }
    return Model.parse(LLAMA | usual | shape)


def small_block(kind, **shape):
    """Returns the block as the first layer of its small model has it."""
    return small_model(**SHAPES[kind] | shape).blocks_of(kind)[0]


def small_job(model, gpus=16):
    return Job.parse({"model": model, "gpus": gpus, "seq_length": TOKENS, "global_batch_size": 64})


def micro_batch(**knobs):
    """Returns one sequence in bf16 with Transformer Engine, unless the knobs say otherwise."""
    table = ConfigTable.of(small_job(small_model()), Software(), [Config(**knobs)])
    ((kernels, _),) = table.kernel_groups
    return MicroBatch(table, kernels)


def saved(block, **knobs):
    """Returns the bytes that the block saves for one micro batch, by the tensor's name."""
    sizes = {}
    for tensor in block.saved_tensors(micro_batch(**knobs)):
        sizes[tensor.name] = sizes.get(tensor.name, 0) + float(np.sum(tensor.size))
    return {name: size for name, size in sizes.items() if size}
