"""Chooses the Python for trials. It is usually the user's own, whose packages autotune never changes."""

import os
import shutil
import sys
from pathlib import Path

from autotune.cluster.packages import Interpreter, survey_packages
from autotune.cluster.slurm import current_allocation
from autotune.errors import InputError


def choose_interpreter(named: str | Path | None) -> Interpreter:
    """Returns what `--python` names, else the `python` on the PATH if it has Megatron, else ours."""
    allocation = current_allocation()
    if named:
        return Interpreter(str(named) if allocation and allocation.in_container else find_python(str(named)))
    on_path = shutil.which("python") or shutil.which("python3")
    other = on_path and unless_ours(on_path)
    if other and not (allocation and allocation.has_own_python):
        versions = survey_packages(Interpreter(other)).get("versions", {})
        if {"torch", "megatron-core"} <= versions.keys():
            return Interpreter(other)
    return Interpreter()


def refuse_hidden_transformer_engine() -> None:
    """Stops a study whose venv hides the Transformer Engine of the container around it."""
    base = Path(sys.base_prefix, "bin", "python3")
    for python in dict.fromkeys(filter(None, (shutil.which("python"), shutil.which(base)))):
        versions = survey_packages(Interpreter(python)).get("versions", {}) if unless_ours(python) else {}
        if "transformer-engine" in versions:
            megatron = "" if "megatron-core" in versions else ", with your Megatron on its PYTHONPATH"
            raise InputError(
                f"{python} has Transformer Engine and {sys.executable} has not, so trials would not run "
                f"the layers that you train with. To use it, pass --python {python}{megatron}. "
                f"To measure without it, pass --python {sys.executable}."
            )


def find_python(named: str) -> str | None:
    """Finds an interpreter from a command's name, its path, or a virtual environment's folder."""
    path = Path(named).expanduser()
    found = shutil.which(path / "bin" / "python" if path.is_dir() else os.path.expanduser(named))  # noqa: PTH111
    if found is None:
        raise InputError(
            f"--python {named} is not a program. Name an interpreter, like /opt/venv/bin/python."
        )
    return unless_ours(str(found))


def unless_ours(python: str) -> str | None:
    """Returns None for autotune's own Python. Links are not followed, since a venv's Python is a link."""
    path, ours = Path(python).absolute(), Path(sys.executable)
    return None if path.parent.resolve() == ours.parent.resolve() and path.samefile(ours) else str(path)
