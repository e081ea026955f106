"""Megatron-LM's own parser and validator judge the exports, and what `--from` makes of a run."""

import multiprocessing
import shlex
from concurrent.futures import ProcessPoolExecutor

import pytest
import real_parser
from export_cases import HELD, JOBS, LLAMA, USER_FLAGS, best_of, read, sample, sourced
from support import needs_te_standin

from autotune.job.software import Software
from autotune.knobs.config import KNOBS
from autotune.knobs.split import normal_layout
from autotune.trainers.arguments import REDACTED, Arguments
from autotune.trainers.export import export
from autotune.trainers.values import others
from autotune.trainers.values.flags import TORCH_DTYPES
from autotune.trainers.values.knobs import megatron_values

pytestmark = [pytest.mark.megatron, needs_te_standin]


@pytest.fixture(scope="module")
def process():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(int).result()  # starts the worker now, so that no test counts it as its own
        yield pool


@pytest.fixture(scope="module")
def known_flags(process):
    return process.submit(real_parser.flags).result()


@pytest.fixture
def megatron(process):
    """Parses and validates a command line on a job's GPUs, and builds Megatron-Core's configs from it."""

    def run(words, env, job):
        args, holders, log = process.submit(
            real_parser.parse, words, env, job.gpus, job.gpu.compute_capability
        ).result()
        print(log)
        return args, holders

    return run


def assert_effective(args, holders, job, config):
    """Every copy of every knob in Megatron's configs is as a trial sets it."""
    wanted = megatron_values(job, config, Software())
    assert args.micro_batch_size == config.micro_batch_size
    assert args.use_tp_pp_dp_mapping == config.use_tp_pp_dp_mapping
    assert (
        job.model.masked_lm
        or args.create_attention_mask_in_dataloader == config.create_attention_mask_in_dataloader
    )
    for name, knob in KNOBS.items():
        for holder in knob.holders:
            value = getattr(holders[holder], name)
            if name == "use_distributed_optimizer":
                value |= args.use_layer_wise_distributed_optimizer
            if name == "recompute_modules" and config.recompute_granularity != "selective":
                value = None
            if name in ("recompute_modules", "offload_modules", "cuda_graph_modules") and value:
                value = sorted(value)
            if name.endswith("_dtype"):
                value = next(short for short, dtype in TORCH_DTYPES.items() if dtype == value)
            if name == "pipeline_model_parallel_layout" and value:
                value = normal_layout(args.pipeline_model_parallel_layout)
            if name == "data_parallel_sharding_strategy" and not config.use_megatron_fsdp:
                continue  # nothing reads it
            assert value == wanted[name], f"{holder}.{name} of {config}"
    assert holders["transformer"].cpu_offloading == (config.cpu_offloading_num_layers > 0)


def assert_same_job(args, transformer, job):
    model = job.model
    for name in ("num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads", "num_query_groups"):
        assert getattr(transformer, name) == getattr(model, name)
    for name in ("kv_channels", "gated_linear_unit", "normalization", "layernorm_epsilon", "qk_layernorm"):
        assert getattr(transformer, name) == getattr(model, name)
    for name in ("vocab_size", "rotary_base", "position_embedding_type", "hidden_dropout", "add_bias_linear"):
        assert getattr(args, name) == getattr(model, name)
    assert args.attention_dropout == model.attention_dropout
    assert args.add_qkv_bias == (model.add_qkv_bias or model.add_bias_linear)
    assert args.untie_embeddings_and_output_weights != model.share_embeddings_and_output_weights
    assert (args.seq_length, args.global_batch_size) == (job.seq_length, job.global_batch_size)
    assert args.optimizer == job.optimizer and getattr(args, job.dtype)
    assert ((args.fp4 and args.fp4_recipe) or (args.fp8 and args.fp8_recipe)) == job.recipe
    assert (transformer.mtp_num_layers or 0) == model.mtp_num_layers
    for name, value in model.to_megatron().items():
        if (
            "moe" in name
            or "lora" in name
            or "head_dim" in name
            or name.startswith(("mscale", "rotary_scal"))
        ):
            assert getattr(transformer, name) == (list(value) if isinstance(value, tuple) else value), name


@pytest.mark.parametrize("name", JOBS)
def test_megatron_accepts_each_export_and_its_log_reads_back(megatron, name, capsys, tmp_path):
    job = JOBS[name]
    # Megatron-LM 0.20.1 refuses Transformer Engine's loss.
    held = [config for config in HELD if name == "llama" and config.cross_entropy_fusion_impl != "te"]
    for config in (*sample(name, size=20), *held):
        args, holders = megatron(*sourced(export(best_of(job, config), "megatron-lm").text), job)
        assert_effective(args, holders, job, config)
        assert_same_job(args, holders["transformer"], job)

        run = read(tmp_path, capsys.readouterr().out + "building BERT model ..." * (name == "bert"))
        assert not run.config.changes(config), config
        assert (run.gpus, run.optimizer, run.precision) == (job.gpus, job.optimizer, job.precision_name)
        unspelled = {"name": job.model.name, "max_position_embeddings": job.model.max_position_embeddings}
        assert run.model.but(**unspelled) == job.model


TRAPS = [
    "",
    "--recompute-activations --recompute-granularity full",
    "--recompute-granularity full --recompute-activations --recompute-modules mlp",
    "--sequence-parallel",
    "--grad-reduce-in-bf16 --accumulate-allreduce-grads-in-fp32",
    "--tensor-model-parallel-size 8 --tensor-model-parallel-size=2 --sequence-parallel --tp-comm-overlap",
    "--pipeline-model-parallel-size 4 --num-layers-per-virtual-pipeline-stage 2 "
    "--no-overlap-p2p-communication",
    "--pipeline-model-parallel-size 4 --num-virtual-stages-per-pipeline-rank 1 "
    "--defer-embedding-wgrad-compute",
    "--pipeline-model-parallel-size 4 --decoder-first-pipeline-num-layers 5 --attention-backend unfused",
    "--pipeline-model-parallel-size 2 --account-for-embedding-in-pipeline-split"
    " --account-for-loss-in-pipeline-split",
    "--tensor-model-parallel-size 2 --recompute-granularity full --recompute-method block "
    "--recompute-num-layers 3 --distribute-saved-activations",
    "--use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather --ddp-bucket-size 5000000",
    "--context-parallel-size 4 --cp-comm-type a2a+p2p --hierarchical-context-parallel-sizes 2 2",
    "--cpu-offloading-num-layers 5 --ddp-average-in-collective",
]


@pytest.mark.parametrize("extra", TRAPS)
def test_a_users_run_is_read_as_megatron_reads_it_and_then_rewritten(megatron, extra, tmp_path):
    """Megatron-LM#1487 is the second case."""
    env = {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}
    run = read(tmp_path, USER_FLAGS + extra)
    assert_effective(*megatron(shlex.split(USER_FLAGS + extra), env, LLAMA), LLAMA, run.config)

    for config in sample("llama")[TRAPS.index(extra) :: 4]:
        text = export(best_of(LLAMA, config, run.arguments), "megatron-lm").text
        args, holders = megatron(*sourced(text), LLAMA)
        assert_effective(args, holders, LLAMA, config)
        assert_same_job(args, holders["transformer"], LLAMA)
        assert (args.lr, args.train_iters, args.mock_data) == (3e-4, 1000, True)


def test_derived_sizes_match_megatrons(megatron, tmp_path):
    flags = "--num-layers 4 --hidden-size 1280 --num-attention-heads 10 --num-query-groups 2 --swiglu --bf16"
    flags += " --seq-length 64 --max-position-embeddings 64 --micro-batch-size 3 --vocab-size 99"
    run = read(tmp_path, flags, gpus=16)
    job = LLAMA.but(model=run.model, seq_length=64, global_batch_size=run.global_batch_size)
    args, holders = megatron(flags.split(), {}, job)
    assert_same_job(args, holders["transformer"], job)


def test_no_real_flag_is_taken_for_a_misspelling_or_a_secret(known_flags):
    misspelled = Arguments(["--sequence-paralel"])
    assert "Did you mean --sequence-parallel" in next(others.passed_over(misspelled))
    for flag in known_flags:
        arguments = Arguments([flag, "value"])
        assert not [note for note in others.passed_over(arguments) if "Did you mean" in note]
        assert REDACTED not in arguments.redacted()


def test_the_flags_that_are_refused_or_dropped_exist(known_flags):
    of_forks = {"--lora-rank", "--lora-r", "--lora-target-modules"}
    of_forks |= {"--zero-stage", "--cpu-optimizer", "--ds-sequence-parallel-size"}  # DeepSpeed's
    of_forks |= {"--partition-activations", "--checkpoint-in-cpu"}
    of_modelopt = {"--export-kd-cfg", "--export-kd-teacher-load"}
    named = set(others.NAMED_FLAGS)
    of_esm2_script = {"--packed"}
    assert named - set(known_flags) == of_forks | of_modelopt | of_esm2_script
