"""The lock that admits one driver at a time to a study's folder."""

import errno
import fcntl
import os
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from autotune.errors import InputError
from autotune.files import writing

_HOLDER = re.compile(r"process (\d+) on (\S+)")


def lock_file(folder: Path) -> Path:
    """Returns the path of `.lock`, or of another name if the user has a `.lock` file of their own."""
    usual = folder / ".lock"
    try:
        with usual.open(errors="replace") as file:
            text = file.read(300).strip()
    except FileNotFoundError:
        return usual
    except IsADirectoryError:
        text = "a folder"
    return usual if not text or _HOLDER.fullmatch(text) else folder / ".autotune.lock"


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Locks the folder. The kernel drops the lock when its holder dies, so a lock is never stale."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        file = lock_file(folder).open("a+b", buffering=0)  # a buffer would fail again as it is closed
    except OSError as error:
        raise InputError(f"Cannot write to --out {folder}: {error.strerror}.") from None
    with file:
        file.seek(0)
        holder = file.read(300).decode(errors="replace").strip()
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            taken = False
        except OSError as error:
            # Some cluster file systems have no locks. There the recorded holder is all there is to go by.
            taken = error.errno in (errno.EAGAIN, errno.EACCES) or _may_be_alive(holder)
        if taken:
            raise InputError(
                f"Another autotune ({holder}) is using {folder}. Wait for it or choose another --out. "
                f"If it has died, delete {file.name}."
            )
        with writing(Path(file.name)):
            file.truncate(0)
            file.write(f"process {os.getpid()} on {socket.gethostname()}\n".encode())
        try:
            yield
        finally:
            file.truncate(0)


def held_since(folder: Path) -> float | None:
    """Returns when the driver that is working in the folder began, if there is one. It takes no lock."""
    with suppress(OSError):
        if _may_be_alive(lock_file(folder).read_text(errors="replace").strip()):
            return lock_file(folder).stat().st_mtime
    return None


def _may_be_alive(holder: str) -> bool:
    match = _HOLDER.fullmatch(holder)
    return match is not None and (match[2] != socket.gethostname() or psutil.pid_exists(int(match[1])))
