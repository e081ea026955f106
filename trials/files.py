"""The files through which the driver and the ranks talk, in a trial's folder."""

import json
import os
from pathlib import Path
from typing import Any

PLAN_FILE = "plan.json"
LOG_FILE = "trial.log"
TRACE_FILE = "trace.json.gz"  # Only the first rank's trace is kept.
NEXT_FILE = "next.json"  # It names the folder of the trial that these ranks run next.
DATA_CACHE_FOLDER = "data-cache"  # It holds a data set's indices, and the sandbox's shadow.
CHECKPOINT_FOLDER = "checkpoint"
KEPT_CHECKPOINT_FOLDER = "kept-checkpoint"  # It outlives its trial, so that later trials can load it.
CHECKPOINT_BYTES_PER_PARAMETER = 2 + 3 * 4  # bf16 weights, and fp32 master weights with two moments


def report_path(folder: Path, rank: int) -> Path:
    """The rank writes its `RankReport` here, once it has finished everything."""
    return folder / f"rank{rank}.json"


def partial_report_path(folder: Path, rank: int) -> Path:
    """The rank writes its report so far here before each rehearsal, in case it does not survive that."""
    return folder / f"rank{rank}.partial.json"


def progress_path(folder: Path, rank: int) -> Path:
    """The rank rewrites its `Progress` here whenever it starts a phase or a step."""
    return folder / f"rank{rank}.progress.json"


def error_path(folder: Path, rank: int) -> Path:
    """The rank writes a `RankError` here if it raises an exception."""
    return folder / f"rank{rank}.error.json"


def idle_path(folder: Path, rank: int) -> Path:
    """A rank that stays for another trial writes an `Idle` here, once it has freed this trial's memory."""
    return folder / f"rank{rank}.idle.json"


def write_json(path: Path, value: Any) -> None:
    """Writes the file in one step, so that a reader never sees part of it."""
    temporary = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    temporary.write_text(json.dumps(value, indent=1))
    temporary.replace(path)
