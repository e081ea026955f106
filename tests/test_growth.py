"""A later release, made by adding to a copy of this one: a knob, a knob's value and a model's field."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import optuna
import pytest
import yaml
from optuna.storages.journal import JournalFileBackend, JournalStorage
from support import TINY_ESM, autotune

from autotune.cluster.selection import select_resources
from autotune.errors import InputError
from autotune.records.best import load_best, to_yaml
from autotune.records.result import Failure
from autotune.storage.identity import default_folder
from autotune.storage.study_dir import load_study
from autotune.trainers.draft import flattened

ROOT = Path(__file__).parents[1]
KNOB = "check_for_large_grads"  # a field of Megatron's DDP config that is no knob of ours
DECLARATION = f"""\
    {KNOB}: bool = flag(
        False, trades="Nothing.", numerics="same", group="optimizer", holders=("ddp",), label="throw-away"
    )
"""
UNPRICED = "    return Optimizer(buffer,"
COST = f'    seconds = seconds * np.where(s.table["{KNOB}"], 0.5, 1)\n'
STORED = ROOT / "tests" / "stored"


def release(folder, *edits):
    """The environment in which `autotune` is the edited copy."""
    package = shutil.copytree(ROOT / "autotune", folder / "autotune")
    for part in ("trials", "search_spaces"):
        shutil.copytree(ROOT / part, package / part)
    with (package / "knobs" / "optimizer.py").open("a") as file:
        file.write(DECLARATION)
    for name, old, new in edits:
        text = (package / name).read_text()
        assert text.count(old) == 1
        (package / name).write_text(text.replace(old, new))
    return os.environ | {"PYTHONPATH": str(folder)}


@pytest.fixture(scope="module")
def with_knob(tmp_path_factory):
    return release(tmp_path_factory.mktemp("knob"), ("predictor/optimizer.py", UNPRICED, COST + UNPRICED))


def succeed(*arguments, **options):
    done = autotune(*arguments, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_a_declared_and_priced_knob_is_searched_exported_read_again_and_reported(with_knob, tmp_path):
    run = partial(succeed, cwd=tmp_path, env=with_knob)
    said = run("--model", "gpt2", "--gpus", 2, "--global-batch-size", 8, "--backend", "predict", "--out", "s")
    assert re.search(r"Winner: .*throw-away", said)
    assert f'"{KNOB}": "true"' in (tmp_path / "s" / "report.html").read_text()
    assert KNOB in (tmp_path / "s" / "trials.csv").read_text().splitlines()[0]
    assert yaml.safe_load(run("export", "s", "--to", "bridge"))["ddp"][KNOB] is True
    assert f"recipe.trainer.strategy.ddp.{KNOB} = True" in run("export", "s", "--to", "nemo2")
    run("export", "s", "--to", "megatron-lm", "--out", "run.sh")
    assert "--check-for-large-grads" in (tmp_path / "run.sh").read_text()
    assert json.loads(run("predict", "--from", "run.sh", "--json"))["config"][KNOB] is True


@pytest.mark.slow
def test_it_runs_on_real_ranks_and_is_read_back_from_megatron(with_knob, tmp_path):
    (tmp_path / "tiny.json").write_text(json.dumps(TINY_ESM))
    (tmp_path / "space.yaml").write_text(f"knobs: {{{KNOB}: auto}}")
    job = "--model tiny.json --gpus 1 --backend cpu --seq-length 32 --global-batch-size 2"
    search = ["--space", "space.yaml", "--sampler", "random", "--no-confirm", "--out", "s"]
    succeed(*job.split(), *search, cwd=tmp_path, env=with_knob)
    reports = [json.loads(path.read_text()) for path in sorted(tmp_path.glob("s/trials/*/rank0.json"))]
    asked = [trial["config"][KNOB] for trial in json.loads((tmp_path / "s/study.json").read_text())["trials"]]
    assert [report["effective_config"][KNOB] for report in reports] == asked and set(asked) == {False, True}


def test_a_knob_without_a_cost_fails_the_suite(tmp_path):
    test = f"{ROOT}/tests/predictor/test_every_knob.py::test_some_prediction_depends_on_it[{KNOB}]"
    command = [sys.executable, "-P", "-m", "pytest", "-q", "-p", "no:cacheprovider", test]
    done = subprocess.run(command, env=release(tmp_path), cwd=tmp_path, capture_output=True, text=True)
    assert f"no prediction changes with {KNOB}" in done.stdout and done.returncode == 1


def restore(name, home, first_folder):
    """Puts a stored study where its own command looks for it. Its versions become this machine's."""
    setup = load_study(STORED / name).setup
    assert default_folder(setup).name == first_folder
    versions = select_resources("cpu", 2).versions
    folder = shutil.copytree(STORED / name, home / default_folder(setup.but(versions=versions)))
    document = json.loads((folder / "study.json").read_text())
    document["setup"]["versions"] = versions
    (folder / "study.json").write_text(json.dumps(document))
    return folder


def distributions(folder):
    storage = JournalStorage(JournalFileBackend(str(folder / "journal.log")))
    return [trial.distributions for trial in optuna.load_study(study_name="autotune", storage=storage).trials]


@pytest.mark.slow
def test_a_format_1_study_continues_from_its_own_command_in_a_later_release(tmp_path):
    env = release(
        tmp_path / "release",
        ("models/blocks/experts.py", '"moe_act", "shared_experts")', '"moe_act", "shared_experts", "mhc")'),
        ("models/blocks/mlp.py", "size: Size\n", "size: Size\n    later_field: int = 0\n"),
    )
    home = tmp_path / "home"
    folder = restore("format-1", home, "autotune-tiny-2xcpu-256599")
    (home / "tiny.json").write_text(json.dumps(TINY_ESM))
    job = "--model tiny.json --gpus 2 --backend cpu --seq-length 64 --global-batch-size 32"
    run = partial(succeed, *job.split(), "--space", folder / "space.yaml", cwd=home, env=env)

    assert "holds 8 finished trials" in run("--trials", 2)
    # Its allowance was spent, and its repeats still count. Its bf16 gradients gained nothing, so the config
    # with fp32 ones now wins, and needs checks of its own.
    added = json.loads((folder / "study.json").read_text())["trials"][8:]
    assert [(t["role"], t["subject"]["grad_reduce_in_fp32"]) for t in added] == [("check", True)] * 2

    run("--trials", 3, "--sampler", "random", "--no-confirm")
    *before, new = json.loads((folder / "study.json").read_text())["trials"]
    assert (len(before), new["role"], new["result"]["failure"]) == (10, "search", None)
    assert new["question"] == before[0]["question"] and new["job"]["global_batch_size"] == 32
    assert distributions(folder)[-1] == distributions(folder)[0]
    assert [path.name for path in home.glob("autotune-*")] == [folder.name]


def test_a_study_that_ignored_the_users_flags_goes_on_as_it_began_and_keeps_them(tmp_path):
    folder = restore("format-1-from", tmp_path, "autotune-run-2xcpu-87d29c")
    theirs = "--attention-backend unfused --cross-entropy-loss-fusion --no-gradient-accumulation-fusion"
    for choice in ((), ("--point", 1)):
        assert theirs in " ".join(succeed("export", folder, "--to", "megatron-lm", *choice).split())

    said = succeed(
        "--from",
        folder / "run.txt",
        "--gpus",
        2,
        "--backend",
        "cpu",
        "--trials",
        1,
        "--no-confirm",
        cwd=tmp_path,
    )
    assert "Trials run without your attention_backend" in said and "No flag changes" in said
    assert len(load_study(folder).trials) == 1
    assert theirs in " ".join((folder / "megatron-lm.sh").read_text().split())


@pytest.mark.slow
def test_a_stored_trial_can_be_run_again(tmp_path):
    folder = shutil.copytree(STORED / "format-1-from" / "trials" / "0000", tmp_path / "trial")
    named = shlex.join([sys.executable, "-P", "-m", "autotune.backends", str(folder)])
    failure = Failure.parse({"cause": "crash", "message": "It crashed.", "rerun": named})
    assert "The trial succeeded" in subprocess.check_output(failure.rerun, shell=True, text=True)


def test_best_yaml_keeps_every_key_that_format_1_had_except_the_stack_s_copies_of_the_config():
    stored = yaml.safe_load((STORED / "format-1" / "best.yaml").read_text())
    software = ("device", "transformer_engine", "gradient_accumulation_fusion")
    stored["stack"] = {key: stored["stack"][key] for key in software}
    written = flattened(yaml.safe_load(to_yaml(load_best(STORED / "format-1"))))
    assert flattened(stored).items() <= written.items()


def test_what_only_a_stored_stack_says_is_not_lost(tmp_path):
    def edited(old, new):
        text = (STORED / "format-1" / "best.yaml").read_text()
        assert old in text
        (tmp_path / "best.yaml").write_text(text.replace(old, new))
        return load_best(tmp_path)

    assert edited("attention: fused", "attention: unfused").config.attention_backend == "unfused"
    assert edited("apex: false", "apex: true").stack.transformer_engine
    assert edited("\nenv:", "\n  deterministic_mode: true\nenv:").kernels.deterministic
    with pytest.raises(InputError, match="Unknown key 'devise'"):
        edited("  device: cpu\n  trans", "  devise: cpu\n  trans")
