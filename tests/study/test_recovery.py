"""A study's folder after damage, beside a user's own files, and a study that is cut short or left."""

import os
import signal
import subprocess
from dataclasses import replace

import pytest
from scripted import ScriptedExecutor, as_predicted, problem, run
from support import AUTOTUNE, autotune, in_process

from autotune import InputError, load_best
from autotune.storage.study_dir import claimed, load_study, whole_journal
from autotune.study import run as running
from autotune.study.outputs import write_outputs


@pytest.fixture
def finished(tmp_path):
    study = run(as_predicted, trials=3, path=tmp_path / "journal.log")
    write_outputs(tmp_path, study)
    return study


def resumed(folder, setup):
    with claimed(folder, setup):
        return tuple(whole_journal(folder, setup).trials)


@pytest.mark.parametrize("name", ["journal.log", "study.json"])
@pytest.mark.parametrize("damage", ["deleted", "halved", "garbled"])
def test_either_record_is_rebuilt_from_the_other(finished, tmp_path, name, damage):
    data = (file := tmp_path / name).read_bytes()
    left = {"halved": data[: len(data) // 2], "garbled": data.replace(b'"', b"", 9)}.get(damage)
    file.write_bytes(left) if left else file.unlink()
    assert resumed(tmp_path, finished.setup) == finished.trials == load_study(tmp_path).trials
    assert left is None or (tmp_path / f"{name}.damaged").read_bytes() == left
    ran = []
    run(lambda spec: ran.append(spec) or as_predicted(spec), trials=3, path=tmp_path / "journal.log")
    assert ran == []


def test_another_job_does_not_take_over_a_damaged_study(finished, tmp_path):
    (tmp_path / "study.json").write_text("{")
    other = finished.setup.but(job=finished.setup.job.but(seq_length=64))
    with pytest.raises(InputError, match="damaged"):
        resumed(tmp_path, other)
    assert (tmp_path / "study.json").read_text() == "{"


def test_the_users_own_hidden_files_are_left_alone(tmp_path):
    theirs = {".lock": "mine\n", ".draft.7.tmp": "also mine"}
    for name, text in theirs.items():
        (tmp_path / name).write_text(text)
    with claimed(tmp_path, problem().setup), pytest.raises(InputError, match="Another autotune"):
        resumed(tmp_path, problem().setup)
    assert {name: (tmp_path / name).read_text() for name in theirs} == theirs


def test_repeats_count_under_another_budget_too(finished, tmp_path):
    ran, other = [], problem(budget_gib=71.9)
    other = replace(other, setup=other.setup.but(search_id="another"))
    again = run(lambda s: ran.append(s) or as_predicted(s), other, trials=1, path=tmp_path / "journal.log")
    repeated = {trial.config for trial in finished.trials if trial.role == "repeat"}
    assert repeated and not [spec for spec in ran if spec.role == "repeat" and spec.config in repeated]
    assert again.recommendation.finalists


@pytest.mark.parametrize(
    ("role", "search", "said"),
    [
        ("baseline", {}, "Stopped after 1 of 16 trials"),
        ("repeat", {"trials": 3, "sampler": "random"}, "Stopped while confirming"),
    ],
)
def test_a_study_that_is_interrupted_says_so_everywhere(tmp_path, monkeypatch, role, search, said):
    class Interrupted(ScriptedExecutor):
        def evaluate(self, number, spec):
            if spec.role == role:
                os.kill(os.getpid(), signal.SIGINT)
            return super().evaluate(number, spec)

    of = problem(out=tmp_path, **search)
    monkeypatch.setattr(running, "MeasuredExecutor", lambda *_: Interrupted(of.setup, as_predicted))
    running.run_study(of)
    assert said in load_best(tmp_path).warnings[0]
    for name in ("best.yaml", "report.html"):
        text = (tmp_path / name).read_text()
        assert said in text and "Keep what you have" not in text


def test_a_study_goes_on_when_its_reader_has_gone(tmp_path):
    command = [*AUTOTUNE, "--model=esm2-8m", "--gpus=2", "--backend=predict", "--out", tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as study:
        study.stdout.close()
    assert study.returncode == 0 and load_best(tmp_path)


def test_a_folder_whose_name_is_not_utf_8_gives_no_traceback(tmp_path):
    folder = os.fsdecode(bytes(tmp_path) + b"/caf\xe9")
    done = autotune("--model=esm2-8m", "--gpus=2", "--backend=predict", "--out", folder, errors="replace")
    assert done.returncode == 0 and load_best(folder), done.stderr


def test_ctrl_c_during_imports_gives_no_traceback(tmp_path):
    (tmp_path / "pydantic.py").write_text("raise KeyboardInterrupt")
    done = autotune("export", "--help", env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert (done.returncode, done.stderr.strip()) == (1, "Aborted!")


@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [
        ("--model=llama3-70b --gpus=2", 3, "nothing was queued"),
        ("--model=esm2-8m --gpus=2 --slurm-time=banana", 2, "not a duration"),
        ("--model=esm2-8m --gpus=2 --out=.", 2, "holds a different study"),
        ("--model=esm2-8m --gpus=2 --slurm-time=2h", 0, "--time=120"),
    ],
)
def test_a_submission_is_checked_before_the_queue_and_shown(finished, tmp_path, flags, status, words):
    done = in_process(*flags.split(), "--slurm", "--dry-run", cwd=tmp_path)
    assert done.returncode == status and words in done.stdout + done.stderr
    assert ("-m autotune --model=" in done.stdout) == (status == 0)
