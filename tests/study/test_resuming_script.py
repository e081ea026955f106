"""Measured studies of a script that has a real checkpoint, on CPU ranks."""

import os
import re
from dataclasses import replace

import pytest
from own_script import NEEDS_TRAINING, PATH, contents, copy_project
from support import autotune, needs_te_standin

from autotune.knobs.checkpoints import EVERY_FORMAT
from autotune.knobs.config import KNOBS
from autotune.options import Options
from autotune.storage.study_dir import load_study
from autotune.study.plan import plan_study
from autotune.study.resume_check import RESUME
from autotune.study.run import run_study

pytestmark = [*NEEDS_TRAINING, needs_te_standin, pytest.mark.extended]
# Without Transformer Engine's Adam, Megatron's distributed optimizer loads no checkpoint into a new run.
ENV = {"PATH": PATH, "AUTOTUNE_TE_STANDIN": "1"}
FLAGS = (
    "--use-distributed-optimizer --overlap-grad-reduce --hidden-dropout 0 --attention-dropout 0 "
    "--train-iters 7 --save-interval 4 --lr 3e-3 --log-interval 1"
)
COMMAND = ["bash", "train.sh", *FLAGS.split()]


def run(*arguments, cwd):
    done = autotune(*arguments, cwd=cwd, env=os.environ | ENV, timeout=1500)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


def losses(project):
    said = run("simulate", "--", *COMMAND, cwd=project)
    return {int(step): float(loss) for step, loss in re.findall(r"iteration +(\d+)/.* lm loss: (\S+)", said)}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A project whose latest checkpoint is of its fourth step, and the losses that followed that."""
    project = copy_project(tmp_path_factory.mktemp("trained"))
    whole = losses(project)
    (project / "checkpoints/latest_checkpointed_iteration.txt").write_text("4")
    return project, {step: whole[step] for step in (5, 6, 7)}


def test_a_folder_that_a_skipped_step_fills_is_not_taken_for_empty(tmp_path):
    project = copy_project(tmp_path)
    flags = ("--dry-run", "--backend=predict", "--", *COMMAND)
    assert "No checkpoint has to resume" in run(*flags, cwd=project)
    script = (project / "train.sh").read_text()
    (project / "train.sh").write_text(script.replace("ARGS=(", "fetch-run latest checkpoints\nARGS=(", 1))
    assert "Your run may load a checkpoint from checkpoints" in run(*flags, cwd=project)


def test_a_planted_bad_declaration_is_caught_and_the_baseline_wins(trained, tmp_path, monkeypatch):
    monkeypatch.setitem(KNOBS, "bucket_size", replace(KNOBS["bucket_size"], resumes=EVERY_FORMAT))
    for name, value in ENV.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(trained[0])
    faster = "micro_batch_size: [4]\n  recompute_granularity: [null]"
    (space := tmp_path / "space.yaml").write_text(
        f"others: baseline\nknobs:\n  {faster}\n  bucket_size: [20000]\n"
    )
    study = run_study(
        plan_study(Options(backend="cpu", space=space, out=tmp_path / "study", command=COMMAND))
    )

    (check,) = [check for check in study.recommendation.checks if check.name == RESUME]
    assert (check.config.bucket_size, check.status) == (20_000, "failed")
    log = re.search(r"\(see (\S+)\)", check.detail)[1]
    assert "Global shape mismatch" in (tmp_path / "study" / log).read_text()
    assert study.recommendation.winner.config == study.recommendation.baseline.config


def test_the_diff_resumes_the_checkpoint_with_the_same_losses(trained, tmp_path):
    project, expected = trained
    before = contents(project)
    flags = ["--backend=cpu", "--trials=2", "--fix=recompute_granularity=null", "--out", tmp_path / "study"]
    said = run(*flags, "--", *COMMAND, cwd=project)
    assert contents(project) == before and not list((tmp_path / "study").rglob("*.distcp"))
    assert "Your checkpoint in checkpoints has the `torch_dist` format" in said
    answer = load_study(tmp_path / "study").recommendation
    checks = {check.name: check.status for check in answer.checks if check.config == answer.winner.config}
    assert checks[RESUME] == "passed"

    script = (project / "train.sh").read_text()
    for sign, flag in re.findall(r"^([-+]) (--.*)$", said, re.MULTILINE):
        assert sign == "+" or f"    {flag}\n" in script
        old, new = (f"    {flag}\n", "") if sign == "-" else ("ARGS=(\n", f"ARGS=(\n    {flag}\n")
        script = script.replace(old, new)
    assert "--recompute-granularity full" not in script
    (project / "train.sh").write_text(script)
    assert losses(project) == pytest.approx(expected, rel=2e-4)
