"""Studies through a user's own Bash script, on real CPU ranks and `megatron.training` from the wheel."""

import json
import os
import random
import re
import subprocess
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

import pytest
from own_script import LOOPBACK, NEEDS_TRAINING, PATH, contents, copy_project
from packaging.requirements import Requirement
from support import TINY_ESM, autotune

from autotune import load_best
from autotune.storage.study_dir import load_study
from autotune.trainers.read import read_user_run

pytestmark = NEEDS_TRAINING
SECRET = "made-up-in-a-sourced-file"


def run(*arguments, cwd, **env):
    done = autotune(*arguments, cwd=cwd, env=os.environ | {"PATH": PATH} | env, timeout=1500)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    """An environment of torch, Megatron and what they import, linked from the tests' own."""
    folder = tmp_path_factory.mktemp("venv")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    wanted, seen = list(map(Requirement, ("torch", "megatron-core", "einops", "pyyaml"))), set()
    while wanted:
        requirement = wanted.pop()
        if (key := (requirement.name, *sorted(requirement.extras))) in seen:
            continue
        seen.add(key)
        found = metadata.distribution(requirement.name)
        for top in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
            if not (packages / top).exists():
                (packages / top).symlink_to(found.locate_file(top))
        for needed in map(Requirement, found.requires or ()):
            extras = requirement.extras or {""}
            if not needed.marker or any(needed.marker.evaluate({"extra": extra}) for extra in extras):
                wanted.append(needed)
    torchrun = folder / "bin" / "torchrun"
    torchrun.write_text(f"#!{folder}/bin/python\nfrom torch.distributed.run import main\nmain()\n")
    torchrun.chmod(0o755)
    return folder


@pytest.fixture(scope="module")
def tuned(tmp_path_factory, venv):
    """One whole study, whose trials run in another environment than its driver."""
    folder = tmp_path_factory.mktemp("own")
    project = copy_project(folder)
    (project / "train.log").write_text("The log of the last run.\n")
    before = contents(project), contents(venv)
    flags = ["--backend=cpu", "--trials=3", "--out", folder / "study", "--fix=recompute_granularity=null"]
    said = run(*flags, "--", "bash", "train.sh", cwd=project, PATH=f"{venv}/bin{os.pathsep}{PATH}")
    return {"project": project, "venv": venv, "before": before, "said": said, "study": folder / "study"}


def test_the_winner_is_measured_and_checked_in_the_users_script(tuned):
    study = load_study(tuned["study"])
    assert [trial.result.failure for trial in study.trials] == [None] * len(study.trials)
    winner = study.recommendation.winner
    checks = {c.name: c.status for c in study.recommendation.checks if c.config == winner.config}
    assert len(checks) >= 4 and set(checks.values()) == {"passed"}, checks
    assert study.setup.job.model.vocab_size == 255  # from the tokenizer
    assert any(trial.result.profile_s for trial in study.trials)
    assert "your data loader" not in tuned["said"]


def test_neither_the_users_folder_nor_their_environment_changes(tuned):
    assert (contents(tuned["project"]), contents(tuned["venv"])) == tuned["before"]
    python = tuned["venv"] / "bin" / "python"
    assert load_study(tuned["study"]).setup.python == str(python) and str(python) in tuned["said"]
    for package in ("autotune", "optuna", "pydantic"):
        assert subprocess.run([python, "-P", "-c", f"import {package}"], capture_output=True).returncode


def test_a_secret_reaches_the_script_and_no_file_of_ours(tuned):
    assert f"of {len(SECRET)} characters" in (tuned["study"] / "trials/0000/trial.log").read_text()
    files = [path for path in tuned["study"].rglob("*") if path.is_file()]
    assert not [path for path in files if SECRET.encode() in path.read_bytes()]
    assert SECRET not in tuned["said"]


def test_the_diff_applied_to_the_script_trains_with_the_winners_values_and_peak(tuned, tmp_path):
    best, project = load_best(tuned["study"]), copy_project(tmp_path)
    script = (project / "train.sh").read_text()
    changes = re.findall(r"^([-+]) (--.*)$", tuned["said"], re.MULTILINE)
    assert ("-", "--recompute-granularity full") in changes
    for sign, flag in changes:
        assert sign == "+" or f"    {flag}\n" in script
        old, new = (f"    {flag}\n", "") if sign == "-" else ("ARGS=(\n", f"ARGS=(\n    {flag}\n")
        script = script.replace(old, new)
    (project / "train.sh").write_text(script)
    assert best.env["PYTORCH_CUDA_ALLOC_CONF"] == "expandable_segments:True"

    said = run("simulate", "--", "bash", "train.sh", cwd=project)
    assert (project / "finished").exists() and (project / "checkpoints/iter_0000004").is_dir()
    assert read_user_run(project / "train.log").config == best.config
    peak = max(int(size.replace(",", "")) for size in re.findall(r"rank \d: ([\d,]+) bytes", said))
    assert peak / 2**30 == pytest.approx(best.result.peak_memory_gib, rel=0.05)


@pytest.mark.extended
def test_a_layer_that_the_predictor_does_not_know_is_measured_and_traced(tmp_path):
    """The script also refuses the larger micro batches, which costs only those trials."""
    project, env = copy_project(tmp_path), {"SCRIPT": "pretrain_own_layer.py", "LARGEST_MICRO_BATCH": "2"}
    (tmp_path / "space.yaml").write_text(
        "others: baseline\nknobs:\n  micro_batch_size: [1, 2, 4]\n  recompute_granularity: [null]\n"
    )
    flags = ["--backend=cpu", "--no-confirm", "--sampler=random", "--space", tmp_path / "space.yaml"]
    said = run(*flags, "--out", tmp_path / "study", "--", "bash", "train.sh", cwd=project, **env)
    assert "cannot predict your own layers" in said and "WideMixer" in said
    assert "predicted to fit" not in said and "GPU-hours" not in said

    study = load_study(tmp_path / "study")
    (refused,) = [trial for trial in study.trials if trial.result.failure]
    assert (refused.config.micro_batch_size, refused.result.failure.cause) == (4, "invalid_config")
    assert "This script takes no micro batch of 4" in refused.result.failure.message
    assert study.front and {point.result.evidence for point in study.front} == {"measured"}

    baseline = study.trials[0]
    traced = json.loads(run("predict", "--trace", "--json", "--", "bash", "train.sh", cwd=project, **env))
    assert traced["evidence"] == "traced"
    assert traced["peak_allocated_gib"] == pytest.approx(baseline.result.peak_allocated_gib, rel=0.02)
    assert baseline.predicted.peak_allocated_gib < 0.5 * baseline.result.peak_allocated_gib


@pytest.mark.extended
def test_the_esm2_export_trains_on_a_fasta_file_saves_and_resumes(tmp_path, venv):
    """The study's built-in trainer, and then the script, run in the environment on the PATH."""
    path = f"{venv}/bin{os.pathsep}{PATH}"
    (tmp_path / "model.json").write_text(json.dumps(TINY_ESM))
    draw = random.Random(0)
    proteins = ("".join(draw.choices("LAGV", k=draw.randint(10, 90))) for _ in range(100))
    (tmp_path / "proteins.fasta").write_text("".join(f">a protein\n{protein}\n" for protein in proteins))
    job = "--model model.json --gpus 2 --seq-length 32 --global-batch-size 8 --backend cpu --trials 1"
    run(*job.split(), "--no-confirm", "--target=megatron-lm", "--out=study", cwd=tmp_path, PATH=path)
    assert load_study(tmp_path / "study").setup.python == str(venv / "bin" / "python")

    def losses(*more):
        flags = "--data-path proteins.fasta --train-iters 8 --lr 2e-3 --log-interval 1 --num-workers 0"
        flags += " --eval-interval 4 --eval-iters 1 --save-interval 4"
        command = ["simulate", "--", "bash", "study/megatron-lm.sh", *flags.split(), *more]
        said = run(*command, cwd=tmp_path, PATH=path, **LOOPBACK)
        assert "validation loss at iteration 8" in said
        return {int(step): float(x) for step, x in re.findall(r"iteration +(\d+)/.* lm loss: (\S+)", said)}

    whole = losses("--save", "saved")
    assert whole[8] < whole[1] - 0.5
    (tmp_path / "saved/latest_checkpointed_iteration.txt").write_text("4")
    assert losses("--load", "saved") == pytest.approx({step: whole[step] for step in (5, 6, 7, 8)}, rel=1e-4)
