"""Where trials run: finding the machine, launching ranks on it, and judging how they ended."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from autotune.backends.launch import run_ranks
    from autotune.backends.machine import Machine
    from autotune.backends.runner import Outcome, TrialRunner
    from autotune.backends.selection import select_machine
    from autotune.backends.submit import submit_study

__all__ = ["Machine", "Outcome", "TrialRunner", "run_ranks", "select_machine", "submit_study"]

# Loaded on first use: every launch starts `keeper` from this package, and it needs none of them.
_MODULES = {
    "Machine": "machine",
    "Outcome": "runner",
    "TrialRunner": "runner",
    "run_ranks": "launch",
    "select_machine": "selection",
    "submit_study": "submit",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
