"""Runs trials for real, many to a launch, since start-up costs more than their steps."""

import os
import subprocess
import sys

from autotune.job import local_stack
from autotune.knobs import Config
from autotune.protocol import REQUEST_FILE, RankReport, TrialRequest, report_path

TRIAL = ["-m", "autotune.trials"]


def request(job, config=None, device="cpu", steps=4, **settings):
    """Whole global batches, so that any two configs of a job see the same samples."""
    config = config or Config()
    usual = {
        "stack": local_stack(device, job.model.attention_dropout),
        "warmup_steps": (),
        "timed_steps": (config.micro_batches(job),) * steps,
        "measure_memory": False,
        "profile": False,
    }
    return TrialRequest(job=job, config=config, **usual | settings)


def launch(root, requests, program=TRIAL, timeout=900):
    """Runs each request in a folder of its name, and returns the finished process."""
    for name, one in requests.items():
        (root / name).mkdir(parents=True)
        (root / name / REQUEST_FILE).write_text(one.model_dump_json())
    torchrun = ["-m", "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    torchrun += [
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={one.job.gpus}",
        "--no-python",
        sys.executable,
        "-P",
    ]
    return subprocess.run(
        [
            sys.executable,
            "-P",
            *([] if one.meta else torchrun),
            *program,
            *(root / name for name in requests),
        ],
        env=os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=timeout,
    )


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
