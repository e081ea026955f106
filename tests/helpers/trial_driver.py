"""Trials of a tiny job through the real runner: in this process, or as a script that is a driver of its own.

    python trial_driver.py STUDY BACKEND GPUS [GPUS_PER_NODE [LAUNCH COMMAND...]]

runs one trial on each slot, all at once, and prints the machine and the outcomes as JSON.
"""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from support import tiny_job

from autotune.cluster.selection import select_resources
from autotune.errors import AutotuneError
from autotune.job.software import plain_torch
from autotune.knobs.config import Config
from autotune.launch.runner import TrialRunner
from autotune.options import Options
from autotune.records.protocol import TrialRequest
from autotune.request import resolve

DRIVER = [sys.executable, __file__]


def tiny_request(gpus=2, **knobs):
    job = tiny_job(gpus)
    steps = {"warmup_steps": (1,), "timed_steps": (1, 2), "measure_memory": False, "profile": False}
    return TrialRequest(job=job, config=Config(**knobs), software=plain_torch("cpu"), **steps)


class Trainer:
    """The built-in trainer, or the script that `command` launches."""

    def __init__(self, *command):
        self.command = command
        self.user = resolve(Options(command=command, backend="cpu")) if command else None

    def request(self, gpus=2, **knobs):
        request = tiny_request(gpus, **knobs)
        if user := self.user:
            job, config = user.job.but(gpus=gpus, gpus_per_node=gpus), Config(**user.held | knobs)
            return request.but(job=job, config=config, script=user.script, user_arguments=user.user_arguments)
        return request

    def runner(self, study, gpus=2, **timeouts):
        script = self.user and self.user.program
        return TrialRunner(select_resources("cpu", gpus), tiny_job(gpus), study, script=script, **timeouts)

    def run(self, study, gpus=2, **timeouts):
        return self.runner(study, gpus, **timeouts).run(self.request(gpus), study / "trial0", 0.1)


cpu_runner, run_trial = Trainer().runner, Trainer().run


def main(study, backend, gpus, per_node=None, *command):
    trainer = Trainer(*command)
    resources = select_resources(backend, int(gpus), None, per_node and int(per_node))
    request = trainer.request(int(gpus))
    runner = TrialRunner(resources, request.job, Path(study), script=trainer.user and trainer.user.program)
    with ThreadPoolExecutor(resources.slots) as pool:
        outcomes = list(
            pool.map(lambda n: runner.run(request, Path(study, f"trial{n}"), 0.1), range(resources.slots))
        )
    return {
        "gpus_per_node": resources.gpus_per_node,
        "failures": [outcome.failure and outcome.failure.model_dump() for outcome in outcomes],
        "ranks": [[report.effective_config for report in outcome.reports] for outcome in outcomes],
    }


if __name__ == "__main__":
    try:
        print(json.dumps(main(*sys.argv[1:])))
    except AutotuneError as error:
        sys.exit(str(error))
