"""Reads a log's step time, its memory lines, and whether it ran out of memory."""

import re
from contextlib import suppress
from pathlib import Path

from autotune.errors import InputError
from autotune.files import read_lines
from autotune.launch.error_patterns import recognise
from autotune.logs.step_time import ITERATION, RESTART, steady_step_s
from autotune.records.logged import Activity, LoggedRun, OutOfMemory
from autotune.units import GIB

_NUMBER = r"\d+(?:\.\d+)?"
_SIZE = rf"({_NUMBER}) (bytes|[KMG]iB)"
_BYTES = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": GIB}
# The second spelling of each is that of PyTorch up to 2.0. PyTorch 2.1 misspelled "capacity".
_ERROR_FIGURES = {
    "requested": rf"Tried to allocate {_SIZE}",
    "capacity": rf"total capaci?ty of {_SIZE}|{_SIZE} total capacity",
    "free": rf"{_SIZE} (?:is )?free",
    "allocated": rf"{_SIZE} (?:is allocated by PyTorch|already allocated)",
    "unallocated": rf"{_SIZE} is reserved by PyTorch but unallocated",
    "own_process": rf"this process has {_SIZE}",
    "reserved": rf"{_SIZE} reserved in total",
}
# Megatron-LM's "MB" is 2^20 bytes, and Megatron-Bridge's gigabyte is 10^9.
_PEAK = re.compile(rf"\bmax[ _-](allocated|reserved)(-gigabytes)? *[:=] *({_NUMBER}) *(?:\||$)")
# Each is a message that Megatron prints, or a frame of the error's traceback.
_ACTIVITIES: dict[Activity, re.Pattern[str]] = {
    "save": re.compile(r"saving checkpoint at|, in save_checkpoint"),
    "load": re.compile(r"loading (distributed )?checkpoint from|, in load_checkpoint"),
    "evaluation": re.compile(r"Evaluating|, in evaluate\b"),
}
_BACK_TO_STEPS = re.compile(r"successfully (saved|loaded)|validation loss at|, in train_step\b")
_MAY_BE_OUT_OF_MEMORY = re.compile(r"memory|oom|alloc", re.IGNORECASE)
# Other ranks may print a step's line after the error. With more lines than this, the run survived it.
_LINES_AFTER_DEATH = 1


def read_logged_run(path: Path, global_batch_size: int) -> LoggedRun | None:
    """Returns None if the file shows nothing of a run, as a saved config does not."""
    launch = _Launch()
    for line in read_lines(path):
        launch = _Launch() if RESTART.search(line) else launch.read(line.rstrip())
    step_s = None
    with suppress(InputError):
        step_s = steady_step_s(read_lines(path), global_batch_size)
    run = LoggedRun(
        last_step=launch.last_step,
        step_time_s=step_s,
        peak_allocated_gib=launch.peaks.get("allocated"),
        peak_reserved_gib=launch.peaks.get("reserved"),
        # Of several ranks' errors, the one that shows the greatest need counts.
        out_of_memory=max(launch.errors, key=lambda e: (e.place == "gpu", e.wanted or 0), default=None),
    )
    return None if run == LoggedRun() else run


class _Launch:
    def __init__(self) -> None:
        self.last_step: int | None = None
        self.peaks: dict[str, float] = {}
        self.errors: list[OutOfMemory] = []
        self._activity: Activity | None = None
        self._step_lines = self._step_lines_at_error = 0

    def read(self, line: str) -> "_Launch":
        if step := ITERATION.search(line):
            self.last_step, self._activity = int(step[1]), None
            self._step_lines += 1
            if self._step_lines > self._step_lines_at_error + _LINES_AFTER_DEATH:
                self.errors = []
        elif peaks := _PEAK.findall(line):
            for kind, in_gigabytes, size in peaks:
                gib = float(size) * (1e9 if in_gigabytes else 2**20) / GIB
                self.peaks[kind] = max(self.peaks.get(kind, 0), gib)
        elif _BACK_TO_STEPS.search(line):
            self._activity = None
        elif started := [name for name, pattern in _ACTIVITIES.items() if pattern.search(line)]:
            self._activity = started[0]
        elif _MAY_BE_OUT_OF_MEMORY.search(line) and (known := recognise(line)):
            self._note_error(known[0].cause, line)
        return self

    def _note_error(self, cause: str, line: str) -> None:
        during = self._activity or ("later step" if self._step_lines > 1 else "first steps")
        if cause == "host_out_of_memory":
            self.errors.append(OutOfMemory(place="host", during=during))
        elif cause == "out_of_memory":
            figures = _figures(line)
            self.errors.append(
                OutOfMemory(place="gpu", during=during, on_cpu_ranks="CPU rank" in line, **figures)
            )
        else:
            return
        self._step_lines_at_error = self._step_lines


def _figures(line: str) -> dict[str, float]:
    figures = {}
    for name, pattern in _ERROR_FIGURES.items():
        if found := re.search(pattern, line):
            number, unit = filter(None, found.groups())
            figures[name] = float(number) * _BYTES[unit] / GIB
    if (reserved := figures.pop("reserved", None)) and "allocated" in figures:
        figures["unallocated"] = reserved - figures["allocated"]
    return figures
