"""Tells the driver that a rank is still making progress, or why it failed."""

import os
import sys
import threading
import time
import traceback
from pathlib import Path

from .errors import is_deliberate, place_of
from .files import error_path, progress_path, report_path, write_json

BEAT_INTERVAL_S = 3.0


class Heartbeat:
    def __init__(self, folder: Path) -> None:
        self.folder, self.rank = folder, int(os.environ.get("RANK", 0))
        self.phase = "start"
        self.steps_done = 0
        self._written = 0.0
        self._lock = threading.Lock()  # A rehearsal beats from two threads.

    def enter(self, phase: str) -> None:
        self.phase = phase
        progress = {"pid": os.getpid(), "phase": phase, "steps_done": self.steps_done}
        with self._lock:
            write_json(progress_path(self.folder, self.rank), progress)
        self._written = time.monotonic()

    def beat(self) -> None:
        """Shows progress within a phase, by writing the file again so that its time changes."""
        if time.monotonic() - self._written > BEAT_INTERVAL_S:
            self.enter(self.phase)

    def fail(self, error: BaseException) -> None:
        trace = "".join(traceback.format_exception(error))
        print(trace, file=sys.__stderr__)  # torch.distributed diverts `sys.stderr` in an exception hook.
        first = _first_error(error)
        record = {
            "time": time.time(),
            "phase": self.phase,
            "kind": type(error).__name__,
            "message": str(error),
            "root_cause": f"{type(first).__name__}: {first}" if first is not error else "",
            "place": place_of(first),
            "deliberate": is_deliberate(first),
        }
        write_json(error_path(self.folder, self.rank), record | {"traceback": trace})

    def wait_for_reports(self, ranks: int, seconds: float) -> None:
        """Waits for the other ranks, since leaving early could break their last collective.

        It cannot use a barrier, because a failed rehearsal leaves the process group unusable.
        """
        deadline = time.monotonic() + seconds
        for rank in range(ranks):
            while not report_path(self.folder, rank).exists() and time.monotonic() < deadline:
                time.sleep(0.02)


def _first_error(error: BaseException) -> BaseException:
    """Follows only `raise ... from`. An error that was merely being handled may have been harmless."""
    chain = [error]
    while (cause := chain[-1].__cause__) and cause not in chain:
        chain.append(cause)
    return chain[-1]
