"""Finds the training software on this node. torch is imported only in a child process."""

import json
import os
import subprocess
import sys
from typing import Any, NamedTuple

from autotune.trials import STARTUP_FOLDER, survey

TE_RELEASE = "2.16.1"  # the core library of 2.21.0 does not load beside PyPI's torch
IMPORT_TIMEOUT_S = 600  # a first import from a cold shared file system takes minutes


class Interpreter(NamedTuple):
    python: str | None = None  # None means the Python that runs autotune.
    pythonpath: str | None = None  # It replaces the environment's PYTHONPATH.


def te_install_command(versions: dict[str, str]) -> str:
    """Transformer Engine's core library has to match torch's CUDA version."""
    major = versions.get("cuda", "13").partition(".")[0]
    return f"pip install --no-build-isolation 'transformer-engine[pytorch,core_cu{major}]=={TE_RELEASE}'"


def survey_packages(interpreter: Interpreter, *, imports: bool = False) -> dict[str, Any]:
    """Returns what `autotune.trials.survey` finds in that interpreter."""
    if interpreter == Interpreter() and not imports:
        return survey.installed()
    path = os.environ.get("PYTHONPATH") if interpreter.pythonpath is None else interpreter.pythonpath
    env = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(STARTUP_FOLDER), path])),
        "PYTHONSAFEPATH": "1",
    }
    python = interpreter.python or sys.executable
    command = [python, "-m", "autotune_trials.survey", *(["--import"] if imports else [])]
    if interpreter.python:
        env["PYTHONDONTWRITEBYTECODE"] = "1"
    try:
        child = subprocess.run(
            command,
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=IMPORT_TIMEOUT_S,
        )
    except subprocess.TimeoutExpired:
        return {"broken": {"torch": f"importing it took more than {IMPORT_TIMEOUT_S} s"}}
    except OSError as error:
        return {"broken": {"python": f"{python}: {error.strerror}"}}
    for line in reversed(child.stdout.splitlines()):
        if line.startswith('{"versions"'):
            return dict(json.loads(line))
    last_line = child.stderr.strip().rpartition("\n")[2]
    if not imports or "autotune_trials" in last_line:
        return {"broken": {"python": f"{python} is not Python 3.10 or later"}}
    return {"broken": {"torch": f"importing it ended with status {child.returncode}. {last_line}".strip()}}
