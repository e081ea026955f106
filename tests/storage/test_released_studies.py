"""Studies that earlier releases stored still open, report, export and resume.

tests/stored/960d984 is a user's project folder. It holds each study under its default name, and its inputs.
"""

import os
import shutil
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import pytest
from own_script import NEEDS_TRAINING, PATH
from scripted import ScriptedExecutor, problem
from support import autotune, in_process, needs_te_standin

from autotune.cli import main
from autotune.cluster.packages import Interpreter, survey_packages
from autotune.predictor.predict import predict_config
from autotune.records.best import load_best, load_front
from autotune.space.space import Space
from autotune.storage.identity import default_folder
from autotune.storage.journal import read_trials
from autotune.storage.study_dir import journal_file, load_study
from autotune.study import run as running
from autotune.trainers.registry import TARGETS

PROJECT = Path(__file__).parents[1] / "stored" / "960d984"


class Stored(NamedTuple):
    folder: str
    command: str  # that made it. All were given `--space space.yaml` too


ENGINE = {"transformer-engine": "2.21.0"}
PREDICT = "--gpus 8 --backend predict --target megatron-lm"
TINY = "--model tiny.json --backend cpu --seq-length 32"
STUDIES = {
    "predicted": Stored("autotune-llama3-8b-8xh100-80gb-c963fb", f"--model llama3-8b {PREDICT}"),
    "from a run": Stored("autotune-llama31-8xh100-80gb-992f13", f"--from llama31.sh {PREDICT}"),
    "measured": Stored("autotune-tiny-1xcpu-beaa5d", f"{TINY} --gpus 1 --global-batch-size 4"),
    "projected": Stored(
        "autotune-tiny-2xcpu-b6f257", f"{TINY} --gpus 2 --measure-on 1 --global-batch-size 8"
    ),
    "script": Stored("autotune-pretrain_tiny-1xcpu-23cd4f", "--backend cpu -- env RANKS=1 bash train.sh"),
}

# Each stored study's folder, with the default name that its release gave it.
NAMES = {
    "format-1": "autotune-tiny-2xcpu-256599",
    "format-1-from": "autotune-run-2xcpu-87d29c",
    "c68ecb9/autotune-tiny-1xcpu-bc97f8": "autotune-tiny-1xcpu-bc97f8",
    **{f"960d984/{one.folder}": one.folder for one in STUDIES.values()},
}
EVERY_STUDY = sorted(
    str(file.parent.relative_to(PROJECT.parent)) for file in PROJECT.parent.rglob("study.json")
)


@pytest.fixture
def project(tmp_path):
    return shutil.copytree(PROJECT, tmp_path / "project")


def repeat(project, stored, *flags):
    """Runs the study's command again, and checks that it made no other folder."""
    words = ["--space", "space.yaml", *flags, *stored.command.split()]
    done = autotune(*words, cwd=project, env=os.environ | {"PATH": PATH}, timeout=600)
    assert done.returncode == 0, done.stderr
    assert sorted(path.name for path in project.glob("autotune-*")) == sorted(
        one.folder for one in STUDIES.values()
    )
    return load_study(project / stored.folder)


@pytest.mark.parametrize("stored", EVERY_STUDY)
def test_it_opens_whole_under_its_name_and_reports_exports_and_resumes(tmp_path, stored, capsys, monkeypatch):
    folder = shutil.copytree(PROJECT.parent / stored, tmp_path / "study")
    study, best = load_study(folder), load_best(folder)
    winner = study.recommendation.winner
    assert default_folder(study.setup).name == NAMES[stored]
    assert read_trials(folder / journal_file(study.setup)) == list(study.trials)
    assert list(load_front(folder).points) == study.front
    # A file whose digest no longer held would open without its figures.
    assert (best.config, best.result.evidence) == (winner.config, study.setup.evidence)
    assert best.result.speed == pytest.approx(winner.result.speed)

    def command(*words):
        with pytest.raises(SystemExit) as ended:
            main(list(map(str, words)))
        said = capsys.readouterr()
        assert ended.value.code == 0, said.err
        return said.out

    command("report", folder)
    assert str(winner.config) in (folder / "report.html").read_text()
    for target in ("megatron-lm", "bridge"):
        assert TARGETS[target].read(command("export", folder, "--to", target), best.job).micro_batch_size == (
            winner.config.micro_batch_size
        )

    # The tests below repeat real commands, which need the first software. These trials need none.
    setup = study.setup.but(search_id="later")
    space = Space("later", {"micro_batch_size": (1, 2), "overlap_grad_reduce": (False, True)})
    later = problem(
        space, setup.budget.memory_gib, job=setup.job, out=folder, trials=1, sampler="random", confirm=False
    )

    def answer(spec):
        predicted = predict_config(spec.job or setup.job, spec.config, setup.software).result()
        return predicted.but(evidence="measured", backend=setup.backend)

    monkeypatch.setattr(running, "MeasuredExecutor", lambda *_: ScriptedExecutor(setup, answer))
    after = running.run_study(replace(later, setup=setup))
    kept = study.trials if setup.runs_trials else ()  # predictions are made anew
    assert after.trials[: len(kept)] == kept and after.searched >= 1
    assert read_trials(folder / journal_file(setup)) == list(load_study(folder).trials) == list(after.trials)


def test_the_export_of_a_run_keeps_its_rope_scaling_and_its_checkpoint(project):
    exported = in_process("export", project / STUDIES["from a run"].folder, "--to", "megatron-lm").stdout
    kept = {"--use-rope-scaling", "--rope-scaling-factor 8", "--load checkpoints", "--rotary-base 500000"}
    assert kept <= {line.strip() for line in exported.splitlines()}


@pytest.mark.parametrize("name", ["predicted", "from a run"])
def test_the_same_command_predicts_again_in_the_same_folder(project, name):
    (project / STUDIES[name].folder / "best.yaml").unlink()
    study = repeat(project, STUDIES[name])
    assert load_best(project / STUDIES[name].folder).config == study.recommendation.winner.config


@pytest.mark.slow
@pytest.mark.parametrize("name", ["measured", "projected", pytest.param("script", marks=NEEDS_TRAINING)])
def test_the_same_command_keeps_every_trial_and_adds_to_them(project, name):
    before = load_study(project / STUDIES[name].folder)
    if before.setup.versions != survey_packages(Interpreter())["versions"]:
        pytest.skip(f"a study resumes only on the software that it began on: {before.setup.versions}")
    after = repeat(project, STUDIES[name], "--trials", "3", "--sampler", "random", "--no-confirm")
    assert after.trials[: len(before.trials)] == before.trials
    assert after.trials[len(before.trials)].result.ok
    assert (after.setup.search_id, after.searched) == (before.setup.search_id, 3)


@pytest.mark.slow
@pytest.mark.megatron
@needs_te_standin
def test_a_cpu_study_from_before_the_stand_in_kernels_resumes_on_its_own_layers(tmp_path):
    """Release c68ecb9 stored it, in a Python that had Transformer Engine's package."""
    project = shutil.copytree(PROJECT.with_name("c68ecb9"), tmp_path / "project")
    (folder,) = project.glob("autotune-*")
    before = load_study(folder)
    if before.setup.versions != survey_packages(Interpreter())["versions"] | ENGINE:
        pytest.skip(f"a study resumes only on the software that it began on: {before.setup.versions}")
    flags = f"{TINY} --gpus 1 --global-batch-size 4 --no-confirm --sampler random --trials 3".split()
    for standins in ("1", "0"):
        done = autotune(*flags, cwd=project, env=os.environ | {"AUTOTUNE_TE_STANDIN": standins}, timeout=600)
        assert done.returncode == 0, done.stderr
        after = load_study(folder)
        assert list(project.glob("autotune-*")) == [folder]
        assert after.trials[:2] == before.trials and after.trials[2].result.ok
        assert (after.searched, after.setup.software) == (3, before.setup.software)
