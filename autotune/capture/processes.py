"""The processes of a captured command. Run as a module, it ends them if the driver dies, even by SIGKILL."""

import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from autotune.trials.script import CAPTURE_VARIABLE


def live_processes(folder: Path, session: int | None) -> list[psutil.Process]:
    """Oldest first. One that left the command's session still has our variable."""
    found, began = [], psutil.Process().create_time()
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process.create_time() < began or process.status() == psutil.STATUS_ZOMBIE:
                continue
            if os.getsid(process.pid) == session or process.environ().get(CAPTURE_VARIABLE) == str(folder):
                found.append(process)
    return sorted(found, key=lambda process: process.create_time())


def kill_processes(folder: Path, session: int | None) -> None:
    """Stops them all first, or a script would go on to its next line when its child dies."""
    while processes := live_processes(folder, session):
        for action in (psutil.Process.suspend, psutil.Process.kill):
            for process in processes:
                with suppress(psutil.Error):
                    action(process)


def start_watchdog(folder: Path) -> subprocess.Popen[str]:
    """It takes the command's session id on its input, and acts when that closes."""
    command = [sys.executable, "-P", "-m", __name__, str(folder)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, text=True, start_new_session=True)


def main(folder: Path) -> None:
    sessions = sys.stdin.read().split()
    kill_processes(folder, int(sessions[-1]) if sessions else None)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
