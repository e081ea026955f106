"""Checks that Bridge's and Megatron-LM's fine-tuning runs are read as the jobs that they are."""

import pytest
import yaml
from export_cases import BRIDGE, bridge_config, read
from support import in_process

from autotune import load_best
from autotune.errors import InputError
from autotune.job.lora import Lora
from autotune.options import Options
from autotune.request import resolve

LORA = {"_target_": BRIDGE + "peft.lora.LoRA", "dim": 16, "target_modules": ["linear_fc2", "linear_qkv"]}
SAMPLES = {"_target_": BRIDGE + "data.builders.gpt_sft.GPTSFTDatasetConfig", "data_parallel_size": 8}
OFFLINE = SAMPLES | {
    "enable_offline_packing": True,
    "offline_packing_specs": {"packed_sequence_size": 512, "packed_train_data_path": "rows.parquet"},
    "dataset_kwargs": {"pad_to_max_length": True},
}
IN_BATCH = SAMPLES | {"enable_in_batch_packing": True}


def recipe(dataset, micro_batch=1, model=None, **sections):
    train = {"micro_batch_size": micro_batch, "global_batch_size": 64}
    return bridge_config(model, dataset=dataset, train=train, **sections)


def study(folder, text, *flags):
    (folder / "run.yaml").write_text(text)
    return in_process("--from", "run.yaml", "--backend=predict", "--out=s", *flags, cwd=folder)


def test_a_recipes_lora_and_packing_are_the_jobs_and_its_export_leaves_them_alone(tmp_path):
    stock = {"_target_": BRIDGE + "models.gpt.model_config.BridgeGPTModelConfig"}
    done = study(tmp_path, recipe(OFFLINE, model=stock, peft=LORA))
    assert done.returncode == 0, done.stderr
    best, exported = load_best(tmp_path / "s"), yaml.safe_load((tmp_path / "s/bridge.yaml").read_text())
    assert (best.job.lora, best.job.packed) == (Lora(rank=16, targets=("linear_qkv", "linear_fc2")), True)
    assert (best.config.micro_batch_size, best.config.context_parallel_size) == (1, 1)
    assert "peft" not in exported and exported["dataset"] == {"seq_length": 512}


def test_the_mixers_targets_are_known_and_change_nothing_in_a_model_without_them(tmp_path):
    peft = LORA | {"target_modules": ["linear_qkv", "in_proj", "out_proj"]}
    assert read(tmp_path, recipe(OFFLINE, peft=peft), 2).lora.targets == ("linear_qkv",)


def test_a_flag_that_changes_the_rank_reaches_the_export(tmp_path):
    assert study(tmp_path, recipe(OFFLINE, peft=LORA), "--lora-rank=32").returncode == 0
    assert "config.peft.dim = 32" in (tmp_path / "s/bridge.yaml").read_text()


@pytest.mark.parametrize(("rank", "broken"), [(None, []), (32, ["LoRA's rank or targets"])])
def test_adapters_of_another_rank_do_not_resume_the_checkpoint(tmp_path, rank, broken):
    saved = {"load": "/ckpt", "save": "/ckpt"}
    (path := tmp_path / "run_config.yaml").write_text(recipe(OFFLINE, peft=LORA, checkpoint=saved))
    request = resolve(Options(from_file=path, gpus=2, lora_rank=rank, backend="predict"))
    assert request.checkpoint.broken_by(request.job, request.checkpoint.config) == broken


def test_in_batch_packing_keeps_several_samples_of_any_length_in_a_micro_batch(tmp_path):
    done = study(tmp_path, recipe(IN_BATCH, micro_batch=2))
    assert done.returncode == 0, done.stderr
    assert "the longest that it can make" in done.stdout + done.stderr
    assert "pad_to_max_length" not in (tmp_path / "s/bridge.yaml").read_text()
    for knob, reason in (("micro_batch_size=1", "at least 2"), ("tp_comm_overlap=true", "of one length")):
        refused = study(tmp_path, recipe(IN_BATCH, micro_batch=2), "--fix", knob)
        assert refused.returncode and reason in refused.stderr


@pytest.mark.parametrize(
    ("sections", "named"),
    [
        ({"peft": LORA | {"_target_": BRIDGE + "peft.dora.DoRA"}}, r"PEFT \(DoRA\)"),
        ({"peft": LORA | {"_target_": BRIDGE + "peft.canonical_lora.CanonicalLoRA"}}, "CanonicalLoRA"),
        ({"peft": LORA | {"dropout": 0.1}}, "dropout=0.1"),
        ({"peft": LORA | {"target_modules": ["*.layers.0.*.linear_qkv"]}}, r"target \*.layers.0"),
        ({"dataset": SAMPLES | {"enable_global_batch_packing": True}}, "global-batch packing"),
        ({"dataset": {"packed_sequence_specs": {"packed_sequence_size": 4096}}}, "another length"),
    ],
)
def test_what_is_not_priced_is_refused_by_name(tmp_path, sections, named):
    with pytest.raises(InputError, match=f"{named}.*-- COMMAND"):
        read(tmp_path, bridge_config(**sections))


@pytest.mark.parametrize(
    ("script", "flag"),
    [
        ("pretrain_gpt.py", "--sft"),
        ("pretrain_gpt.py", "--dataloader-inter-document-masking"),
        ("pretrain_esm2.py", "--packed"),
    ],
)
def test_a_megatron_lm_command_that_packs_is_a_packed_job(tmp_path, script, flag):
    command = (
        f"torchrun --nproc-per-node 2 {script} --num-layers 2 --hidden-size 64 --num-attention-heads 4 "
        "--seq-length 64 --micro-batch-size 1 --bf16 --position-embedding-type rope --vocab-size 33"
    )
    run = read(tmp_path, f"{command} {flag}")
    assert run.packed and not any(flag in warning for warning in run.warnings)
    assert not read(tmp_path, command).packed
