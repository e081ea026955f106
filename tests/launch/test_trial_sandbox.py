"""A trial of a user's script can never become their real run, nor change their files."""

import os
import subprocess
import sys
import textwrap

import pytest
from launch_scripts import make_folder, snapshot
from own_script import PATH, contents, copy_project, needs_training
from support import autotune

from autotune.launch.node_supervisor import rank_environment
from autotune.launch.program import Program
from autotune.launch.trial_sandbox import TrialPolicy, sandboxed
from autotune.sandbox import landlock
from autotune.storage.study_dir import load_study
from autotune.trials import STARTUP_FOLDER
from autotune.trials.script import TRIAL_VARIABLE

# What a fork might do with flags that the probe does not know. `torch.save` and SQLite write from C.
UNKNOWN_WRITES = """
    import json, os, pathlib, shutil, sqlite3, subprocess, tempfile

    from autotune.trials.script.sandbox import see_shadow_from_first_write

    see_shadow_from_first_write()
    os.makedirs("ckpt/iter_2")
    assert os.path.isdir("ckpt/iter_2")
    pathlib.Path("ckpt/iter_2/weights").write_text("a trial's")
    with open("train.log", "a") as log:
        log.write("A trial's line.")
    with tempfile.NamedTemporaryFile("w", delete=False) as staged:
        staged.write("2")
    shutil.move(staged.name, "ckpt/latest")
    shutil.rmtree("ckpt/iter_1")
    os.chmod("notes.txt", 0o600)
    os.symlink(os.path.abspath("notes.txt"), link := tempfile.gettempdir() + "/link")
    pathlib.Path(link).write_text("through a link")
    sqlite3.connect("metrics.db").execute("create table loss (value)").connection.commit()
    subprocess.run("echo x > cleanup.sbatch; rm settings.sh", shell=True, check=True)
    read = [pathlib.Path(name).read_text() for name in ("ckpt/iter_2/weights", "ckpt/latest", "train.log")]
    pathlib.Path("../trial/read.json").write_text(json.dumps(read))
"""


def run_in_sandbox(folder, code):
    for name in ("trial", "tmp"):
        (folder.parent / name).mkdir()
    program = Program(arguments=(), cwd=str(folder), own_folders=[str(folder.parent / "trial")])
    command = [sys.executable, "-c", textwrap.dedent(code)]
    with sandboxed(program, command, dict(os.environ), str(folder.parent / "tmp")) as process:
        assert process.wait(120)
        return process.poll()


def test_unknown_writes_are_read_back_and_reach_no_file_of_the_user(tmp_path, monkeypatch):
    monkeypatch.setenv(landlock.SWITCH_VARIABLE, "0")
    before = snapshot(folder := make_folder(tmp_path))
    assert run_in_sandbox(folder, UNKNOWN_WRITES) == 0
    assert snapshot(folder) == before
    read = (tmp_path / "trial/read.json").read_text()
    assert read == '["a trial\'s", "2", "The log of the last run.\\nA trial\'s line."]'


@pytest.mark.skipif(landlock.version() < 3, reason="this kernel's Landlock cannot refuse truncation")
@pytest.mark.parametrize("harm", ["open('train.log', 'w')", "os.remove('train.log')", "os.mkdir('new')"])
def test_landlock_holds_where_the_tracer_would_let_a_change_through(tmp_path, monkeypatch, harm):
    monkeypatch.setattr(TrialPolicy, "called", lambda *_: None)
    before = snapshot(folder := make_folder(tmp_path))
    assert run_in_sandbox(folder, f"import os\ntry: {harm}\nexcept PermissionError: exit(7)") == 7
    assert snapshot(folder) == before


@pytest.mark.parametrize("fault", ["no sitecustomize", "the probe fails to load"])
def test_a_rank_without_its_probe_runs_none_of_the_users_code(tmp_path, fault):
    (tmp_path / "train.py").write_text("open('trained', 'w')")
    env = os.environ | {"PYTHONPATH": str(STARTUP_FOLDER) * (fault != "no sitecustomize")}
    command = [sys.executable, "-m", "autotune_trials.script.rank", tmp_path / "no plan here", "train.py"]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode and not (tmp_path / "trained").exists()
    assert ("probe did not load" in done.stderr) == (fault != "no sitecustomize")


def test_torchrun_inherits_no_other_launch_s_place(monkeypatch):
    inherited = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_PORT": "1", "PET_NNODES": "4"}
    for name, value in inherited.items():
        monkeypatch.setenv(name, value)
    assert not {*inherited, TRIAL_VARIABLE} & rank_environment(Program(arguments=())).keys()


@needs_training
def test_a_study_under_an_inherited_rank_with_unknown_outputs_changes_nothing(tmp_path):
    project = copy_project(tmp_path)
    (project / "fork.py").write_text(
        "import os, shutil, torch, pretrain_tiny\n"
        "os.makedirs('checkpoints/fork', exist_ok=True)\n"
        "shutil.copy(__file__, 'checkpoints/fork')\n"
        "torch.save(torch.ones(1), 'checkpoints/fork/state.pt')\n"
        "pretrain_tiny.main()\n"
    )
    before = contents(project)
    env = {"PATH": PATH, "SCRIPT": "fork.py", "RANKS": "1", "RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}
    flags = ["--backend=cpu", "--trials=1", "--no-confirm", "--out", tmp_path / "study"]
    done = autotune(*flags, "--", "bash", "train.sh", cwd=project, env=os.environ | env, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    assert load_study(tmp_path / "study").trials[0].result.ok and contents(project) == before
