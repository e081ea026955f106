"""Runs one process that stands for one rank on meta tensors. Traces and start checks both do that."""

import subprocess
import sys
import time
from pathlib import Path

from autotune.job.job import Job
from autotune.job.software import Software
from autotune.knobs.config import KNOBS, Config
from autotune.launch.node_supervisor import rank_environment
from autotune.launch.program import Program
from autotune.launch.trial_sandbox import sandboxed
from autotune.records.protocol import LOG_FILE, TrialRequest
from autotune.space.rules import release_held


def first_rank(job: Job, config: Config, stage: int) -> int:
    """Returns the first rank of a pipeline stage."""
    shards = config.tensor_model_parallel_size * config.context_parallel_size
    return stage * (shards if config.use_tp_pp_dp_mapping else shards * config.data_parallel_size(job))


def with_standins(job: Job, software: Software, config: Config) -> Config:
    """Returns the config without the values that have no stand-in, and without the knobs that need those."""
    lacking = [name for name, value in config.changes().items() if value in KNOBS[name].no_standin]
    config = config.but(**{name: KNOBS[name].default for name in lacking})
    return release_held(job, software, config, resettable="second round")[0] if lacking else config


def run_rank(program: Program, trial: TrialRequest, folder: Path, timeout_s: float) -> None:
    """Runs the process to its end, or raises `TimeoutExpired`. A user's script runs in the sandbox."""
    command = [program.python or sys.executable, *program.arguments]
    place = {"RANK": str(trial.meta_rank), "LOCAL_RANK": "0", "WORLD_SIZE": str(trial.job.gpus)}
    env = rank_environment(program) | place
    with (folder / LOG_FILE).open("w") as log:
        if not program.own_folders:
            subprocess.run(
                command, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log, timeout=timeout_s
            )
            return
        (scratch := folder / "tmp").mkdir()
        deadline = time.monotonic() + timeout_s
        with sandboxed(program, command, env, str(scratch), log.fileno()) as process:
            while not process.wait(0.1) and process.poll() is None:
                if time.monotonic() > deadline:
                    raise subprocess.TimeoutExpired(command, timeout_s)
