"""The files through which the driver and the ranks talk, in a trial's folder."""

import json
import os
from pathlib import Path
from typing import Any

PLAN_FILE = "plan.json"
TRACE_FILE = "trace.json.gz"  # of the first rank
NEXT_FILE = "next.json"  # the folder of the trial that these ranks run next
DATA_CACHE_FOLDER = "data-cache"  # It holds a data set's indices, and the sandbox's shadow.
CHECKPOINT_FOLDER = "checkpoint"
KEPT_CHECKPOINT_FOLDER = "kept-checkpoint"  # which outlives its trial, for the next ones to load
CHECKPOINT_BYTES_PER_PARAMETER = 2 + 3 * 4  # bf16 weights, and fp32 master weights with two moments


def report_path(folder: Path, rank: int) -> Path:
    """A `RankReport`, written once, when the rank has finished everything."""
    return folder / f"rank{rank}.json"


def partial_report_path(folder: Path, rank: int) -> Path:
    """The `RankReport` so far, written before each rehearsal in case the rank does not survive it."""
    return folder / f"rank{rank}.partial.json"


def progress_path(folder: Path, rank: int) -> Path:
    """A `Progress`, rewritten whenever the rank starts a phase or a step."""
    return folder / f"rank{rank}.progress.json"


def error_path(folder: Path, rank: int) -> Path:
    """A `RankError`, written if the rank raises."""
    return folder / f"rank{rank}.error.json"


def idle_path(folder: Path, rank: int) -> Path:
    """An `Idle`, written by a rank that stays for another trial, once it has freed this one's memory."""
    return folder / f"rank{rank}.idle.json"


def write_json(path: Path, value: Any) -> None:
    """A reader sees the whole file or none."""
    temporary = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    temporary.write_text(json.dumps(value, indent=1))
    temporary.replace(path)
