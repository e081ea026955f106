"""Launch commands as people write them. After each test, no process may be left (see conftest.py)."""

import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from own_script import PATH, contents, copy_project, needs_training
from slurm_cluster import wait_until
from support import AUTOTUNE, autotune

from autotune.capture.run import capture
from autotune.errors import InputError
from autotune.trials.script import CAPTURE_VARIABLE

FLAGS = (
    "--num-layers 4 --hidden-size 64 --num-attention-heads 4 --seq-length 64 --max-position-embeddings 64 "
    "--bf16 --tokenizer-type NullTokenizer --vocab-size 255 --micro-batch-size 2 --global-batch-size 64 "
    "--train-iters 4 --lr 1e-4"
)
# Each with the GPUs in all, and in a node.
SCRIPTS = {
    "overwrites PYTHONPATH and redirects": (
        """
        export PYTHONPATH=/their/fork
        torchrun --nnodes 2 --nproc_per_node 8 --master_addr head pretrain_tiny.py $FLAGS > train.log 2>&1
        """,
        (16, 8),
    ),
    "sets PYTHONPATH for the launcher alone": (
        "PYTHONPATH=/their/fork python -m torch.distributed.run --nproc-per-node 4 pretrain_tiny.py $FLAGS",
        (4, 4),
    ),
    "srun in front of torchrun": (
        """
        #SBATCH --nodes=4
        #SBATCH --gres=gpu:8
        head=$(scontrol show hostnames $SLURM_JOB_NODELIST | head -n 1)
        srun -l torchrun --nnodes $SLURM_NNODES --nproc-per-node gpu --rdzv-endpoint $head:29500 \\
            pretrain_tiny.py $FLAGS
        """,
        (32, 8),
    ),
    "submits a here-document": (
        """
        sbatch <<END
        #!/bin/bash
        #SBATCH -N 2 --ntasks-per-node 8
        #SBATCH --dependency=singleton
        srun python pretrain_tiny.py $FLAGS 2>&1 | tee train.log
        END
        """,
        (16, 8),
    ),
    "submits itself, with a task for each rank": (
        """
        [ -n "$SLURM_JOB_ID" ] || exec sbatch -N 2 --ntasks-per-node 4 "$0"
        srun bash -c "python -u pretrain_tiny.py $FLAGS"
        """,
        (8, 4),
    ),
}


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(copy_project(tmp_path))
    monkeypatch.setenv("PATH", PATH)
    monkeypatch.setenv("FLAGS", FLAGS)
    return tmp_path / "my project"


def launch_script(project, body):
    (project / "launch.sh").write_text(f"#!/bin/bash\n{textwrap.dedent(body).strip()}\ntouch went-on\n")
    return ["bash", "launch.sh"]


@needs_training
@pytest.mark.extended
@pytest.mark.parametrize("name", SCRIPTS)
def test_a_launch_is_captured_and_goes_no_further(project, name):
    body, gpus = SCRIPTS[name]
    command = launch_script(project, body)
    (project / "train.log").write_text("The log of the last run.\n")
    before = contents(project)
    captured = capture(command)
    assert (captured.gpus, captured.gpus_per_node) == gpus
    assert (captured.python, captured.cwd) == (sys.executable, str(project))
    assert captured.values["data_parallel_size"] == gpus[0] and captured.vocab_size == 255
    assert captured.env.get("PYTHONPATH") == ("/their/fork" if "PYTHONPATH" in body else None)
    assert contents(project) == before


@pytest.mark.parametrize(
    "redirect",
    [
        "> train.log",
        "&> train.log",
        ">& train.log",
        ">| train.log",
        "1> train.log 2> errors.log",
        '> "$PWD"/train.log 2>&1',
        "> $(echo train).log < /dev/null",
    ],
)
def test_a_redirected_launch_leaves_the_last_log_alone(project, redirect):
    command = launch_script(project, f'python -c "exit(7)" pretrain.py --note "a > b" {redirect}')
    (project / "train.log").write_text("The log of the last run.\n")
    before = contents(project)
    with pytest.raises(InputError, match="ended with status 7"):
        capture(command)
    assert contents(project) == before


def test_a_script_s_own_regular_expression_keeps_its_match(project):
    body = "[[ size=7 =~ =([0-9]) ]]; echo matched > /dev/null; exit ${BASH_REMATCH[1]}"
    with pytest.raises(InputError, match="ended with status 7"):
        capture(launch_script(project, body))


@needs_training
def test_plain_python_takes_its_gpus_from_the_flag(project):
    done = autotune("--dry-run", "--gpus=4", "--", "python", "pretrain_tiny.py", *FLAGS.split())
    assert done.returncode == 0, done.stderr
    assert "on 4 x h100" in done.stdout and "Baseline: mbs2" in done.stdout


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("echo no such data set >&2; exit 7", "ended with status 7(.|\n)*no such data set"),
        ("python -c 'print(1)'; exit", "has to start a script that uses Megatron-LM"),
        (
            "setsid python -c 'import time; time.sleep(600)' & until [ -f no ]; do sleep 9; done",
            "After 3 s.*--startup-timeout",
        ),
        ("python -I -m torch.distributed.run pretrain_tiny.py", "Python's -I keeps the probe out"),
        ("docker run image torchrun pretrain_tiny.py", "launches through docker. Start a shell"),
        ("mpirun -n 8 python pretrain_tiny.py", "launches through mpirun"),
    ],
)
def test_a_command_that_never_reaches_megatron_is_explained(project, body, words):
    with pytest.raises(InputError, match=words):
        capture(launch_script(project, body), timeout_s=3 if "sleep" in body else None)
    assert not (project / "went-on").exists()


@pytest.mark.parametrize(
    ("kill", "number"),
    [
        (os.kill, signal.SIGKILL),
        (os.killpg, signal.SIGKILL),
        (os.kill, signal.SIGTERM),
        (os.killpg, signal.SIGINT),
    ],
)
def test_the_command_ends_with_a_driver_that_gets_a_signal(project, own_processes, kill, number):
    waiting = "python -c 'import time; time.sleep(600)'"
    command = launch_script(
        project, f"trap 'rm train.sh' EXIT TERM HUP\nsetsid {waiting} &\n{waiting} pretrain.py"
    )
    before = contents(project)

    def sleepers():
        return [
            p for p in own_processes() if "time.sleep" in " ".join(p.as_dict(["cmdline"])["cmdline"] or ())
        ]

    # A test run in the background ignores SIGINT, and so would the driver.
    as_in_a_terminal = ["env", "--default-signal=INT", *AUTOTUNE]
    with subprocess.Popen([*as_in_a_terminal, "--dry-run", "--", *command], start_new_session=True) as driver:
        wait_until(lambda: len(sleepers()) == 2, "the command", 60)
        (folder,) = {Path(name) for one in sleepers() if (name := one.environ().get(CAPTURE_VARIABLE))}
        kill(driver.pid, number)
    wait_until(lambda: not own_processes(), "the command to end", 30)
    wait_until(lambda: not folder.exists(), "the capture's folder to go", 30)
    assert contents(project) == before


def test_a_failed_capture_shows_no_secret(project, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "made-up-value-of-a-token")
    with pytest.raises(InputError, match="refused") as raised:
        capture(launch_script(project, 'set -x; echo "$HF_TOKEN was refused"; exit 1'))
    assert "made-up" not in str(raised.value)


@pytest.mark.slow
def test_an_sbatch_by_its_full_path_queues_nothing(project, cluster):
    sbatch = subprocess.check_output(["which", "sbatch"], text=True).strip()
    with pytest.raises(InputError, match="was not captured"):
        capture(launch_script(project, f"{sbatch} --hold --wrap 'sleep 60'; exit"))
    assert cluster.run("squeue", "--noheader").stdout == ""
