"""Stands in for `srun` and `sbatch` during capture: one task runs here, and nothing is queued."""

import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from autotune.capture.programs import Command
from autotune.trials.script.capture import NODES_VARIABLE, PER_NODE_VARIABLE

NAMES = ("srun", "sbatch", "scontrol", "squeue")
_LATER = {"dependency", "d", "begin", "b", "hold", "H"}
_SHORT = {
    "N": "nodes",
    "n": "ntasks",
    "G": "gpus",
    "J": "job-name",
    "D": "chdir",
    "c": "cpus-per-task",
    "a": "array",
}
# The options of srun and sbatch that take no separate value.
_SWITCH = re.compile(
    r"-[EHIKkLlOQsuvWXZ]+|--(no-.*|label|unbuffered|verbose|quiet|exclusive|exact|overlap|whole|overcommit"
    r"|oversubscribe|kill-on-bad-exit|pty|requeue|parsable|hold|contiguous|preserve-env|spread-job|multi-prog"
    r"|get-user-env|immediate|propagate|disable-status|quit-on-interrupt|use-min-nodes|test-only"
    r"|container-(mount-home|remap-root|writable|readonly|entrypoint(-log)?))"
)


def sbatch_directives(script: str) -> list[str]:
    """Returns the options on a batch script's #SBATCH lines."""
    lines = re.findall(r"^#SBATCH\s+(.*)", script, re.MULTILINE)
    words = (
        word for line in lines for word in re.findall(r"""(?:"[^"]*"|'[^']*'|\S)+""", line.split(" #")[0])
    )
    return [word.strip("\"'") for word in words]


def job_environment(words: Sequence[str], known: Mapping[str, str], cwd: str) -> dict[str, str]:
    """Returns what Slurm would tell the first task of a job or step with these options."""
    options = _split(words)[0]

    def count(*values: str | None) -> int:
        """Reads the first value that is given, such as `8`, `gpu:h100:8` or the range `2-4`."""
        number = re.search(r"\d+$", next(filter(None, values), ""))
        return int(number[0]) if number else 0

    nodes = count(options.get("nodes"), known.get("SLURM_JOB_NUM_NODES")) or 1
    tasks = count(options.get("ntasks")) or nodes * (
        count(
            options.get("ntasks-per-node"), options.get("tasks-per-node"), known.get("SLURM_NTASKS_PER_NODE")
        )
        or 1
    )
    gres = re.search(r"gpu[^,]*", options.get("gres", ""))
    gpus = (
        count(options.get("gpus-per-node"), gres and gres[0])
        or (count(options.get("gpus")) or count(options.get("gpus-per-task")) * tasks) // nodes
    )
    env = {"SLURM_JOB_ID": "0", "SLURM_JOBID": "0", "SLURM_SUBMIT_DIR": cwd}
    env |= {"SLURM_JOB_NAME": options.get("job-name", "capture"), "SLURM_CPUS_PER_TASK": "1"}
    env |= dict.fromkeys(("SLURM_JOB_NODELIST", "SLURM_NODELIST", "SLURMD_NODENAME"), "localhost")
    env = {name: known.get(name, value) for name, value in env.items()}
    env |= dict.fromkeys(("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID"), "0")
    env |= dict.fromkeys(("SLURM_NNODES", "SLURM_JOB_NUM_NODES"), str(nodes))
    env |= {"SLURM_NTASKS": str(tasks), "SLURM_NPROCS": str(tasks)}
    env["SLURM_NTASKS_PER_NODE"] = str(max(tasks // nodes, 1))
    if gpus:
        env |= dict.fromkeys(("SLURM_GPUS_ON_NODE", "SLURM_GPUS_PER_NODE"), str(gpus))
    if cpus := count(options.get("cpus-per-task")):
        env["SLURM_CPUS_PER_TASK"] = str(cpus)
    if first := re.match(r"\d+", options.get("array", "")):
        env |= {"SLURM_ARRAY_JOB_ID": "0", "SLURM_ARRAY_TASK_ID": first[0]}
    return env | dict(re.findall(r"(?:^|,)([A-Za-z_]\w*)=([^,]*)", options.get("export", "")))


def _split(words: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """Returns the options by their long names, and the command after them."""
    options, rest = {}, list(words)
    while rest and rest[0].startswith("-") and (word := rest.pop(0)) != "--":
        name, equals, value = (
            word[2:].partition("=") if word.startswith("--") else (word[1:2], word[2:], word[2:])
        )
        if not equals and not _SWITCH.fullmatch(word) and rest and not rest[0].startswith("-"):
            value = rest.pop(0)
        options[_SHORT.get(name, name)] = value
    return options, rest


class Task(NamedTuple):
    code: str  # Bash runs this in the command's place, with the command's arguments.
    tasks: int = 1
    container_options: Sequence[str] = ()
    is_successor: bool = False  # It is a batch file that waits for another job, a time or a release.


def srun(command: Command, cwd: str) -> Task:
    options, rest = _split(command.arguments)
    env = job_environment(command.arguments, command.env, cwd)
    # Each task is a rank, unless torchrun follows.
    env |= {NODES_VARIABLE: env["SLURM_NNODES"], PER_NODE_VARIABLE: env["SLURM_NTASKS_PER_NODE"]}
    return Task(
        f'{_enter(env, options)} shift {len(command.arguments) - len(rest)}; exec "$@"',
        tasks=int(env["SLURM_NTASKS"]),
        container_options=[
            f"--{key}={value}".rstrip("=") for key, value in options.items() if "container" in key
        ],
    )


def reads_script_from_input(command: Command) -> bool:
    options, rest = _split(command.arguments)
    return not rest and "wrap" not in options


def sbatch(command: Command, cwd: str) -> Task:
    """The job's output goes to the error stream, since a script reads its id from the other."""
    options, rest = _split(command.arguments)
    words = [*sbatch_directives(command.source(rest[0]) if rest else options["wrap"]), *command.arguments]
    options = _split(words)[0]
    enter = _enter(job_environment(words, command.env, cwd), options)
    script = shlex.quote(str(Path(cwd, rest[0]) if "chdir" in options else rest[0])) if rest else ""
    run = f'{script} "$@"' if rest else f"-c {shlex.quote(options['wrap'])}"
    return Task(
        f'{enter} shift {len(command.arguments) - len(rest[1:])}; "$BASH" {run} >&2',
        # The #SBATCH lines of a script that submits a here-document are that document's, and not its own.
        is_successor=bool(rest and _LATER & options.keys()),
    )


def job_id_line(command: Command) -> str:
    return "0" if "--parsable" in command.arguments else "Submitted batch job 0"


def answer(command: Command) -> str | None:
    """Returns Bash code that answers a question to `scontrol` or `squeue`. The queue is always empty."""
    if command.name == "scontrol" and command.arguments[:1] != ["show"]:
        return None
    nodes = command.env.get("SLURM_JOB_NUM_NODES", "1")
    if "".join(command.arguments[1:2]).startswith("hostname") and nodes.isdecimal():
        return f"trap '' PIPE; printf 'localhost\\n%.0s' {{1..{nodes}}} 2> /dev/null; exit 0"
    return "exit 0"


def _enter(env: Mapping[str, str], options: Mapping[str, str]) -> str:
    exports = shlex.join(["export", *(f"{name}={value}" for name, value in env.items())])
    return f"{exports}; cd {shlex.quote(options['chdir'])} || exit;" if "chdir" in options else f"{exports};"
