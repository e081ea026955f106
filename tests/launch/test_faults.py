"""Faults planted in real Megatron-Core ranks. After each test, no process may be left (see conftest.py)."""

import json
import shlex
import shutil
import subprocess

import pytest
from trial_driver import DRIVER

pytestmark = [pytest.mark.slow, pytest.mark.extended]


def attempts(study, failure=None):
    return (study / (failure.log if failure else "trial0/trial.log")).read_text().count("=== Attempt")


def test_a_killed_rank_is_named_and_tried_once_more(trainer, tmp_path, plant):
    """DeepSpeed#4100: its peer raises first, but that is an echo."""
    plant("if rank == 1: at_timed_step(lambda: os.kill(os.getpid(), signal.SIGKILL))")
    outcome = trainer.run(tmp_path)
    failure = outcome.failure
    assert (failure.cause, failure.rank, outcome.reports) == ("crash", 1, ())
    assert "signal 9" in failure.message
    assert attempts(tmp_path, failure) == 2


def test_a_frozen_rank_times_out_and_the_others_stacks_are_logged(trainer, tmp_path, plant):
    """NeMo#9291: the ranks are alive, and no step completes."""
    plant("if rank == 1: at_timed_step(lambda: os.kill(os.getpid(), signal.SIGSTOP))")
    failure = trainer.run(tmp_path, step_timeout_s=2).failure
    assert (failure.cause, failure.rank) == ("timeout", 1)
    assert failure.message.startswith("No progress for 2 s")
    assert "most recent call first" in (tmp_path / failure.log).read_text()
    assert attempts(tmp_path, failure) == 2


def test_a_rank_out_of_host_memory_fails_once_and_its_rerun_command_works(
    trainer, tmp_path, plant, monkeypatch
):
    """verl#6193: the host's memory has its own cause."""
    plant("""
        def exhaust():
            import psutil, resource, torch
            resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**30,) * 2)
            torch.empty(2**30)
        if rank == 1 and os.environ["LIMITED"]: at_timed_step(exhaust)
    """)
    monkeypatch.setenv("LIMITED", "1")
    study = tmp_path / "a study's folder"
    failure = trainer.run(study).failure
    assert (failure.cause, failure.rank) == ("host_out_of_memory", 1)
    assert "can't allocate memory" in failure.message
    assert attempts(study, failure) == 1

    monkeypatch.setenv("LIMITED", "")
    rerun = subprocess.run(failure.rerun, shell=True, capture_output=True, text=True)
    assert rerun.returncode == 0, rerun.stdout + rerun.stderr
    assert len(list(study.glob("trial0/rerun-*/rank?.json"))) == 2
    assert (study / "trial0/rank1.error.json").exists()


@pytest.mark.megatron
def test_a_taken_port_is_left_for_another_and_the_trial_succeeds(trainer, tmp_path, plant):
    plant(
        """
        import socket
        if attempt() == 1:
            port = next(word for word in arguments if word.startswith("--master-port=")).partition("=")[2]
            squatter = socket.create_server(("127.0.0.1", int(port)))
        """,
        "torchrun",
    )
    phases = []
    outcome = trainer.runner(tmp_path).run(
        trainer.request(), tmp_path / "trial0", 0.1, lambda p: phases.append(p.phase)
    )
    assert outcome.failure is None
    assert [report.rank for report in outcome.reports] == [0, 1]
    assert [step.applied for step in outcome.reports[1].steps] == [True] * 3
    assert phases[0] == "start"
    assert attempts(tmp_path) == 2
    assert "Address already in use" in (tmp_path / "trial0/trial.log").read_text()


def test_a_disk_that_fills_during_a_trial_stops_the_study(trainer, tmp_path, plant):
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    mount = f"mount -t tmpfs -o size=256k tmpfs {shlex.quote(str(tmp_path / 'disk'))}"
    (tmp_path / "disk").mkdir()
    if not shutil.which("unshare") or subprocess.run([*private, mount], capture_output=True).returncode:
        pytest.skip("needs a mount namespace for a small disk")
    plant("""
        def fill():
            with open(folder / "filler", "wb", buffering=0) as file:
                file.write(bytes(2**20))
            os.link(folder / "rank0.progress.json", folder / "kept")  # or replacing it would free a page
        at_timed_step(fill)
    """)
    driver = shlex.join([*DRIVER, str(tmp_path / "disk"), "cpu", "1", "1", *trainer.command])
    printed = subprocess.run([*private, f"{mount} && {driver}"], capture_output=True, text=True, check=True)
    [failure] = json.loads(printed.stdout)["failures"]
    assert failure["cause"] == "environment"
    assert "No space left on device" in failure["message"]


def test_a_log_that_cannot_be_written_stops_the_study(trainer, tmp_path):
    (tmp_path / "trial0").mkdir()
    (tmp_path / "trial0/trial.log").symlink_to("/dev/full")
    failure = trainer.run(tmp_path).failure
    assert failure.cause == "environment"
    assert "No space left on device" in failure.message and "trial.log" in failure.message


def test_a_config_that_megatron_rejects_is_not_tried_again(trainer, tmp_path):
    request = trainer.request(gpus=1, recompute_granularity="full", recompute_method="block")
    failure = trainer.runner(tmp_path, gpus=1).run(request, tmp_path / "trial0", 0.1).failure
    assert (failure.cause, failure.phase) == ("invalid_config", "build")
    assert "recompute_num_layers" in failure.message
    assert attempts(tmp_path, failure) == 1
