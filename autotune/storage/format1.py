"""Describes what the first release derived from its own knobs and fields, frozen so that its studies go on.

Nothing here follows the declarations: a new knob, knob value or field must change none of it.
"""

import math
from collections.abc import Sequence
from typing import Any

from autotune.job.job import Job
from autotune.job.software import Software
from autotune.knobs.config import Config
from autotune.knobs.knob import divisors
from autotune.space.space import AUTO, Space

# Its knobs. They were also the Optuna parameters of every journal, until those became the searched knobs.
KNOBS = (
    *("tensor_model_parallel_size", "pipeline_model_parallel_size", "context_parallel_size"),
    *("micro_batch_size", "virtual_pipeline_model_parallel_size", "sequence_parallel", "tp_comm_overlap"),
    *("recompute_granularity", "recompute_modules", "recompute_method", "recompute_num_layers"),
    *("cpu_offloading_num_layers", "use_distributed_optimizer", "grad_reduce_in_fp32", "overlap_grad_reduce"),
    *("overlap_param_gather", "bucket_size", "average_in_collective", "muon_ns_batch_size"),
)
# The fields that a default folder's name covers even at their defaults. Later ones count only when set.
JOB_FIELDS = {"gpus", "gpu_type", "gpus_per_node", "seq_length", "global_batch_size", "optimizer"}
MODEL_FIELDS = {
    *("family", "num_layers", "hidden_size", "num_attention_heads", "vocab_size", "ffn_hidden_size"),
    *("num_query_groups", "kv_channels", "gated_linear_unit", "normalization", "layernorm_epsilon"),
    *("position_embedding_type", "max_position_embeddings", "rotary_base", "add_bias_linear", "add_qkv_bias"),
    *("share_embeddings_and_output_weights", "qk_layernorm", "num_tokentypes", "hidden_dropout"),
    *("attention_dropout", "make_vocab_size_divisible_by"),
}


def stack_description(job: Job, software: Software) -> dict[str, Any]:
    """Returns the software as a default folder's name covers it, with the kernels of a default config."""
    plain_cpu = software.device == "cpu" and not software.transformer_engine
    return {
        **software.model_dump(include={"device", "transformer_engine", "gradient_accumulation_fusion"}),
        **dict.fromkeys(("apex", "attention_mask", "deterministic"), False),
        **dict.fromkeys(("cross_entropy_fusion", "microbatch_group_size_per_vp_stage", "end_stage_layers")),
        "attention": "math" if plain_cpu and job.model.to_megatron()["attention_dropout"] else "fused",
        "fp8": job.quantization is not None,
        "cp_comm_type": "p2p",
        "wgrad_deferral_limit": 0,
        "num_distributed_optimizer_instances": 1,
    }


def search_description(
    job: Job, budget: str, space: Space, target: str | None, baseline: Config | None
) -> list[Any]:
    """Returns what the first release hashed for a search id. It spelled out every `auto` value."""
    auto = _auto_values(job)
    values = {
        name: auto.get(name, (False, True)) if space.listing(name) == AUTO else space.values(name, job)
        for name in KNOBS
    }
    knobs = baseline and {name: getattr(baseline, name) for name in KNOBS}
    return [budget, values, space.fixed, target, knobs]


def _auto_values(job: Job) -> dict[str, Sequence[Any]]:
    layers, seq_length = job.model.num_layers, job.seq_length
    tensor_group = math.gcd(job.gpus, 8) if job.gpu.nvlink_domain else job.gpus_per_node
    return {
        "tensor_model_parallel_size": divisors(tensor_group),
        "pipeline_model_parallel_size": [n for n in divisors(job.gpus) if n <= layers],
        "context_parallel_size": [n for n in divisors(job.gpus) if n <= max(2, seq_length // 1024)],
        "micro_batch_size": [n for n in divisors(job.global_batch_size) if n == 1 or n * seq_length <= 2**19],
        "virtual_pipeline_model_parallel_size": [None, *divisors(layers)[1:-1]],
        "recompute_granularity": [None, "selective", "full"],
        "recompute_modules": [["core_attn"], ["mlp"], ["core_attn", "mlp"], ["layernorm"]],
        "recompute_method": ["uniform", "block"],
        "recompute_num_layers": list(range(1, layers + 1)),
        "cpu_offloading_num_layers": list(range(layers)),
        "bucket_size": [None, 10_000_000, 160_000_000],
        "muon_ns_batch_size": [n for n in (1, 2, 4, 8, 16, 32) if n <= layers],
    }
