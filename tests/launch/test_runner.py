"""The runner, its node supervisors and torchrun, around scripted ranks that start in no time."""

import json
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from slurm_cluster import wait_until
from support import in_process
from trial_driver import DRIVER, cpu_runner, run_trial, tiny_request

from autotune.cluster.selection import select_resources
from autotune.launch import runner
from autotune.launch.program import Program
from autotune.launch.rank_group import run_ranks
from autotune.launch.trial_dir import read_heartbeat
from autotune.trials.files import progress_path

# Each rank leaves behind a process that has its own session, has lost its parent and ignores SIGTERM.
STRAYS = """
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if os.fork() == 0:
        os.setsid()
        if os.fork() == 0:
            enter("timed", 1)
            hang()
        os._exit(0)
    hang()
"""


def wait_for_ranks(folder, count=2):
    wait_until(lambda: len(list(folder.glob("rank*.progress.json"))) == count, "the ranks")


def test_one_rank_fails_while_the_other_waits_and_the_next_trial_runs(tmp_path, plant, monkeypatch):
    """DeepSpeed#4100, DeepSpeed#4759: the waiting rank even ignores torchrun's SIGTERM."""
    plant("""
        if folder.name == "next": finish(connections=os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS"))
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        (folder / "checkpoint").mkdir(exist_ok=True)
        if rank == 1: fail("OutOfMemoryError", "CUDA out of memory. Tried to allocate 2.00 GiB.", "warmup")
        hang()
    """)
    monkeypatch.setattr(runner, "FAILURE_GRACE_S", 0.5)
    trials = cpu_runner(tmp_path)
    failure = trials.run(tiny_request(), tmp_path / "first", 0.1).failure
    assert (failure.cause, failure.rank, failure.phase) == ("out_of_memory", 1, "warmup")
    assert failure.message == "OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."
    assert failure.log == "first/trial.log"
    assert not (tmp_path / "first/checkpoint").exists()

    outcome = trials.run(tiny_request(tensor_model_parallel_size=2), tmp_path / "next", 0.1)
    assert [report.effective_config for report in outcome.reports] == [{"connections": "1"}] * 2


def test_a_transient_crash_is_retried_and_stale_reports_are_ignored(tmp_path, plant):
    plant("""
        enter("timed")
        if attempt() == 1:
            os._exit(0) if rank else finish(attempt=1)
        finish(attempt=2)
    """)
    (tmp_path / "trial0").mkdir()
    sizes = dict.fromkeys(("peak_allocated_bytes", "peak_device_bytes", "peak_host_bytes"), 1)
    stale = {"rank": 1, "host": "", "pipeline_stage": 0, "steps": [], "effective_config": {}} | sizes
    (tmp_path / "trial0/rank1.json").write_text(json.dumps(stale))
    assert [report.effective_config for report in run_trial(tmp_path).reports] == [{"attempt": 2}] * 2


def test_a_broken_import_stops_the_study_with_the_real_error(tmp_path, site):
    (site / "torch.py").write_text("raise ImportError('libcudnn.so.9: cannot open shared object file')")
    failure = run_trial(tmp_path).failure
    assert failure.cause == "environment"
    assert failure.message.startswith("ImportError: libcudnn.so.9: cannot open")


def test_a_start_up_that_hangs_is_not_the_configs_fault(tmp_path, plant):
    plant("hang()", "torchrun")
    failure = run_trial(tmp_path, startup_timeout_s=1, step_timeout_s=3600).failure
    assert (failure.cause, failure.phase) == ("environment", "start")
    assert failure.message.startswith("No progress for 1 s") and "--startup-timeout" in failure.message


def test_cancel_ends_the_running_trial_with_its_strays_and_every_later_one(tmp_path, plant, own_processes):
    plant(STRAYS)
    trials = cpu_runner(tmp_path)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(trials.run, tiny_request(), tmp_path / "trial0", 0.1)
        wait_for_ranks(tmp_path / "trial0")
        trials.cancel()
        assert running.result().failure.cause == "interrupted"
    assert own_processes() == []
    assert trials.run(tiny_request(), tmp_path / "later", 0.1).failure.cause == "interrupted"
    assert not (tmp_path / "later").exists()


@pytest.mark.parametrize("kill", [os.kill, os.killpg])
def test_nothing_outlives_a_driver_that_gets_sigkill(tmp_path, plant, own_processes, kill):
    """pytorch#8805"""
    plant(STRAYS)
    with subprocess.Popen([*DRIVER, tmp_path, "cpu", "2"], start_new_session=True) as driver:
        wait_for_ranks(tmp_path / "trial0")
        running = own_processes()
        kill(driver.pid, signal.SIGKILL)
    assert len(running) == 7  # the driver, a node supervisor, torchrun, two ranks and two strays
    wait_until(lambda: not own_processes(), "the trial's processes to end", 60)


def test_ranks_do_not_outlive_a_killed_node_supervisor(tmp_path, plant, own_processes, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))  # for the scratch folder that it cannot remove
    plant("""
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        enter("timed")
        finish() if attempt() == 2 else hang()
    """)

    def kill_supervisor(progress):
        if "Attempt 2" not in (tmp_path / "trial0/trial.log").read_text():
            supervisor = psutil.Process(progress.pid).parent().parent()
            assert supervisor.ppid() == os.getpid()  # an orphan's grandparent would be a stranger
            supervisor.kill()

    outcome = cpu_runner(tmp_path, gpus=1).run(tiny_request(1), tmp_path / "trial0", 0.1, kill_supervisor)
    assert outcome.failure is None
    assert own_processes() == []


def test_no_secret_lands_in_the_folder(tmp_path, plant, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_not_a_real_one")
    monkeypatch.setenv("wandb_api_key", "0123not4real")
    monkeypatch.setenv("MY_MIRROR", "https://me:made-up-password@localhost/simple")
    monkeypatch.setenv("NCCL_IB_PKEY", "0x7fff")
    plant("print(dict(os.environ), flush=True)", "node supervisor")
    plant(
        "fail('ValueError', str(dict(os.environ)), 'build')",
        "torchrun",
    )
    study = tmp_path / "study"
    failure = run_trial(study).failure
    written = failure.model_dump_json() + "".join(path.read_text() for path in study.glob("*/*"))
    assert "'HF_TOKEN': '***'" in written and "0x7fff" in written
    assert not any(secret in written for secret in ("hf_not_a_real_one", "0123not4real", "made-up-password"))


def test_a_flood_of_output_is_cut_and_its_last_error_is_kept(tmp_path, plant):
    plant(
        r"""
        sys.stdout.buffer.write(b"\xff\n" + (b"noise " * 20 + b"\n") * 200_000 + b"ImportError: late")
        sys.stdout.flush()
        os._exit(1)
        """,
        "torchrun",
    )
    failure = run_trial(tmp_path).failure
    assert failure.message.startswith("ImportError: late")
    assert (tmp_path / failure.log).stat().st_size < 17 * 2**20


def test_run_ranks_passes_output_and_status_through(site, capfd, monkeypatch):
    (site / "greet.py").write_text(
        "import os, sys\nprint(sys.argv[1:], *map(os.getenv, ('WORLD_SIZE', 'GREETING', 'HF_TOKEN')))\n"
        "sys.exit(3)"
    )
    monkeypatch.setenv("HF_TOKEN", "kept-for-training")
    program = Program(arguments=["-m", "greet", "--log", "a b"], env={"GREETING": "hello"})
    status = run_ranks(select_resources("cpu", 1), 1, program)
    assert status == 1
    assert "['--log', 'a b'] 1 hello kept-for-training\n" in capfd.readouterr().out


def test_trials_run_side_by_side_on_the_idle_gpus(tmp_path, plant, fake_gpus, monkeypatch):
    fake_gpus(0, 0, 30_000, 0, 0, 0)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,2,3,4,5")
    plant("""
        enter("timed")
        while len(list(folder.parent.glob("trial*/rank*.progress.json"))) < 4: time.sleep(0.05)
        finish(gpus=os.environ["CUDA_VISIBLE_DEVICES"], port=os.environ["MASTER_PORT"])
    """)
    first, second = json.loads(subprocess.check_output([*DRIVER, tmp_path, "auto", "2"]))["ranks"]
    assert {first[0]["gpus"], second[0]["gpus"]} == {"1,3", "4,5"}
    assert first[0]["port"] == first[1]["port"] != second[0]["port"]


def test_a_busy_gpu_is_noticed_before_the_trial(tmp_path, plant, fake_gpus):
    """pytorch#8805: what a leftover process holds would look like this config's own memory."""
    fake_gpus(0, 30_000)
    plant("clock = time.monotonic; time.monotonic = lambda: clock() * 50", "node supervisor")
    [failure] = json.loads(subprocess.check_output([*DRIVER, tmp_path, "cuda", "2"]))["failures"]
    assert failure["cause"] == "environment"
    assert "GPU 1 has 29.3 GiB in use by process 4242" in failure["message"]
    assert not list(tmp_path.glob("trial0/rank*"))


def test_a_gpu_that_is_being_freed_is_waited_for(tmp_path, plant, fake_gpus):
    fake_gpus(30_000)
    plant(
        "threading.Timer(1, os.putenv, ['FAKE_GPUS', 'NVIDIA H100 80GB HBM3=0;']).start()", "node supervisor"
    )
    plant("finish()", "torchrun")
    assert json.loads(subprocess.check_output([*DRIVER, tmp_path, "cuda", "1"]))["failures"] == [None]


def test_a_rerun_of_a_folder_without_a_request_says_so(tmp_path):
    rerun = in_process("rerun", tmp_path)
    assert rerun.returncode == 2
    assert "has no request.json. Give the folder of a trial" in rerun.stderr


def test_a_rank_that_dies_in_a_rehearsal_fails_only_that(tmp_path, plant):
    plant("""
        sizes = dict.fromkeys(("peak_allocated_bytes", "peak_device_bytes", "peak_host_bytes"), 7)
        rehearsals = [{"name": "evaluation"}, {"name": "checkpoint save", "error": "It did not finish."}]
        report = dict(rank=0, host="here", pipeline_stage=0, steps=[], effective_config={}, **sizes)
        write(".partial", rehearsals=rehearsals, **report)
        enter("rehearse", 3)
        os.kill(os.getpid(), signal.SIGKILL)
    """)
    (report,), failure, *_ = run_trial(tmp_path, gpus=1)
    evaluation, save = report.rehearsals
    assert (failure, report.peak_device_bytes, evaluation.error) == (None, 7, None)
    assert save.error.startswith("It did not finish. Killed by signal 9")


def test_any_rank_s_heartbeat_counts_in_the_first_step_only(tmp_path):
    def beats_seen(steps_done):
        first, later = (progress_path(tmp_path, rank) for rank in (0, 7))
        for path in (first, later):
            path.write_text(json.dumps({"pid": 1, "phase": "warmup", "steps_done": steps_done}))
        before = read_heartbeat(tmp_path)
        os.utime(later, ns=(0, before.written_ns + 10**9))
        return read_heartbeat(tmp_path) != before

    assert (beats_seen(0), beats_seen(1)) == (True, False)


@pytest.mark.skipif(not {0, 1} <= os.sched_getaffinity(0), reason="needs cores 0 and 1")
def test_each_rank_is_bound_near_its_gpu(tmp_path, plant, fake_gpus):
    fake_gpus(0, 0)
    plant("""
        from autotune.trials.affinity import bind_near_gpu
        bind_near_gpu()
        finish(cores=sorted(os.sched_getaffinity(0)))
    """)
    said = json.loads(subprocess.check_output([*DRIVER, tmp_path, "cuda", "2"]))
    assert said["ranks"] == [[{"cores": [0]}, {"cores": [1]}]]
