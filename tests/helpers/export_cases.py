"""Jobs, configs and readers that the tests of exports share."""

import subprocess
from functools import cache

import numpy as np
import yaml

from autotune.job.loading import make_job
from autotune.job.software import Software
from autotune.knobs.config import KNOBS, Config, knobs_in
from autotune.knobs.table import ConfigTable
from autotune.records.best import Best
from autotune.records.result import Result
from autotune.space.legal import legal_configs, variants
from autotune.space.space import load_space
from autotune.trainers.export import target_rules
from autotune.trainers.read import read_user_run

ESM = make_job("esm2-15b", 8)
LLAMA = make_job("llama3-8b", 16, global_batch_size=96)
MUON = make_job("llama3-1b", 8, optimizer="muon", global_batch_size=32)
QWEN = LLAMA.model.but(
    name="qwen-like", num_query_groups=2, add_qkv_bias=True, qk_layernorm=True, num_layers=12
)


def shortened(name, layers, gpus=8, **job):
    usual = make_job(name, gpus, global_batch_size=16, **job)
    moe = usual.model.moe and usual.model.moe.but(
        moe_layer_freq=(0,) + (1,) * (layers - 1) if usual.model.mla else 1
    )
    return usual.but(
        model=usual.model.but(num_layers=layers, moe=moe, max_position_embeddings=usual.seq_length)
    )


DEEPSEEK = shortened("deepseek-v3", 7, gpu_type="gb200", precision="mxfp8")
JOBS = {
    "mixtral": shortened("mixtral-8x7b", 8),
    "deepseek": DEEPSEEK,
    "gpt-oss": shortened("gpt-oss-20b", 4, gpu_type="b200", precision="nvfp4"),
    "fp8": shortened("llama3-8b", 4, precision="fp8-delayed"),
    "esm": ESM,
    "llama": LLAMA,
    "muon": MUON,
    "bert": make_job("bert-large", 4, gpu_type="a100-40gb"),
    "gpt": make_job("gpt2", 12, gpus_per_node=4, gpu_type="b200", global_batch_size=36),
    "uneven": LLAMA.but(model=LLAMA.model.but(name="uneven", num_layers=14, max_position_embeddings=8192)),
    "odd": make_job("esm2-650m", 8, global_batch_size=16),
    "fp16": make_job("gpt2", 4, global_batch_size=8, precision="fp16"),
    "qwen": LLAMA.but(model=QWEN.but(max_position_embeddings=32768, kv_channels=64, layernorm_epsilon=1e-6)),
}
PREDICTED = Result(evidence="predicted", backend="predict", tokens_per_s_per_gpu=4321.0, peak_memory_gib=60.0)

# A user's run, as its script would pass it.
USER_FLAGS = """\
--num-layers 32 --hidden-size 4096 --ffn-hidden-size 14336 --num-attention-heads 32
--group-query-attention --num-query-groups 8 --swiglu --normalization RMSNorm --disable-bias-linear
--untie-embeddings-and-output-weights --position-embedding-type rope --rotary-base 500000
--max-position-embeddings 8192 --hidden-dropout 0 --attention-dropout 0 --vocab-size 128256
--seq-length 8192 --micro-batch-size 1 --global-batch-size 96 --bf16
--lr 3e-4 --train-iters 1000 --mock-data --tokenizer-type NullTokenizer
"""


def best_of(job=LLAMA, config=None, user_arguments=(), software=None, **knobs):
    config = config or Config(**knobs)
    return Best(
        job=job,
        config=config,
        env=config.env(job),
        result=PREDICTED,
        stack=software or Software(),
        user_arguments=user_arguments,
    )


# Each held knob is set in one of these, which are legal for LLAMA, or in HELD_MOE.
HELD = [
    Config.parse(knobs)
    for knobs in (
        {"transformer_impl": "local", "masked_softmax_fusion": False, "attention_softmax_in_fp32": True},
        {"attention_backend": "flash", "deterministic_mode": True, "calculate_per_token_loss": True},
        {
            "attention_backend": "unfused",
            "create_attention_mask_in_dataloader": True,
            "apply_rope_fusion": False,
        },
        {
            "cross_entropy_loss_fusion": True,
            "gradient_accumulation_fusion": False,
            "bias_dropout_fusion": False,
        },
        {"cross_entropy_loss_fusion": True, "cross_entropy_fusion_impl": "te"},
        {"use_precision_aware_optimizer": True, "main_params_dtype": "fp16", "exp_avg_dtype": "bf16"},
        {"use_precision_aware_optimizer": True, "exp_avg_sq_dtype": "fp8"},
        {"use_megatron_fsdp": True, "data_parallel_sharding_strategy": "optim_grads"},
        {"apply_query_key_layer_scaling": True, "attention_softmax_in_fp32": True},
        {"context_parallel_size": 2, "cp_comm_type": "a2a", "num_distributed_optimizer_instances": 2},
        {
            "context_parallel_size": 4,
            "cp_comm_type": "a2a+p2p",
            "hierarchical_context_parallel_sizes": [2, 2],
        },
        {"pipeline_model_parallel_size": 2, "defer_embedding_wgrad_compute": True, "wgrad_deferral_limit": 2},
        {
            "pipeline_model_parallel_size": 4,
            "virtual_pipeline_model_parallel_size": 2,
            "overlap_p2p_comm": False,
        },
        {
            "pipeline_model_parallel_size": 4,
            "virtual_pipeline_model_parallel_size": 2,
            "use_tp_pp_dp_mapping": True,
        }
        | {"microbatch_group_size_per_vp_stage": 6, "overlap_p2p_comm_warmup_flush": True},
    )
]
HELD_MOE = Config(
    expert_model_parallel_size=8,
    moe_grouped_gemm=True,
    moe_router_fusion=True,
    moe_token_dispatcher_type="flex",
    moe_flex_dispatcher_backend="hybridep",
    moe_router_padding_for_quantization=True,
    use_transformer_engine_op_fuser=True,
    moe_expert_rank_capacity_factor=1.5,
    moe_paged_stash=True,
    cuda_graph_impl="full_iteration",
)
HELD_SQUARED_RELU = Config(moe_grouped_gemm=True, use_fused_weighted_squared_relu=True)  # for Nemotron 3


@cache
def sample(name, target="megatron-lm", size=20):
    """Seeded legal configs: `size` at random, and one more for each value of each knob with few values."""
    job, random, space = JOBS[name], np.random.default_rng(0), load_space("default")
    rules = target_rules(target, job)
    legal = legal_configs(job, Software(), space, rules)
    pairs = legal.pairs(random.choice(len(legal.passes.table), 400), np.arange(len(legal.updates.table)))
    table = legal.join(pairs).take(random.choice(len(pairs.passes), 400))
    for knob in knobs_in():
        if space.defers(knob.name):
            more, _ = variants(table.take(random.choice(len(table), 200)), knob, space, rules)
            table = ConfigTable.concatenate([table, more]) if len(more) else table
    rows = list(random.choice(len(table), size))
    for knob in KNOBS:
        values, codes = table.columns[knob]
        for code in np.setdiff1d(codes, codes[rows])[: 5 if len(values) < 8 else 1]:
            rows.append(random.choice(np.flatnonzero(codes == code)))
    return [table.config(row) for row in rows]


def sourced(text, array="MEGATRON_ARGS", cwd=None):
    """The array and the exported variables that Bash ends up with."""
    script = f'set -eu\n{text}\nprintf "%s\\0" "${{{array}[@]}}"; printf "\\1"; env -0'
    done = subprocess.run(["bash", "-c", script], capture_output=True, check=True, cwd=cwd, env={})
    words, env = (part.split("\0")[:-1] for part in done.stdout.decode().split("\1"))
    variables = dict(entry.split("=", 1) for entry in env)
    return words, {name: value for name, value in variables.items() if name not in ("PWD", "SHLVL", "_")}


def read(folder, text, gpus=None):
    path = folder / "run.txt"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_user_run(path, gpus)


BRIDGE = "megatron.bridge."


def bridge_config(model=None, **sections):
    """A small Llama on 16 GPUs."""
    shape = {"num_layers": 4, "hidden_size": 256, "num_attention_heads": 4, "num_query_groups": 2}
    shape |= {"vocab_size": 1000, "seq_length": 512, "position_embedding_type": "rope", "bf16": True}
    shape |= {"gated_linear_unit": True, "activation_func": {"_target_": "torch.nn.functional.silu"}}
    shape |= {"pipeline_model_parallel_size": 2, "_target_": BRIDGE + "models.gpt_provider.GPTModelProvider"}
    document = {
        "_target_": BRIDGE + "training.config.ConfigContainer",
        "model": shape | (model or {}),
        "train": {"micro_batch_size": 2, "global_batch_size": 64},
        "ddp": {"use_distributed_optimizer": True, "grad_reduce_in_fp32": True},
        "dataset": {"data_parallel_size": 8},
    }
    return yaml.safe_dump(document | sections)
