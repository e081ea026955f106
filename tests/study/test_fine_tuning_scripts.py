"""Measured studies of fine-tuning scripts, on CPU ranks. Each one's diff must train at the winner's peak."""

import json
import os
import random
import re
from importlib import metadata

import pytest
from fine_tuning_inputs import write_model, write_samples
from own_script import LOOPBACK, PATH, contents, copy_project, needs_training
from support import TINY_ESM, autotune

from autotune import load_best
from autotune.job.lora import Lora
from autotune.storage.study_dir import load_study

pytestmark = pytest.mark.extended
# `pip install --target` puts the `megatron` command beside the package.
COMMANDS = [str(found.locate_file("bin")) for found in metadata.distributions(name="ms-swift")]
STANDINS = {"PATH": os.pathsep.join([PATH, *COMMANDS]), "AUTOTUNE_TE_STANDIN": "1"}
TORCHRUN = ("python", "-m", "torch.distributed.run", "--nproc-per-node", "1")
SWIFT = """NPROC_PER_NODE=1 megatron sft --model model --model_type qwen3 --template default \
  --dataset data/training.jsonl --split_dataset_ratio 0 --max_length 128 --dataloader_num_workers 0 \
  --tuner_type lora --lora_rank 8 --attention_backend fused --check_model false --save_safetensors false \
  --global_batch_size 4 --train_iters 2 --dataloader_persistent_workers false --truncation_strategy right \
  --recompute_granularity full --recompute_method uniform --recompute_num_layers 1
"""


def needs(package):
    return pytest.mark.skipif(not any(metadata.distributions(name=package)), reason=f"it needs {package}")


def run(*arguments, cwd):
    done = autotune(*arguments, cwd=cwd, env=os.environ | LOOPBACK | STANDINS, timeout=1500)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


def tune(project, *command, confirm=False, micro_batch=1):
    """Measures the script's own config, which recomputes, and then the same without recompute."""
    before, folder, space = contents(project), project.parent / "study", project.parent / "space.yaml"
    space.write_text(f"others: baseline\nknobs:\n  micro_batch_size: [{micro_batch}]\n")
    flags = ["--backend=cpu", "--trials=2", "--fix=recompute_granularity=null", "--space", space]
    said = run(*flags, *([] if confirm else ["--no-confirm"]), "--out", folder, "--", *command, cwd=project)
    study = load_study(folder)
    assert contents(project) == before
    assert [trial.result.failure for trial in study.trials] == [None] * len(study.trials)
    assert load_best(folder).config.recompute_granularity is None
    return study, folder, said


def with_diff(script, said):
    changes = re.findall(r"^([-+]) (--.*)$", said, re.MULTILINE)
    assert ("-", "--recompute_granularity full") in [(s, re.sub(r"\b-", "_", f)) for s, f in changes]
    for sign, flag in changes:
        assert sign == "+" or f" {flag}" in script
        script = script.replace(f" {flag}", "") if sign == "-" else f"{script.rstrip()} {flag}\n"
    return script


def assert_trains_at_the_winners_peak(folder, project, *command):
    said = run("simulate", "--", *command, cwd=project)
    peak = max(int(size.replace(",", "")) for size in re.findall(r"rank \d: ([\d,]+) bytes", said))
    result = load_best(folder).result
    assert result.evidence == "measured"
    assert peak / 2**30 == pytest.approx(result.peak_memory_gib, rel=0.05)


@pytest.fixture
def project(tmp_path):
    folder = copy_project(tmp_path)
    write_model(folder / "model")
    write_samples(folder / "data/training.jsonl")
    return folder


def lengthen_samples(project):
    """The study saw only short samples. Its peak must be that of samples which fill their rows."""
    write_samples(project / "data/training.jsonl", words=(70, 80))


@needs("megatron-bridge")
def test_bridge_lora_is_tuned_and_checked_for_the_longest_rows(project):
    command = (*TORCHRUN, "finetune_bridge.py", "lora", "none")
    study, folder, _ = tune(project, *command, confirm=True)
    job = study.setup.job
    assert (job.lora, job.packed) == (Lora(rank=8, targets=("linear_qkv", "linear_fc2")), False)
    assert not study.setup.script.unmodelled and job.real_share < 0.5
    winner = study.recommendation.winner.config
    checks = {check.name: check.status for check in study.recommendation.checks if check.config == winner}
    assert len(checks) >= 4 and set(checks.values()) == {"passed"}, checks
    lengthen_samples(project)
    assert_trains_at_the_winners_peak(folder, project, *command, folder / "bridge.yaml")


@needs("megatron-bridge")
@pytest.mark.parametrize(("packing", "micro_batch"), [("offline", 1), ("in_batch", 2)])
def test_bridge_packed_sft_is_tuned(project, packing, micro_batch):
    command = (*TORCHRUN, "finetune_bridge.py", "sft", packing)
    study, folder, _ = tune(project, *command, micro_batch=micro_batch)
    assert study.setup.job.packed == (packing == "offline") and not study.setup.script.unmodelled
    lengthen_samples(project)
    assert_trains_at_the_winners_peak(folder, project, *command, folder / "bridge.yaml")


@needs("ms-swift")
def test_ms_swift_lora_is_tuned_for_the_longest_rows(project):
    (project / "swift.sh").write_text(SWIFT)
    study, folder, said = tune(project, "bash", "swift.sh")
    assert study.setup.job.lora.rank == 8
    assert study.setup.script.unmodelled == ("LoRA with these options (--lora_dropout 0.05)",)
    (project / "swift.sh").write_text(with_diff(SWIFT, said))
    lengthen_samples(project)
    assert_trains_at_the_winners_peak(folder, project, "bash", "swift.sh")


@needs_training
def test_the_packed_esm2_export_is_tuned(tmp_path):
    (project := tmp_path / "project").mkdir()
    (project / "model.json").write_text(json.dumps(TINY_ESM))
    draw = random.Random(0)
    proteins = ("".join(draw.choices("LAGV", k=draw.randint(5, 30))) for _ in range(200))
    (project / "proteins.fasta").write_text("".join(f">a protein\n{protein}\n" for protein in proteins))
    job = "--model model.json --gpus 1 --seq-length 64 --global-batch-size 4 --packed --backend predict"
    run(*job.split(), "--fix=micro_batch_size=1", "--target=megatron-lm", "--out=export", cwd=project)
    script = (
        "bash export/megatron-lm.sh --data-path proteins.fasta --train-iters 2 --lr 1e-3 --num-workers 0 "
        "--eval-iters 0 --eval-interval 100 "
        "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1\n"
    )
    (project / "esm2.sh").write_text(script)
    study, folder, said = tune(project, "bash", "esm2.sh")
    assert study.setup.job.packed and study.setup.job.documents and not study.setup.script.unmodelled
    (project / "esm2.sh").write_text(with_diff(script, said))
    assert_trains_at_the_winners_peak(folder, project, "bash", "esm2.sh")
