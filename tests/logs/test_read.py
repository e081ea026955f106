"""What a log says about its run's speed, memory and end."""

import pytest
from logged_runs import STEP, dump, gpu_error, steps, write

from autotune.logs.read import read_logged_run

OLD_ERROR = (
    "RuntimeError: CUDA out of memory. Tried to allocate 512.00 MiB (GPU 1; 39.39 GiB total capacity; "
    "30.00 GiB already allocated; 100.00 MiB free; 37.50 GiB reserved in total by PyTorch)"
)
HOST_ERROR = (
    "slurmstepd: error: Detected 1 oom_kill event in StepId=7.0. Some of the step tasks have been OOM Killed."
)


def read(folder, *parts):
    return read_logged_run(write(folder, dump(), *parts), 64)


@pytest.mark.parametrize(
    "form",
    [
        STEP,
        "[rank-7/8] : " + STEP.replace("{ms:.1f}", "{ms:.1f}/9999.9"),
        " iteration={number:8}/  1000 | elapsed_time_per_iteration_ms={ms:.1f} | global_batch_size=   64 |",
        " iteration {number}/ 1000 | elapsed time per iteration (s): 2.500 |",
    ],
)
def test_each_forks_step_time_is_read(tmp_path, form):
    logged = read(tmp_path, steps(2500, form=form))
    assert (logged.step_time_s, logged.last_step, logged.out_of_memory) == (2.5, 8, None)


def test_the_fullest_ranks_memory_is_read_in_each_trainers_unit(tmp_path):
    line = "[Rank {}] (after 2 iterations) memory (MB) | allocated: 9 | max allocated: {} | max reserved: {}"
    logged = read(tmp_path, line.format(0, 2048.0, 4096.0), line.format(1, 1024.0, 5120.0))
    assert (logged.peak_allocated_gib, logged.peak_reserved_gib) == (2, 5)
    bridge = read(tmp_path, "(after 1 iterations) memory (GB) | mem-max-allocated-gigabytes: 10.0 | x: 1 |")
    assert bridge.peak_allocated_gib == pytest.approx(1e10 / 2**30)


def test_the_errors_figures_are_read_in_the_old_words_and_the_new(tmp_path):
    new = read(tmp_path, gpu_error(70, 6)).out_of_memory
    assert (new.requested, new.capacity, new.allocated, new.unallocated) == (2, 79.11, 70, 6)
    assert new.wanted == pytest.approx(80, abs=0.01)
    old = read(tmp_path, OLD_ERROR).out_of_memory
    assert (old.requested, old.capacity, old.allocated, old.unallocated) == (0.5, 39.39, 30, 7.5)


@pytest.mark.parametrize(
    ("before", "during"),
    [
        ([], "first steps"),
        (steps(900), "later step"),
        ([*steps(900), "saving checkpoint at iteration 8 to ckpt"], "save"),
        ([*steps(900), "saving checkpoint at iteration 8", "successfully saved checkpoint"], "later step"),
        ([*steps(900), '  File "training.py", line 9, in evaluate'], "evaluation"),
        ([" loading distributed checkpoint from ckpt at iteration 8"], "load"),
    ],
)
def test_it_tells_what_the_run_was_doing(tmp_path, before, during):
    assert read(tmp_path, before, gpu_error(75, 1)).out_of_memory.during == during


def test_it_tells_the_host_from_the_gpu(tmp_path):
    assert read(tmp_path, steps(900), HOST_ERROR).out_of_memory.place == "host"
    assert read(tmp_path, "NCCL WARN Cuda failure 2 'out of memory'").out_of_memory.place == "gpu"


def test_an_error_that_the_run_survived_or_that_ended_an_earlier_launch_does_not_count(tmp_path):
    assert read(tmp_path, gpu_error(75, 1), steps(900)).out_of_memory is None
    assert read(tmp_path, steps(900), gpu_error(75, 1), dump(), steps(800)).out_of_memory is None


def test_a_log_of_arguments_alone_is_no_evidence(tmp_path):
    assert read(tmp_path) is None
