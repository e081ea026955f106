"""Fixtures for the machine that a test runs on: its processes, its GPUs and its Slurm cluster."""

import os
import shutil
import subprocess
import textwrap
import uuid
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from own_script import NEEDS_TRAINING, PATH, copy_project
from slurm_cluster import missing_programs, start_cluster
from trial_driver import Trainer

# What planted code can use. It runs before the process's own code, and `finish` or `fail` stands in for that.
PRELUDE = """
import json, os, signal, subprocess, sys, threading, time
from pathlib import Path

arguments = sys.orig_argv
role = (
    "torchrun" if "torch.distributed.run" in arguments
    else "node supervisor" if "autotune.launch.node_supervisor" in arguments
    else "rank" if "autotune_trials.builtin" in arguments or "AUTOTUNE_TRIAL" in os.environ
    else "import check" if arguments[-1] == "--import"
    else None
)
rank = int(os.environ.get("RANK", 0))
following = dict(zip(arguments, arguments[1:]))
folder = Path(os.environ.get("AUTOTUNE_TRIAL", following.get("autotune_trials.script.rank", arguments[-1])))

def attempt():
    return (folder / "trial.log").read_text().count("=== Attempt")

def write(name, **record):
    (folder / f".{rank}").write_text(json.dumps(record))
    (folder / f".{rank}").replace(folder / f"rank{rank}{name}.json")

def enter(phase, steps_done=0):
    write(".progress", pid=os.getpid(), phase=phase, steps_done=steps_done)

def finish(**facts):
    sizes = dict.fromkeys(("peak_allocated_bytes", "peak_device_bytes", "peak_host_bytes"), 1)
    write("", rank=rank, host="here", pipeline_stage=0, steps=[], effective_config=facts, **sizes)
    os._exit(0)

def fail(kind, message, phase="timed"):
    write(".error", time=time.time(), phase=phase, kind=kind, message=message, traceback="")
    os._exit(1)

def hang():
    time.sleep(3600)

def at_phase(phase, action):
    "Has the real rank call `action` whenever it enters the phase, with `folder` as that trial's."
    def watch(event, details):
        global folder
        if event == "os.rename" and str(details[1]).endswith("progress.json"):
            if f'"{phase}"' in Path(details[0]).read_text():
                folder = Path(details[1]).parent
                action()
    sys.addaudithook(watch)

def at_timed_step(action):
    at_phase("timed", action)
"""


@pytest.fixture(autouse=True)
def own_processes(monkeypatch):
    """Lists the live processes that this test started, however far down. One left over fails the test."""
    for name in list(os.environ):
        if name.startswith(("SLURM", "SBATCH", "SALLOC", "SRUN", "AUTOTUNE_SRUN", "AUTOTUNE_PYTHON")):
            monkeypatch.delenv(name)
    mark = uuid.uuid4().hex
    monkeypatch.setenv("STARTED_BY_TEST", mark)

    def alive():
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                # A new object, since psutil remembers the program that a process had before its `exec`.
                is_python = "python" in psutil.Process(process.pid).exe()
                if is_python and process.environ().get("STARTED_BY_TEST") == mark:
                    found.append(process)
        return found

    yield alive
    left = alive()
    commands = [process.as_dict(["cmdline"]) for process in left]
    for process in left:
        process.kill()
    assert not commands


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A folder that comes first on the path of every Python that the test starts."""
    folder = tmp_path / "site"
    folder.mkdir()
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    return folder


@pytest.fixture
def plant(site):
    """Runs code at the start of every process in a role."""
    script = site / "sitecustomize.py"
    script.write_text(PRELUDE)

    def add(code, role="rank"):
        body = textwrap.indent(textwrap.dedent(code), "    ")
        script.write_text(f"{script.read_text()}\nif role == {role!r}:\n{body}\n")

    return add


@pytest.fixture(scope="session", params=["built-in", pytest.param("own script", marks=NEEDS_TRAINING)])
def trainer(request, tmp_path_factory):
    if request.param == "built-in":
        return Trainer()
    script = copy_project(tmp_path_factory.mktemp("trainer")) / "train.sh"
    return Trainer("env", f"PATH={PATH}", "bash", str(script))


@pytest.fixture(scope="session")
def nvml_folder(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler for the stand-in of the NVIDIA driver")
    folder = tmp_path_factory.mktemp("nvml")
    source = Path(__file__).with_name("nvml.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", folder / "libnvidia-ml.so.1", source], check=True)
    return folder


@pytest.fixture
def fake_gpus(nvml_folder, monkeypatch, plant):
    """Shows GPUs to the test's child processes. Unless `real_torch`, their torch claims to use them."""

    def show(*gpus, real_torch=False, versions=None):
        specs = [gpu if isinstance(gpu, str) else f"NVIDIA H100 80GB HBM3={gpu}" for gpu in gpus]
        monkeypatch.setenv("FAKE_GPUS", "mismatch" if gpus == ("mismatch",) else ";".join([*specs, ""]))
        monkeypatch.setenv("LD_LIBRARY_PATH", str(nvml_folder), prepend=os.pathsep)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        if not real_torch:
            found = {"versions": {"cuda": "13.0", "nccl": "2.28.9"} | (versions or {}), "broken": {}}
            plant(f"print(json.dumps({found}), flush=True); os._exit(0)", "import check")

    return show


@pytest.fixture(scope="module")
def shared_cluster():
    if missing := missing_programs():
        pytest.skip(f"Slurm is not installed: no {', '.join(missing)}")
    with start_cluster() as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster, own_processes, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", str(shared_cluster.conf))
    yield shared_cluster
    shared_cluster.cancel_jobs()
