"""Builds the environment in which a launch command is captured, and finds what the command changed."""

import os
import re
import shlex
import shutil
from collections.abc import Mapping
from functools import cache
from itertools import takewhile
from pathlib import Path

from autotune.capture import slurm
from autotune.capture.programs import Command
from autotune.errors import AutotuneError
from autotune.launch.program import RANK_VARIABLES
from autotune.trials import STARTUP_FOLDER
from autotune.trials.script import CAPTURE_VARIABLE
from autotune.trials.script.capture import GPUS_VARIABLE, OUTPUT

BASH_ENV = Path(__file__).with_name("bash_env.sh")
_QUIET = {"PYTHONDONTWRITEBYTECODE": "1", "WANDB_MODE": "disabled"}  # Trials keep these too.
# `uv run` would install packages, and `git status` would rewrite its index.
_ONLY_ASKING = {"UV_NO_SYNC": "1", "GIT_OPTIONAL_LOCKS": "0"}
_OFFLINE, _OFFLINE_IS_OURS = "HF_HUB_OFFLINE", "AUTOTUNE_OFFLINE"
# Each launch sets these for itself.
_PER_LAUNCH = (*RANK_VARIABLES, "CUDA_VISIBLE_DEVICES", "BASH_ENV", "SHLVL", "PWD", "OLDPWD", "_")
_PER_LAUNCH_PREFIXES = ("SLURM", "PET_", "TORCHELASTIC_", "AUTOTUNE_")


@cache
def bash() -> str:
    if not (path := shutil.which("bash")):
        raise AutotuneError("Capturing a launch command needs Bash, which is not on the PATH.")
    return path


def capture_environment(folder: Path, python: str | None, gpus: int | None) -> dict[str, str]:
    # Bash's `exec sbatch` gives up unless it finds a file of that name, which the tracer then never runs.
    (folder / "bin").mkdir()
    for name in slurm.NAMES:
        (folder / "bin" / name).touch(0o700)
    return os.environ | {
        **_QUIET,
        **_ONLY_ASKING,
        GPUS_VARIABLE: str(gpus or ""),
        "PATH": _joined(python and Path(python).parent, os.environ.get("PATH"), folder / "bin"),
    }


def has_probe(env: Mapping[str, str]) -> bool:
    return CAPTURE_VARIABLE in env and env.get("PYTHONPATH", "").startswith(str(STARTUP_FOLDER))


def with_probe(folder: Path, online: bool, code: str | None = None) -> str:
    """Returns Bash code that starts the launcher, or runs `code`, with its output going to the driver."""
    path = f"PYTHONPATH={shlex.quote(str(STARTUP_FOLDER))}${{PYTHONPATH:+:$PYTHONPATH}}"
    lines = [
        f"export {CAPTURE_VARIABLE}={shlex.quote(str(folder))} {path}",
        # Offline, Hugging Face reads its cache at once. Otherwise it would first retry for a long time.
        *([] if online else [f"[[ -v {_OFFLINE} ]] || export {_OFFLINE}=1 {_OFFLINE_IS_OURS}=1"]),
        f"exec &> {shlex.quote(str(folder / OUTPUT))}",
        code or 'exec "$0" "$@"',
    ]
    return "\n".join(lines)


def with_line_numbers(command: Command) -> str | None:
    """Returns Bash code that runs a shell script so that it reports its lines, or None if it already does."""
    shell, *options = [command.name] if command.is_shell else command.interpreter
    if Path(shell).name not in ("sh", "dash", "bash"):
        return None
    if command.name != "bash":  # Only Bash can report, so it runs the scripts of `sh` too.
        return f'exec "$BASH" {shlex.join(options)} ' + ('"$@"' if command.is_shell else '"$0" "$@"')
    ours = shlex.quote(str(BASH_ENV))
    if command.env.get("BASH_ENV") != str(BASH_ENV):  # Lmod sets its own.
        return f'export AUTOTUNE_BASH_ENV=$BASH_ENV BASH_ENV={ours}; exec "$0" "$@"'
    options = list(takewhile(re.compile(r"-[elux]+|--login").fullmatch, command.arguments))
    script = command.arguments[len(options) :]
    if "l" in "".join(options) and script and not script[0].startswith("-"):
        # A login shell's profile may replace BASH_ENV before Bash reads it.
        then = shlex.quote(f'source {ours}; source "$0"')
        return f'shift {len(options)}; exec "$0" {shlex.join(options)} -c {then} "$@"'
    return None


def changes(env: Mapping[str, str], folder: Path) -> dict[str, str | None]:
    """Returns what the first rank's environment has that ours has not, without what the capture put there."""
    ours = (str(folder / "bin"), str(STARTUP_FOLDER))
    theirs: dict[str, str | None] = dict(env)
    for name in {"PATH", "PYTHONPATH"} & theirs.keys():
        theirs[name] = _joined(*(entry for entry in env[name].split(os.pathsep) if entry not in ours)) or None
    if _OFFLINE_IS_OURS in env:
        theirs.pop(_OFFLINE, None)
    found = {name: theirs.get(name) for name in {*theirs, *os.environ} if theirs.get(name) != os.getenv(name)}
    kept = {
        name: value
        for name, value in found.items()
        if name not in (*_PER_LAUNCH, *_ONLY_ASKING) and not name.startswith(_PER_LAUNCH_PREFIXES)
    }
    return kept | _QUIET


def _joined(*entries: object) -> str:
    return os.pathsep.join(str(entry) for entry in entries if entry)
