"""Finds the Slurm allocation that this process is in, and starts job steps inside it."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path

from autotune.cluster.node_info import DISTRIBUTION, Node
from autotune.cluster.packages import Interpreter
from autotune.errors import AutotuneError, InputError
from autotune.redaction import Redactor

OPTIONS_VARIABLE = "AUTOTUNE_SRUN_OPTIONS"
PYTHON_VARIABLE = "AUTOTUNE_PYTHON"
REMOVAL_TIMEOUT_S = 120

# These describe the job's own tasks. srun would apply them to our steps, which have one task per node.
_TASK_LAYOUT = (
    "SLURM_CPU_BIND",
    "SLURM_CPUS_PER_",
    "SLURM_DISTRIBUTION",
    "SLURM_GPU_BIND",
    "SLURM_GPUS",
    "SLURM_LABELIO",
    "SLURM_NPROCS",
    "SLURM_NTASKS",
    "SLURM_TRES_BIND",
    "SLURM_TRES_PER_TASK",
    "SRUN_CPUS_PER_TASK",
)


@dataclass(frozen=True)
class Allocation:
    job_id: str
    nodes: int
    gpus_per_node: int  # If the nodes differ, this is the smallest count.
    options: tuple[str, ...]  # Every step gets these, such as a container image.
    python: str

    @property
    def in_container(self) -> bool:
        return any(option.startswith("--container") for option in self.options)

    @property
    def has_own_python(self) -> bool:
        """Says whether the nodes run autotune in another Python than the driver does."""
        return self.python != sys.executable

    def step(self, nodes: Sequence[str] = (), folders: Sequence[Path] = ()) -> list[str]:
        """Returns an srun command that starts one Python, with all GPUs, on each of `nodes` or on all."""
        count = len(nodes) or self.nodes
        return [
            "srun",
            f"--nodes={count}",
            f"--ntasks={count}",
            "--ntasks-per-node=1",
            *([f"--nodelist={','.join(nodes)}"] if nodes else []),
            # Left to inherit the job's --gpus or --gpus-per-task, a step gets only one GPU on some nodes.
            *([f"--gres=gpu:{self.gpus_per_node}"] if self.gpus_per_node else []),
            "--overlap",
            "--whole",
            "--cpu-bind=none",
            "--export=ALL",
            "--input=all",
            "--kill-on-bad-exit=0",  # so that the node with the first error has time to report it
            "--job-name=autotune",
            *self._container_options(folders),
            self.python,
        ]

    @property
    def _container_name(self) -> str:
        return f"autotune-{self.job_id}"

    def remove_container(self) -> None:
        """By default, pyxis keeps a named container's unpacked image on every node after the job."""
        if has_option(self.options, "--container-image") and not has_option(self.options, "--container-name"):
            outside = replace(self, options=(), python="enroot")
            with suppress(OSError, subprocess.TimeoutExpired):
                subprocess.run(
                    [*outside.step(), "remove", "--force", f"pyxis_{self._container_name}"],
                    stdin=subprocess.DEVNULL,
                    capture_output=True,
                    env=step_environment(),
                    timeout=REMOVAL_TIMEOUT_S,
                )

    def _container_options(self, folders: Sequence[Path]) -> list[str]:
        """Adds what pyxis needs: our folders mounted, and a name, so that the image is unpacked once."""
        if not has_option(self.options, "--container-image", "--container-name"):
            return list(self.options)
        given = [option for option in self.options if option.startswith("--container-mounts=")]
        mounts = [option.partition("=")[2] for option in given] + [f"{path}:{path}" for path in folders]
        options = [option for option in self.options if option not in given]
        if not has_option(options, "--container-name"):
            options.append(f"--container-name={self._container_name}")
        return options + ([f"--container-mounts={','.join(mounts)}"] if mounts else [])

    def survey(self, backend: str, interpreter: Interpreter, always_import: bool = False) -> list[Node]:
        asked = json.dumps([backend, interpreter, always_import])
        srun, *options = self.step()
        command = [srun, "--label", *options, "-P", "-m", "autotune.cluster.node_info", asked]
        step = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", env=step_environment()
        )
        # srun cuts a long line into pieces, and mixes them with other nodes'.
        printed: dict[str, str] = {}
        for task, piece in re.findall(r"^ *(\d+): (.*)$", step.stdout, re.M):
            printed[task] = printed.get(task, "") + piece
        lines = re.findall(r'\{"name".*\}', "\n".join(printed.values()))
        if len(lines) != self.nodes:
            stderr = Redactor(os.environ).printed("\n".join(step.stderr.strip().splitlines()[:12]))
            raise AutotuneError(
                f"Only {len(lines)} of the {self.nodes} nodes of Slurm job {self.job_id} could run autotune. "
                f"Each needs it installed for `{self.python}`, in the container if there is one; "
                f"{PYTHON_VARIABLE} names another Python. srun said:\n{stderr}"
            )
        ours = metadata.version(DISTRIBUTION)
        if others := {str(json.loads(line).get("autotune")) for line in lines} - {ours}:
            raise AutotuneError(
                f"This is autotune {ours}, but `{self.python}` on the nodes has {min(others)}."
            )
        # Shorter names first, so that node9 comes before node10 and neighbours share a trial.
        return sorted(map(Node.model_validate_json, lines), key=lambda node: (len(node.name), node.name))


def current_allocation() -> Allocation | None:
    """Returns None where no srun is needed, which is outside Slurm or on the allocation's only node."""
    job_id = os.environ.get("SLURM_JOB_ID")
    if not job_id or not shutil.which("srun"):
        return None
    try:
        options = join_values(shlex.split(os.environ.get(OPTIONS_VARIABLE, "")))
    except ValueError as error:
        raise InputError(f"{OPTIONS_VARIABLE} is not a list of srun options: {error}.") from None
    nodes = int(os.environ.get("SLURM_JOB_NUM_NODES") or 1)
    if nodes == 1 and "SLURMD_NODENAME" in os.environ and not options and PYTHON_VARIABLE not in os.environ:
        return None
    in_container = any(option.startswith("--container") for option in options)
    python = os.environ.get(PYTHON_VARIABLE) or ("python" if in_container else sys.executable)
    return Allocation(job_id, nodes, _granted_gpus(job_id), tuple(options), python)


def _granted_gpus(job_id: str) -> int:
    if not shutil.which("scontrol"):
        return 0
    job = subprocess.run(
        ["scontrol", "--details", "show", "job", job_id], capture_output=True, errors="replace"
    )
    grants = re.findall(r"^ +Nodes=.* GRES=(\S*)", job.stdout, re.M)  # like gpu:h100:8(IDX:0-7)
    return min((sum(map(int, re.findall(r"\bgpu(?::[^:(,]+)?:(\d+)", grant))) for grant in grants), default=0)


def step_environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not name.startswith(_TASK_LAYOUT)}


def has_option(options: Sequence[str], *names: str) -> bool:
    return any(option.partition("=")[0] in names for option in options)


def join_values(words: Sequence[str]) -> list[str]:
    """Joins each option with its value: `--qos high` becomes `--qos=high`, and `-N 4` becomes `-N4`."""
    options: list[str] = []
    for word in words:
        if word.startswith("-"):
            options.append(word)
        elif options and options[-1].startswith("--") and "=" not in options[-1]:
            options[-1] += f"={word}"
        elif options and len(options[-1]) == len("-N"):
            options[-1] += word
        else:
            raise ValueError(f"{word!r} does not start with a dash")
    return options
