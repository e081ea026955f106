"""Submits a whole study from a login node, as one batch job that survives requeues."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from math import ceil
from pathlib import Path

from autotune.cluster.slurm import OPTIONS_VARIABLE, join_values
from autotune.errors import AutotuneError, InputError
from autotune.redaction import REDACTED, Redactor, redact_argument
from autotune.units import parse_duration

LOG_NAME = "slurm-%j.log"
USUAL_GPUS_PER_NODE = 8
CPUS_PER_GPU = 4
WARNING_S = 90  # Slurm signals the job this long before its time limit, or up to a minute earlier
MIN_MINUTES = 5
MAX_REQUEUES = 20
# These belong on each trial's srun. On sbatch, pyxis would put the driver in the container, without srun.
_STEP_OPTIONS = ("--container", "--no-container", "--mpi")

_SCRIPT = """\
#!/bin/bash
{exports}
{command} &
driver=$!
trap 'requeue=1; kill -USR1 $driver' USR1
trap 'kill -TERM $driver' TERM
# A trapped signal ends `wait` early, while the driver is still writing its results.
while kill -0 $driver 2>/dev/null; do wait $driver; done
wait $driver
status=$?
if [[ $requeue && ${{SLURM_RESTART_COUNT:-0}} -lt {max_requeues} ]]; then
    echo "The time limit is near: requeueing job $SLURM_JOB_ID, which resumes the study."
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
"""


def submit_study(
    arguments: list[str],
    out: Path,
    *,
    gpus: int,
    gpus_per_node: int | None = None,
    backend: str = "auto",
    account: str | None = None,
    partition: str | None = None,
    time_limit: str | None = None,
    sbatch_options: tuple[str, ...] = (),
    dry_run: bool = False,
) -> str:
    """Queues `autotune ARGUMENTS` and returns the job's id. Its output goes to `slurm-ID.log` in `out`.

    A dry run returns the sbatch command and its script.
    """
    if backend == "predict":
        raise InputError("The predict backend runs no trials, so it needs no allocation. Leave --slurm out.")
    per_node = min(gpus, gpus_per_node or USUAL_GPUS_PER_NODE)
    if per_node < 1 or gpus % per_node:
        raise InputError(f"{gpus} GPUs do not fill nodes of {per_node}. Set --gpus or --gpus-per-node.")
    given = _parse_options(sbatch_options)
    for_steps = [option for option in given if option.startswith(_STEP_OPTIONS)]
    named = {"account": account, "partition": partition, "time": time_limit and _minutes(time_limit)}
    out = out.absolute()
    command = [
        *("sbatch", "--parsable", "--job-name=autotune", "--requeue", f"--signal=B:USR1@{WARNING_S}"),
        *("--open-mode=append", f"--output={str(out).replace('%', '%%')}/{LOG_NAME}"),
        *_resources(gpus // per_node, per_node, backend, given),
        *(f"--{name}={value}" for name, value in named.items() if value),
        *(option for option in given if option not in for_steps),  # These come last, so that they win.
    ]
    step_options = f"{os.environ.get(OPTIONS_VARIABLE, '')} {shlex.join(for_steps)}".strip()
    if dry_run:  # The script is only shown, so its secrets can be masked.
        redact = Redactor(os.environ, arguments)
        arguments = [redact(redact_argument(word), REDACTED) for word in arguments]
    script = _SCRIPT.format(
        exports=f"export {OPTIONS_VARIABLE}={shlex.quote(step_options)}",
        command=shlex.join([sys.executable, "-P", "-u", "-m", "autotune", *arguments]),
        max_requeues=MAX_REQUEUES,
    )
    if dry_run:
        return f"{shlex.join(command)} <<'END'\n{script}END"
    if not shutil.which("sbatch"):
        raise AutotuneError(
            "sbatch is not on the PATH. Run this on a Slurm login node, or leave --slurm out."
        )
    out.mkdir(parents=True, exist_ok=True)
    # Submitted from inside another job, this one must not inherit that job's SLURM_* settings.
    env = {
        k: v
        for k, v in os.environ.items()
        if not k.startswith("SLURM") or k.startswith(("SLURM_CONF", "SLURM_JWT"))
    }
    answer = subprocess.run(command, input=script, capture_output=True, errors="replace", env=env)
    job_id = re.search(r"^(\d+)(;.*)?$", answer.stdout, re.M)
    if answer.returncode or not job_id:
        raise AutotuneError(f"Slurm did not accept the job:\n{(answer.stderr or answer.stdout).strip()}")
    return job_id[1]


def _resources(nodes: int, per_node: int, backend: str, given: list[str]) -> list[str]:
    """Returns sbatch's resource options, without those that conflict with the user's own."""

    def unless(option: str, *conflicting: str) -> list[str]:
        return [] if any(own.startswith(conflicting) for own in given) else [option]

    options = [f"--nodes={nodes}", "--ntasks-per-node=1"]
    if backend == "cpu":
        return options + unless(f"--cpus-per-task={per_node}", "--cpus-per", "-c")
    options += unless(f"--gpus-per-node={per_node}", "--gres=", "--gpus", "-G")
    if nodes == 1 and per_node < USUAL_GPUS_PER_NODE:
        return options + unless(f"--cpus-per-task={CPUS_PER_GPU * per_node}", "--cpus-per", "-c")
    # Whole nodes: another job would disturb the timings, and offload needs the host's memory.
    options += unless("--exclusive", "--exclusive", "--oversubscribe")
    return options + unless("--mem=0", "--mem=", "--mem-per")


def _parse_options(options: tuple[str, ...]) -> list[str]:
    """Reads the user's options. Each may be `--qos=high`, `--qos high` or `qos=high`."""
    words = []
    try:
        for option in options:
            option = option.strip() if option.lstrip().startswith("-") else f"--{option.strip()}"
            one_value = re.fullmatch(r"--[\w-]+=(?!.*\s-).*", option)  # The value may hold spaces.
            words += [option] if one_value else shlex.split(option)
        return join_values(words)
    except ValueError as error:
        raise InputError(f"Write each --slurm-option like --qos=high: {error}.") from None


def _minutes(limit: str) -> int:
    """Reads `2h`, or Slurm's forms: `90` (minutes), `90:00`, `1:30:00`, `2-0`, `2-0:30`, `2-0:30:00`."""
    text = limit.strip()
    if text.isdigit():
        text += "m"
    elif re.fullmatch(r"\d+:\d+", text):
        text = text.replace(":", "m") + "s"
    elif re.fullmatch(r"\d+-\d+(:\d+)?", text):
        text = text.replace("-", "d").replace(":", "h") + ("m" if ":" in text else "h")
    minutes = ceil(parse_duration(text) / 60)
    if minutes < MIN_MINUTES:
        raise InputError(
            f"A time limit of {limit} leaves no time for trials. Give {MIN_MINUTES} minutes or more."
        )
    return minutes
