"""Studies and trials on a real two-node Slurm."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
from own_script import PATH, copy_project, needs_training
from slurm_cluster import wait_until
from support import AUTOTUNE, TINY_ESM, autotune
from trial_driver import DRIVER

from autotune.cluster.sbatch import submit_study
from autotune.errors import AutotuneError, InputError
from autotune.storage.study_dir import load_study

pytestmark = pytest.mark.slow

# Each rank of a real trial leaves a note of where it ran.
WHERE = """at_phase("start", lambda: (folder / f"where{rank}").write_text(os.environ["SLURMD_NODENAME"]))"""


@pytest.fixture
def study(tmp_path):
    """The folder and the flags of a small `cpu` study."""
    model, out = tmp_path / "config.json", tmp_path / "my study"
    model.write_text(json.dumps(TINY_ESM))
    flags = "--gpus 2 --seq-length 32 --global-batch-size 4 --backend cpu --sampler random --no-confirm"
    return out, ["--model", model, "--out", out, *flags.split()]


def finished_trials(out, count):
    """Checks that `count` different configs each ran to the end once, across both nodes."""
    trials = [trial for trial in load_study(out).trials if trial.conclusive and trial.searched]
    assert [trial.result.failure for trial in trials] == [None] * count
    assert len({trial.config for trial in trials}) == count
    for trial in trials:
        assert [(out / trial.folder / f"where{rank}").read_text() for rank in (0, 1)] == ["n1", "n2"]
    assert (out / "best.yaml").exists()
    return trials


def test_a_study_inside_an_allocation_runs_each_trial_across_both_nodes(cluster, study, plant):
    out, flags = study
    plant(WHERE)
    run = cluster.run("salloc", "--nodes=2", *AUTOTUNE, *flags, "--trials=2")
    assert run.returncode == 0, run.stdout + run.stderr
    assert [trial.result.reused_processes for trial in finished_trials(out, 2)] == [False, True]


@needs_training
@pytest.mark.extended
def test_a_users_script_runs_across_both_nodes_and_a_fault_on_the_second_is_named(
    cluster, tmp_path, plant, monkeypatch
):
    monkeypatch.setenv("PATH", PATH)
    plant(f"""
        {WHERE}
        if rank == 1 and attempt() == 1: at_timed_step(lambda: os.kill(os.getpid(), signal.SIGKILL))
    """)
    out, script = tmp_path / "study", copy_project(tmp_path) / "train.sh"
    flags = ["--backend=cpu", "--gpus-per-node=1", "--trials=1", "--no-confirm", "--out", out]
    run = cluster.run("salloc", "--nodes=2", *AUTOTUNE, *flags, "--", "bash", script)
    assert run.returncode == 0, run.stdout + run.stderr
    (trial,) = finished_trials(out, 1)
    assert "again after crash: On n2: Killed by signal 9" in (out / trial.folder / "trial.log").read_text()


@pytest.mark.extended
def test_a_submitted_study_is_requeued_twice_and_loses_no_trial(cluster, study, plant):
    """First as pre-emption does it, then as the job itself does near its time limit."""
    out, flags = study
    plant(f"""
        {WHERE}
        def hold():
            done = len(list(folder.parent.glob("*/rank1.json")))
            if done == 1 + int(os.environ.get("SLURM_RESTART_COUNT", 0)) < 3:
                (folder.parent / f"held after {{done}}").touch()
                hang()
        at_phase("start", hold)
    """)
    slurm = [
        "--slurm",
        "--slurm-partition=main",
        "--slurm-time=1h",
        "--slurm-account=bio",
        "--gpus-per-node=1",
    ]
    submitted = autotune(*flags, "--trials=3", *slurm, "--slurm-option=--comment=two words")
    assert submitted.returncode == 0, submitted.stderr
    job_id = submitted.stdout.partition("batch job ")[2].partition(".")[0]

    kept = []
    for done, command in enumerate((["scontrol", "requeue"], ["scancel", "--batch", "--signal=USR1"]), 1):
        wait_until(lambda done=done: list(out.glob(f"*/held after {done}")), f"trial {done} to finish")
        kept = [trial for trial in load_study(out).trials if trial.conclusive]
        assert len(kept) == done
        assert cluster.run(*command, job_id).returncode == 0

    job = cluster.wait_for_end(job_id)
    log = (out / f"slurm-{job_id}.log").read_text()
    assert (job["JobState"], job["Restarts"]) == ("COMPLETED", "2"), log
    assert (job["Account"], job["TimeLimit"], job["Comment"]) == ("bio", "01:00:00", "two")
    assert finished_trials(out, 3)[:2] == kept
    assert len(list(out.glob("*/*/rank1.json"))) == 3
    assert "DUE TO JOB REQUEUE" in log and "The time limit is near" in log


@pytest.mark.parametrize(
    "request_", [["--gpus=8"], ["--gpus-per-task=1", "--ntasks-per-node=4", "--cpus-per-task=2"]]
)
def test_trials_share_an_allocations_gpus_however_they_were_asked_for(
    cluster, tmp_path, plant, fake_gpus, request_
):
    fake_gpus(0, 0, 0, 0)
    plant(
        """
        (folder / "started").touch()
        while len(list(folder.parent.glob("*/started"))) < 4: time.sleep(0.05)
        place = f"{os.environ['SLURMD_NODENAME']}:{os.environ['CUDA_VISIBLE_DEVICES']}"
        rank = os.fork() and 1
        if rank: os.wait()
        finish(place=place)
        """,
        "torchrun",
    )
    run = cluster.run("salloc", "--nodes=2", *request_, *DRIVER, tmp_path, "auto", "2")
    assert run.returncode == 0, run.stderr
    places = sorted(ranks[0]["place"] for ranks in json.loads(run.stdout)["ranks"])
    assert places == ["n1:0,1", "n1:2,3", "n2:0,1", "n2:2,3"]


def test_a_failure_on_the_second_node_is_named_and_ends_the_first(cluster, tmp_path, plant):
    plant("fail('OutOfMemoryError', 'CUDA out of memory.') if rank else hang()")
    [failure] = json.loads(cluster.run("salloc", "--nodes=2", *DRIVER, tmp_path, "cpu", "2").stdout)[
        "failures"
    ]
    assert (failure["cause"], failure["rank"]) == ("out_of_memory", 1)
    assert failure["message"].startswith("On n2: ")


def test_no_rank_on_any_node_outlives_a_driver_that_gets_sigkill(cluster, tmp_path, plant, own_processes):
    """pytorch#8805. The allocation lives on, so Slurm's own clean-up cannot be what ends them."""
    plant("signal.signal(signal.SIGTERM, signal.SIG_IGN); enter('timed', 1); hang()")
    job_id = cluster.run("salloc", "--nodes=2", "--no-shell").stderr.split()[-1]
    env = os.environ | {"SLURM_JOB_ID": job_id, "SLURM_JOB_NUM_NODES": "2"}
    with subprocess.Popen([*DRIVER, tmp_path, "cpu", "2"], env=env, start_new_session=True) as driver:
        wait_until(lambda: len(list(tmp_path.glob("*/rank?.progress.json"))) == 2, "the ranks")
        os.killpg(driver.pid, signal.SIGKILL)
    wait_until(lambda: not own_processes(), "the trial's processes to end", 60)
    assert cluster.job(job_id)["JobState"] == "RUNNING"


def test_a_container_image_reaches_the_steps_and_not_sbatch(cluster, study, plant, site, monkeypatch):
    """This Slurm has no pyxis, so a wrapper takes its options off srun. sbatch would refuse them."""
    out, flags = study
    (site / "srun").write_text(
        f"#!{sys.executable}\nimport json, os, sys\n"
        f"print(json.dumps(sys.argv), file=open({str(site / 'steps')!r}, 'a'), flush=True)\n"
        f"os.execv({shutil.which('srun')!r}, [a for a in sys.argv if not a.startswith('--container')])"
    )
    (site / "python").write_text(f'#!/bin/sh\nexec {sys.executable} "$@"')
    for program in ("srun", "python"):
        (site / program).chmod(0o755)
    monkeypatch.setenv("PATH", str(site), prepend=os.pathsep)
    monkeypatch.setenv("NGC_API_KEY", "not-a-real-key")
    plant("fail('ImportError', 'no libcuda.so.1', 'start')", "torchrun")
    options = (
        "--container-image=/images/it's.sqsh",
        "--container-mounts /data:/data",
        "export=ALL,A_TOKEN=made-up-too",
    )

    job_id = submit_study(list(map(str, flags)), out, gpus=2, backend="cpu", sbatch_options=options)
    assert cluster.wait_for_end(job_id)["ExitCode"] == "1:0"
    assert "no libcuda.so.1" in (out / f"slurm-{job_id}.log").read_text()
    survey, trial, removal = map(json.loads, (site / "steps").read_text().splitlines())
    for step in survey, trial:
        assert {
            "--container-image=/images/it's.sqsh",
            f"--container-name=autotune-{job_id}",
            "python",
        } <= set(step)
    assert f"--container-mounts=/data:/data,{out}:{out}" in trial
    assert removal[-4:] == ["enroot", "remove", "--force", f"pyxis_autotune-{job_id}"]
    assert not [word for word in removal if word.startswith("--container")]
    written = b"".join(path.read_bytes() for path in out.rglob("*") if path.is_file())
    assert b"not-a-real-key" not in written and b"made-up-too" not in written


def test_doctor_hears_every_node_in_full(cluster, fake_gpus):
    """srun cuts lines at 1,024 bytes."""
    fake_gpus(0, 0, 0, 0, versions={"flash-attn": "2.8.3+" + "a b " * 1000})
    doctor = cluster.run("salloc", "--nodes=2", "--gres=gpu:4", *AUTOTUNE, "doctor")
    assert doctor.returncode == 0, doctor.stdout + doctor.stderr
    assert "8 x NVIDIA H100" in doctor.stdout and "srun on n1, n2" in doctor.stdout
    assert " ".join(doctor.stdout.split()).count("a b") == 1000


def test_nodes_with_another_release_of_autotune_are_refused(cluster, tmp_path, site):
    (site / "megatron_autotune-99.dist-info").mkdir()
    (site / "megatron_autotune-99.dist-info/METADATA").write_text("Name: megatron-autotune\nVersion: 99\n")
    (site / "python").write_text(f'#!/bin/sh\nPYTHONPATH={site} exec {sys.executable} "$@"')
    (site / "python").chmod(0o755)
    env = {"PYTHONPATH": "", "AUTOTUNE_PYTHON": str(site / "python")}
    assert "on the nodes has 99" in cluster.run("salloc", *DRIVER, tmp_path, "cpu", "1", env=env).stderr


def test_nodes_that_cannot_run_autotune_are_an_error_with_sruns_words(cluster, tmp_path):
    run = cluster.run(
        "salloc", "--nodes=2", *DRIVER, tmp_path, "cpu", "2", env={"AUTOTUNE_PYTHON": "/no/python"}
    )
    assert "Only 0 of the 2 nodes" in run.stderr and "/no/python: No such file" in run.stderr


@pytest.mark.parametrize(
    ("limit", "options", "expected"),
    [
        (
            "45",
            (),
            {
                "TimeLimit": "00:45:00",
                "TresPerNode": "gres:gpu:4",
                "OverSubscribe": "NO",
                "MinMemoryNode": "0",
            },
        ),
        (
            "0-1",
            ("--gres gpu:2", "--mem-per-cpu=100"),
            {"TimeLimit": "01:00:00", "TresPerNode": "gres:gpu:2"},
        ),
    ],
)
def test_a_gpu_job_asks_for_whole_nodes_unless_told_otherwise(cluster, tmp_path, limit, options, expected):
    job_id = submit_study(
        [], tmp_path, gpus=8, gpus_per_node=4, time_limit=limit, sbatch_options=("-H", *options)
    )
    job = cluster.job(job_id)
    assert {key: job[key].replace("gres/", "gres:") for key in expected} == expected
    assert (job["NumNodes"], job["Requeue"]) == ("2-2", "1")


def test_slurms_refusal_is_passed_on(cluster, tmp_path):
    with pytest.raises(AutotuneError, match=r"(?s)did not accept.*nvalid partition"):
        submit_study([], tmp_path, gpus=2, backend="cpu", partition="nowhere")


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"time_limit": "soon"}, "not a duration"),
        ({"time_limit": "1:30"}, "leaves no time"),
        ({"backend": "predict"}, "needs no allocation"),
        ({"gpus_per_node": 3}, "do not fill nodes"),
        ({"sbatch_options": ("--qos high script.sh",)}, "'script.sh' does not start with a dash"),
    ],
)
def test_a_bad_submission_is_refused_before_anything_is_written(tmp_path, monkeypatch, keywords, words):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(InputError, match=words):
        submit_study([], tmp_path / "out", gpus=8, **keywords)
    assert not (tmp_path / "out").exists()
