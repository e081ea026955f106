"""Keeps a killed rank from leaving PyTorch's lock behind in the user's cache of compiled extensions.

PyTorch takes that lock by creating a file, and every later process waits until the file is gone. The user's
own training would then hang. A rank takes a lock that the kernel releases when its process ends.
"""

import fcntl
import functools
import os
from collections.abc import Callable
from typing import Any

from .hooks import after_import, around


@functools.cache
def arm() -> None:
    after_import("torch.utils.file_baton", _replace_lock)


def _replace_lock(module: Any) -> None:
    def try_acquire(original: Callable[[Any], bool], baton: Any) -> bool:
        baton.wait()  # A process that is not a trial may be building the same extension.
        descriptor = os.open(f"{baton.lock_file_path}.autotune", os.O_CREAT | os.O_RDWR, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            baton.wait = lambda: _wait_for(descriptor)
            return False
        except OSError:  # Some cluster file systems are mounted without locks.
            os.close(descriptor)
            return original(baton)
        baton.release = lambda: os.close(descriptor)
        return True

    around(module.FileBaton, "try_acquire", try_acquire)


def _wait_for(descriptor: int) -> None:
    fcntl.flock(descriptor, fcntl.LOCK_SH)
    os.close(descriptor)
