"""Reads and writes a trial's folder on the driver's side."""

import shutil
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

import click
from pydantic import ValidationError

from autotune.records.protocol import LOG_FILE, Progress, RankError, RankReport
from autotune.records.result import Failure
from autotune.redaction import Redactor
from autotune.schema import Record
from autotune.trials.files import (
    CHECKPOINT_FOLDER,
    NEXT_FILE,
    TRACE_FILE,
    partial_report_path,
    progress_path,
    report_path,
)
from autotune.units import MIB

MAX_LOG_BYTES = 16 * MIB  # Past this size, only the last lines of an attempt's output are kept.
END_LINES = 2000
MAX_LINE = 500

R = TypeVar("R", bound=Record)


def clear_results(folder: Path) -> None:
    """Removes what an earlier attempt's ranks wrote."""
    clear_scratch(folder)
    for pattern in ("rank*.json", ".rank*.tmp", TRACE_FILE, NEXT_FILE):
        for path in folder.glob(pattern):
            path.unlink(missing_ok=True)


def clear_scratch(folder: Path) -> None:
    """Removes the checkpoint that an interrupted trial can leave, as large as the training state."""
    shutil.rmtree(folder / CHECKPOINT_FOLDER, ignore_errors=True)


def read_reports(folder: Path, ranks: int, redact: Redactor) -> tuple[RankReport, ...]:
    """Returns every rank's report, or none. It first removes any secrets from the ranks' files."""
    for path in (*folder.glob("rank*.json"), folder / "rehearsal.error"):
        with suppress(OSError):
            if (clean := _cleaned(path, text := path.read_text(), redact)) != text:
                path.write_text(clean)
    reports = [
        report for rank in range(ranks) if (report := read_record(RankReport, report_path(folder, rank)))
    ]
    return tuple(reports) if len(reports) == ranks else ()


def _cleaned(path: Path, text: str, redact: Redactor) -> str:
    """Masks an error fully, as printed output. A report is parsed again, so it loses only likely secrets."""
    if path.name.endswith(".error.json") and (error := read_record(RankError, path)):
        hidden = {name: redact.printed(getattr(error, name)) for name in ("message", "traceback")}
        return error.but(**hidden).model_dump_json()
    return redact(text) if path.suffix == ".json" else redact.printed(text)


def read_record(kind: type[R], path: Path) -> R | None:
    try:
        return kind.model_validate_json(path.read_bytes())
    except (OSError, ValidationError):
        return None


def reports_despite(failure: Failure, folder: Path, ranks: int) -> tuple[RankReport, ...] | None:
    """Returns the reports if only a rehearsal failed, since a slow disk is not the config's fault."""
    reports = []
    for rank in range(ranks):
        report = read_record(RankReport, partial_report_path(folder, rank))
        if report is None or failure.cause in ("interrupted", "out_of_memory"):
            return None
        *done, last = report.rehearsals
        reports.append(report.but(rehearsals=(*done, last.but(error=f"{last.error} {failure.message}"))))
    return tuple(reports)


class LastHeartbeat(NamedTuple):
    progress: Progress
    written_ns: int  # changes with each micro batch, while `progress` changes only with each step


def read_heartbeat(folder: Path) -> LastHeartbeat | None:
    path = progress_path(folder, 0)
    with suppress(OSError):
        if progress := read_record(Progress, path):
            # In the first step, the first stage waits while each later one compiles its kernels.
            first_step = progress.phase in ("warmup", "timed") and not progress.steps_done
            paths = folder.glob("rank*.progress.json") if first_step else [path]
            return LastHeartbeat(progress, max((one.stat().st_mtime_ns for one in paths), default=0))
    return None


class Log:
    """Appends one attempt's output to the trial's log, without secrets. A failed write sets `error`."""

    def __init__(self, folder: Path, heading: str, redact: Redactor) -> None:
        self.error: OSError | None = None
        self._path = folder / LOG_FILE
        self._redact = redact
        self._head: list[str] = []
        self._tail: deque[str] = deque(maxlen=END_LINES)
        self._size = 0
        self._file = self._path.open("a", encoding="utf-8", buffering=1)
        self._append(f"=== {heading}\n")

    def write(self, line: str) -> None:
        line = self._redact.printed(click.unstyle(line))
        self._size += len(line)
        if self._size <= MAX_LOG_BYTES:
            self._append(line)
        kept = self._head if len(self._head) < END_LINES else self._tail
        kept.append(line[:MAX_LINE].rstrip("\n") + "\n")

    @property
    def text(self) -> str:
        """The log's first and last lines, where its first error is likely to be."""
        return "".join([*self._head, *self._tail])

    def close(self) -> None:
        if self._size > MAX_LOG_BYTES:
            self._append("=== The log is too long; only its last lines follow.\n" + "".join(self._tail))
        with suppress(OSError):  # A failed write is already in `error`.
            self._file.close()

    def _append(self, text: str) -> None:
        try:
            self._file.write(text)
        except OSError as error:
            self.error = OSError(error.errno, error.strerror, str(self._path))
