"""Diagnoses of the error texts that GPUs and clusters produce, which no CPU trial can."""

import pytest
from trial_driver import tiny_request

from autotune.launch.diagnose import Evidence, diagnose
from autotune.launch.messages import Ended, Ready
from autotune.launch.timeouts import Deadline, startup_allowance
from autotune.records.protocol import Progress, RankError
from autotune.trials.files import error_path
from autotune.trials.progress import Heartbeat

RUNNING = {rank: Progress(pid=1, phase="timed", steps_done=3) for rank in range(4)}
SECONDARY = "DistNetworkError", "Connection reset by peer"
HEALTHY = """\
 iteration 3 | number of skipped iterations:   0 | number of nan iterations:   0 | memory (MB) | allocated: 5
 distributed_timeout_minutes ..... 10
UserWarning: Setting CUDA_DEVICE_MAX_CONNECTIONS to 1 is advised. ImportError: No module named 'apex'
"""


def error(kind, message, time=1.0, phase="timed", traceback=""):
    return RankError(time=time, phase=phase, kind=kind, message=message, traceback=traceback)


def summary(*exits):
    """Returns a summary as torchrun prints it, with the first failure last."""
    return "".join(
        f"  rank      : {rank} (local_rank: 0)\n  exitcode  : {code} (pid: 7)\n" for rank, code in exits
    )


def diagnosis(log="", **evidence):
    return diagnose(Evidence(log=HEALTHY + log, **{"progress": RUNNING, "status": 1} | evidence))


TEXTS = [
    ("NCCL WARN Call to ibv_reg_mr failed with error Cannot allocate memory", "environment", 1),
    ("CUDA out of memory. Tried to allocate 20.00 MiB", "out_of_memory", 1),
    ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", "out_of_memory", 1),
    ("cuDNN error: CUDNN_STATUS_ALLOC_FAILED", "out_of_memory", 1),
    ("NCCL WARN Cuda failure 2 'out of memory'", "out_of_memory", 1),
    ("NCCL WARN Failed to CUDA calloc 10485760 bytes", "out_of_memory", 1),
    ("cuda error: Out Of Memory", "out_of_memory", 1),
    ("cudaMallocHost failed", "host_out_of_memory", 1),
    ("DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 bytes", "host_out_of_memory", 1),
    ("slurmstepd: error: Detected 1 oom_kill event in StepId=5.0.", "host_out_of_memory", 1),
    ("Error while creating shared memory segment /dev/shm/nccl-x", "environment", 1),
    ("[Errno 122] Disk quota exceeded", "environment", 1),
    ("CUDA error: uncorrectable ECC error encountered", "environment", 1),
    ("pyxis: failed to import docker image", "environment", 1),
    ("The server socket has failed to listen. name: EADDRINUSE", "environment", 3),
    ("Watchdog caught collective operation timeout: WorkNCCL(SeqNum=1)", "timeout", 2),
    ("Timed out initializing process group in store based barrier", "crash", 3),
    ("CUDA error: an illegal memory access was encountered", "crash", 2),
    ("Rank 0, node a, device 0: Unexpected result nan (found NaN in local grad norm)", "bad_numerics", 1),
    ("Currently there is no support for Pipeline parallelism with CPU offloading", "invalid_config", 1),
    ("global batch size (8) is not divisible by micro batch size (3)", "invalid_config", 1),
    ("No dot product attention backend is available for the provided inputs.", "invalid_config", 1),
    ("ncclUnhandledCudaError: Cuda failure 999 'unknown error'", "crash", 2),
]


@pytest.mark.parametrize(("text", "cause", "attempts"), TEXTS)
def test_a_text_has_one_diagnosis_whether_it_is_raised_or_only_logged(text, cause, attempts):
    raised = diagnosis(errors={2: error("RuntimeError", text)})
    logged = diagnosis(f"[rank2]: RuntimeError: {text}\n")
    for found in raised, logged:
        assert (found.failure.cause, found.failure.rank, found.attempts) == (cause, 2, attempts)
        assert text in found.failure.message


def test_a_pre_empted_step_is_interrupted_whatever_its_ranks_raise_meanwhile():
    log = "slurmstepd: error: *** STEP 5.0 ON a CANCELLED AT 2026-01-01 DUE TO PREEMPTION ***"
    assert (
        diagnosis(log, errors={1: error("RuntimeError", "driver shutting down")}).failure.cause
        == "interrupted"
    )


def test_a_step_that_slurm_cancels_over_memory_is_not_interrupted():
    log = "*** STEP 5.0 ON a CANCELLED AT 2026-01-01 ***\nslurmstepd: error: Detected 1 oom-kill event(s)"
    assert (
        diagnosis(log, events=[Ended(node="a", status=143, signalled=True)]).failure.cause
        == "host_out_of_memory"
    )


def test_a_healthy_log_explains_nothing():
    failure = diagnosis(status=0).failure
    assert (failure.cause, failure.message) == (
        "crash",
        "It ended with status 0 before every rank had reported.",
    )


def test_the_earliest_real_error_wins_over_secondary_ones_and_our_own_deadline():
    """DeepSpeed#4100. Another node's clock may put a secondary error first."""
    errors = {
        0: error(*SECONDARY, time=1),
        1: error("RuntimeError", "illegal memory access", time=3),
        3: error("OutOfMemoryError", "CUDA out of memory.", time=2, phase="warmup"),
    }
    failure = diagnosis("Watchdog caught collective operation timeout", errors=errors, waited_s=60).failure
    assert (failure.cause, failure.rank, failure.phase) == ("out_of_memory", 3, "warmup")


def test_nccls_vague_error_is_explained_by_its_log():
    """Megatron-LM#1509"""
    vague = {1: error("DistBackendError", "NCCL error: unhandled cuda error")}
    failure = diagnosis("a:1:1 [1] alloc.h:1 NCCL WARN Cuda failure 'out of memory'\n", errors=vague).failure
    assert (failure.cause, failure.rank) == ("out_of_memory", 1)
    assert "Cuda failure 'out of memory'" in failure.message


@pytest.mark.parametrize("message", ["CUDA error: out of memory", "CUDA error: invalid argument"])
def test_a_failure_to_pin_is_the_hosts_memory(message):
    """verl#6193"""
    pinning = error("RuntimeError", message, traceback="  copy = torch.empty(shape, pin_memory=True)")
    assert diagnosis(errors={0: pinning}).failure.cause == "host_out_of_memory"


@pytest.mark.parametrize(("kills", "cause"), [(0, "crash"), (1, "host_out_of_memory")])
def test_sigkill_is_host_exhaustion_only_if_the_kernel_counted_a_kill(kills, cause):
    """verl#6193"""
    ended = [Ended(node="a", status=1, oom_kills=kills)]
    log = "Connection reset by peer\n" + summary((0, 1), (1, -15), (2, -9))
    failure = diagnosis(log, errors={0: error(*SECONDARY)}, events=ended).failure
    assert (failure.cause, failure.rank) == (cause, 2)


def test_someone_elses_oom_kill_is_not_held_against_the_config():
    assert (
        diagnosis(summary((1, -11)), events=[Ended(node="a", status=1, oom_kills=1)]).failure.cause == "crash"
    )


def test_a_watchdogs_abort_is_a_timeout():
    assert diagnosis("taking the entire process down\n" + summary((1, -6))).failure.cause == "timeout"


def test_a_mismatch_in_the_read_back_is_an_invalid_config():
    assert (
        diagnosis(errors={0: error("ConfigMismatchError", "asked for 2")}).failure.cause == "invalid_config"
    )


def test_a_faulty_node_is_named():
    events = [Ready(node=f"dgx{n}", host=f"dgx{n}", port=1, ranks=[2 * n, 2 * n + 1]) for n in (0, 1)]
    failure = diagnosis(errors={3: error("RuntimeError", "uncorrectable ECC error")}, events=events).failure
    assert failure.message.startswith("On dgx1: ")


def test_a_hang_names_the_rank_that_fell_behind():
    failure = diagnosis(progress=RUNNING | {2: RUNNING[2].but(steps_done=2)}, waited_s=60).failure
    assert (failure.cause, failure.rank) == ("timeout", 2)


def test_the_deadline_is_generous_at_first_and_tightens_with_observed_steps():
    request = tiny_request().but(warmup_steps=(1, 1), timed_steps=(1, 4))
    deadline = Deadline(request, expected_step_s=100, startup_s=600, step_s=None, now=0)
    allowed = [deadline.allowed_s]
    for now, phase, done in [(5, "build", 0), (50, "warmup", 0), (300, "warmup", 1), (303, "timed", 2)]:
        deadline.advance(Progress(pid=1, phase=phase, steps_done=done), now)
        allowed.append(deadline.allowed_s)
    assert allowed == [600, 600, 2600, 2000, 10 * 3 * 4]  # the slow first step does not count
    assert deadline.longest_silence_s == 250


def test_start_up_gets_less_time_once_trials_have_shown_what_it_takes():
    assert [startup_allowance("cuda", seen) for seen in (None, 2, 25, 250)] == [600, 120, 250, 600]


def test_completed_micro_batches_keep_a_long_step_alive():
    deadline = Deadline(tiny_request(), expected_step_s=0.001, startup_s=600, step_s=None, now=0)
    for now in range(0, 500, 50):
        deadline.advance(RUNNING[0], now)
        assert not deadline.passed(now + 50)
    assert deadline.passed(450 + 61)


def recorded(tmp_path, raised):
    """Returns what a rank writes when it fails in the build."""
    heartbeat = Heartbeat(tmp_path)
    heartbeat.enter("build")
    heartbeat.fail(raised)
    return RankError.model_validate_json(error_path(tmp_path, heartbeat.rank).read_text())


def test_a_wrapped_error_is_diagnosed_by_its_root_cause(tmp_path):
    wrapper = ValueError("MockGPTDataset failed to build")
    wrapper.__context__ = ModuleNotFoundError("No module named 'apex'")
    assert diagnosis(errors={0: recorded(tmp_path, wrapper)}).failure.cause == "invalid_config"
    wrapper.__cause__ = ModuleNotFoundError("No module named 'helpers_cpp'")
    failure, attempts = diagnosis(errors={0: recorded(tmp_path, wrapper)})
    assert (failure.cause, attempts) == ("environment", 1)
    assert failure.message.startswith("ModuleNotFoundError: No module named 'helpers_cpp', which caused")


@pytest.mark.parametrize(
    "line",
    ["x.cpp:12:10: fatal error: Python.h: No such file or directory", "make: g++: No such file or directory"],
)
@pytest.mark.parametrize(("kind", "phase"), [("SystemExit", "build"), ("CalledProcessError", "warmup")])
def test_a_missing_compiler_or_header_is_not_the_configs_fault(line, kind, phase):
    log = f"{line}\nFailed to compile the C++ dataset helper functions\n"
    failure, attempts = diagnosis(log, errors={0: error(kind, "1", phase=phase)})
    assert (failure.cause, attempts) == ("environment", 1)
    assert failure.message.startswith(line)
    assert diagnosis(log, errors={0: error("OutOfMemoryError", "")}).failure.cause == "out_of_memory"


@pytest.mark.parametrize(("folder", "cause"), [("datasets", "environment"), ("models", "invalid_config")])
def test_an_assertion_about_the_data_is_not_the_configs_fault(folder, cause):
    frame = f'  File "/opt/megatron/core/{folder}/some.py", line 3, in build'
    assert diagnosis(errors={0: error("AssertionError", "no", 1, "build", frame)}).failure.cause == cause


@pytest.mark.parametrize(("file", "cause"), [("train.py", "environment"), ("checkpointing.py", "crash")])
def test_a_missing_file_is_not_the_configs_fault_unless_it_is_a_checkpoints(file, cause):
    missing = error("FileNotFoundError", "corpus.txt", 1, "build", f'  File "{file}", line 3, in main')
    assert diagnosis(errors={0: missing}).failure.cause == cause


def test_indexing_a_corpus_gets_longer_than_start_up():
    deadline = Deadline(tiny_request(), 1.0, 600.0, None, now=0.0)
    deadline.advance(Progress(pid=1, phase="index", steps_done=0), now=0.0)
    assert not deadline.passed(1800.0)
    deadline.advance(Progress(pid=1, phase="build", steps_done=0), now=1800.0)
    assert deadline.passed(2500.0)
