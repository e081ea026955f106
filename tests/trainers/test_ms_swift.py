"""Checks that `--from` reads an ms-swift command as ms-swift would, and answers in its spelling."""

import json

import pytest
from export_cases import best_of, read
from fine_tuning_inputs import QWEN3
from support import in_process

from autotune.errors import InputError
from autotune.job.lora import DEFAULT_TARGETS, Lora
from autotune.knobs.config import Config
from autotune.records.resume import Checkpoint, Resume
from autotune.trainers.resume_notes import holding_notes

FULL_RECOMPUTE = "--recompute_granularity full --recompute_method uniform --recompute_num_layers 1"


@pytest.fixture
def command(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(QWEN3))
    return (
        "# A fine-tune\nPYTORCH_CUDA_ALLOC_CONF='expandable_segments:True' \\\nNPROC_PER_NODE=4 \\\n"
        f"megatron sft \\\n  --model {tmp_path} --dataset $DATA --max_length 128 "
    )


def test_its_defaults_are_its_own_and_not_megatron_lms(tmp_path, command):
    run = read(tmp_path, command + "--tensor_model_parallel_size 2 --sequence_parallel true")
    config = run.config
    assert (run.trainer, run.gpus, run.global_batch_size, run.seq_length) == ("ms-swift", 4, 16, 128)
    assert (run.lora, run.packed, run.precision, run.model.num_layers) == (None, False, "bf16", 2)
    assert (config.recompute_granularity, config.recompute_modules) == ("selective", ("core_attn",))
    assert config.sequence_parallel and config.use_distributed_optimizer and config.cross_entropy_loss_fusion
    assert (config.attention_backend, config.apply_rope_fusion) == ("flash", False)


def test_the_command_in_its_log_is_read(tmp_path, command):
    flags = f"--model {tmp_path} --max_length 64 --recompute_granularity none --sequence_parallel False"
    launch = "python -m torch.distributed.run --nproc_per_node 8 --nnodes 2 /x/swift/cli/_megatron/sft.py"
    run = read(tmp_path, f"run sh: `{launch} {flags}`\n[INFO:swift] It's starting\n")
    assert (run.gpus, run.seq_length, run.config.recompute_granularity) == (16, 64, None)


def test_lora_and_packing_are_the_jobs(tmp_path, command):
    run = read(tmp_path, command + "--tuner_type lora --lora_rank 4 --lora_dropout 0 --packing true")
    assert (run.lora, run.packed) == (Lora(rank=4, targets=DEFAULT_TARGETS), True)


@pytest.mark.parametrize(("format", "can_resave"), [("torch_dist", True), ("torch", False)])
def test_it_is_told_to_save_again_only_a_format_that_it_can(format, can_resave):
    checkpoint = Checkpoint(format=format, trainer="ms-swift", folder="saved", config=Config())
    resume = Resume(checkpoint=checkpoint, held={"tensor_model_parallel_size": "1"})
    assert ("--save_steps 1" in " ".join(holding_notes(best_of().but(resume=resume)))) == can_resave


def test_the_diff_is_in_its_spelling(tmp_path, command):
    (tmp_path / "run.sh").write_text(command + FULL_RECOMPUTE)
    fixes = ["--fix=recompute_granularity=null", "--fix=micro_batch_size=2"]
    done = in_process("--from=run.sh", "--backend=predict", "--out=s", *fixes, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    lines = set(done.stdout.splitlines())
    assert {
        "- --recompute_method uniform",
        "+ --recompute_granularity none",
        "+ --micro_batch_size 2",
    } <= lines
    assert "- --micro_batch_size 1" not in lines  # The command does not have it.
    assert "  --micro_batch_size 2\n" in (tmp_path / "s/ms-swift.sh").read_text()


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--tuner_type lora", "lora_dropout 0.05.*-- COMMAND"),
        ("--freeze_parameters_ratio 0.5", "freeze_parameters_ratio"),
        ("--micro_batch_size $SIZE", "micro_batch_size has settings in a variable"),
        ("--seed 1 $MORE", "variable"),
        ("--micro_batch_size two", "micro.batch.size"),
        ("--packing maybe", "true or false"),
        ("--optimizer muon", "only with Adam"),
        ("--model /nowhere", "no config.json"),
        ("""--megatron_extra_kwargs '{"sequence_parallel": true}'""", "would override"),
    ],
)
def test_what_it_cannot_read_is_refused_by_name(tmp_path, command, flags, named):
    with pytest.raises(InputError, match=named):
        read(tmp_path, command + flags)
