"""The environment in which a launch command is captured, and what the command then made of it."""

import os
import shlex
import shutil
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from autotune.capture import slurm
from autotune.errors import AutotuneError
from autotune.launch.program import RANK_VARIABLES
from autotune.trials import STARTUP_FOLDER
from autotune.trials.script import CAPTURE_VARIABLE
from autotune.trials.script.capture import GPUS_VARIABLE, OFFLINE_VARIABLE, OUTPUT

BASH_ENV = Path(__file__).with_name("bash_env.sh")
_QUIET = {"PYTHONDONTWRITEBYTECODE": "1", "WANDB_MODE": "disabled"}  # Trials keep these too.
# `uv run` would install packages, and `git status` would rewrite its index.
_ONLY_ASKING = {"UV_NO_SYNC": "1", "GIT_OPTIONAL_LOCKS": "0"}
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
        "BASH_ENV": str(BASH_ENV),
        "AUTOTUNE_BASH_ENV": os.environ.get("BASH_ENV", ""),
    }


def has_probe(env: Mapping[str, str]) -> bool:
    return CAPTURE_VARIABLE in env and env.get("PYTHONPATH", "").startswith(str(STARTUP_FOLDER))


def with_probe(folder: Path, online: bool, code: str | None = None) -> str:
    """Returns Bash code that starts the launcher, or runs `code`, with its output going to the driver."""
    variables = [f"{CAPTURE_VARIABLE}={folder}", f"{OFFLINE_VARIABLE}={'' if online else 1}"]
    path = f"PYTHONPATH={shlex.quote(str(STARTUP_FOLDER))}${{PYTHONPATH:+:$PYTHONPATH}}"
    start = code or 'exec "$0" "$@"'
    return f"export {shlex.join(variables)} {path}; exec &> {shlex.quote(str(folder / OUTPUT))}; {start}"


def changes(env: Mapping[str, str], folder: Path) -> dict[str, str | None]:
    """Returns what the first rank's environment has that ours has not, without what the capture put there."""
    ours = (str(folder / "bin"), str(STARTUP_FOLDER))
    theirs: dict[str, str | None] = dict(env)
    for name in {"PATH", "PYTHONPATH"} & theirs.keys():
        theirs[name] = _joined(*(entry for entry in env[name].split(os.pathsep) if entry not in ours)) or None
    found = {name: theirs.get(name) for name in {*theirs, *os.environ} if theirs.get(name) != os.getenv(name)}
    kept = {
        name: value
        for name, value in found.items()
        if name not in (*_PER_LAUNCH, *_ONLY_ASKING) and not name.startswith(_PER_LAUNCH_PREFIXES)
    }
    return kept | _QUIET


def _joined(*entries: object) -> str:
    return os.pathsep.join(str(entry) for entry in entries if entry)
