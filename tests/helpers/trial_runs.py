"""Runs trials for real, many to a launch, since start-up costs more than their steps."""

import gzip
import json
import math
import os
import subprocess
import sys
from pathlib import Path

from autotune.job.software import plain_torch
from autotune.knobs.config import Config
from autotune.records.protocol import RankReport, TrialRequest
from autotune.trainers.rank_plan import write_request
from autotune.trials import STARTUP_FOLDER
from autotune.trials.files import TRACE_FILE, report_path
from autotune.trials.loopback import LOOPBACK_VARIABLE

TRIAL = ["-m", "autotune.trials.builtin"]
PROBE = [str(Path(__file__).with_name("trial_probe.py"))]


def request(job, config=None, device="cpu", steps=4, **settings):
    """Whole global batches, so that any two configs of a job see the same samples."""
    config = config or Config()
    usual = {
        "software": plain_torch(device),
        "warmup_steps": (),
        "timed_steps": (config.micro_batches(job),) * steps,
        "measure_memory": settings.get("meta", False),  # On CPU ranks it costs extra steps.
        "profile": False,
    }
    return TrialRequest(job=job, config=config, **usual | settings)


def launch(root, requests, program=TRIAL, timeout=600):
    """Runs each request in a folder of its name, and returns the finished process."""
    for name, one in requests.items():
        write_request(root / name, one)
    torchrun = ["-m", "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    torchrun += [
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={one.job.gpus}",
        "--no-python",
        sys.executable,
        "-P",
    ]
    command = [sys.executable, "-P", *([] if one.meta else torchrun), *program, *(root / n for n in requests)]
    path = os.pathsep.join(filter(None, [str(STARTUP_FOLDER), os.environ.get("PYTHONPATH")]))
    env = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": path, LOOPBACK_VARIABLE: "1"}
    log = root / "launch.log"
    with log.open("w") as file, subprocess.Popen(command, env=env, stdout=file, stderr=file) as process:
        try:
            return subprocess.CompletedProcess(command, process.wait(timeout), stderr=log.read_text())
        finally:
            process.terminate()  # unlike a kill, this lets torchrun end its ranks


def run_trials(root, requests, **options):
    """Each request's reports, one for each rank."""
    process = launch(root, requests, **options)
    assert process.returncode == 0, process.stderr[-6000:]
    return {
        name: [
            RankReport.model_validate_json(report_path(root / name, rank).read_text())
            for rank in range(1 if one.meta else one.job.gpus)
        ]
        for name, one in requests.items()
    }


def assert_same_training(reports, plain, loss=5e-4, grad_norm=2e-2):
    """Compares the steps that both ran, to bf16's rounding. Each step moves the loss by far more."""
    pairs = list(zip(reports[0].steps, plain[0].steps, strict=False))
    assert len(pairs) >= 2
    for step, reference in pairs:
        assert math.isclose(step.loss, reference.loss, rel_tol=loss), (step, reference)
        assert math.isclose(step.grad_norm, reference.grad_norm, rel_tol=grad_norm), (step, reference)
    assert all(step.applied for report in reports for step in report.steps)


def assert_in_force(report, config):
    """Compares what a rank read from Megatron with the config itself, not with the driver's translation."""
    read = report.effective_config
    assert sorted([*read, *report.unread_knobs]) == sorted(vars(config))
    needed = {"tensor_model_parallel_size", "micro_batch_size", *config.changes()}
    if report.pipeline_stage:  # only the first stage sees the shape of the input
        needed.remove("micro_batch_size")
    assert needed <= read.keys(), needed - read.keys()
    # Megatron fills in the nulls, and these two have an effect only with another knob.
    idle = ("overlap_p2p_comm", "data_parallel_sharding_strategy")
    for name, value in config.to_dict().items():
        if name in read and (name in config.changes() or (value is not None and name not in idle)):
            assert read[name] == value, name


def peak(reports):
    return max(report.peak_allocated_bytes for report in reports)


def trace(folder):
    events = json.loads(gzip.decompress((folder / TRACE_FILE).read_bytes()))["traceEvents"]
    return [event for event in events if event.get("ph") == "X"]
